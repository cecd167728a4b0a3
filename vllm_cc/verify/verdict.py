"""Which servers are tried, in what order, and what their answers add up to."""

from collections import Counter
from dataclasses import dataclass, field
from enum import StrEnum

from vllm_cc.harness.arms import GOLD, STOCK, Arm
from vllm_cc.harness.progress import Progress
from vllm_cc.policy.switches import Switch, Variant
from vllm_cc.verify.chats import TOOL_CALL
from vllm_cc.verify.comparison import Baseline
from vllm_cc.verify.junk import signs_of_junk
from vllm_cc.verify.questions import GREEDY, POOLED, Question
from vllm_cc.verify.search import find_culprits, spell
from vllm_cc.verify.trial import Bench, Trial

_FORCED_STOCK = "stock with VLLM_CONFIDENTIAL_COMPUTE=1"


class Verdict(StrEnum):
    PASS = "pass"
    MISMATCH = "mismatch"
    INCONCLUSIVE = "inconclusive"


@dataclass
class Outcome:
    verdict: Verdict = Verdict.INCONCLUSIVE
    reasons: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    culprits: list[Switch] = field(default_factory=list)
    # What to serve with, after a mismatch.
    flags: str | None = None
    stock: Trial | None = None
    ours: Trial | None = None
    baseline: Baseline | None = None
    # How many questions of each kind stock answered.
    answered: dict[str, int] = field(default_factory=dict)
    # Every server that ran, with what was wrong with it.
    trials: list[tuple[Trial, list[str]]] = field(default_factory=list)


class Verification:
    """`outcome` is kept current, so that an interrupted run has something to report."""

    def __init__(
        self, bench: Bench, variant: Variant, profile: str | None, progress: Progress
    ) -> None:
        self.outcome = Outcome()
        self._bench, self._variant = bench, variant
        self._profile, self._progress = profile, progress

    def run(self, under_cc: bool, stock_is_forced: bool) -> None:
        outcome, kind = self.outcome, STOCK if stock_is_forced else GOLD
        outcome.stock, faults = self._try_stock("stock", kind, timed=True)
        if faults and under_cc and not stock_is_forced:
            # Stock misses some modes of CC, and then reads host memory that it can't.
            outcome.notes.append(
                f"Stock vLLM does not work here as it is: {'; '.join(faults)}. "
                f"So the baseline is {_FORCED_STOCK}."
            )
            kind = STOCK
            outcome.stock, faults = self._try_stock(_FORCED_STOCK, kind, timed=True)
        if faults:
            outcome.reasons = [f"{outcome.stock.name}: {fault}" for fault in faults]
            return
        first, *others = outcome.stock.passes
        baseline = outcome.baseline = Baseline(self._bench.questions, first)
        for answers in others:
            baseline.add(answers)
        asked = self._bench.questions
        outcome.answered = dict(Counter(q.kind for q, a in zip(asked, first, strict=True) if a))
        outcome.notes += _unchecked(asked, outcome.answered)

        ours = outcome.ours = self._try_ours(self._variant.switches, timed=True)
        if self._faults_of(ours) and ours.failure is None:
            # A new start may tune its kernels differently, which is noise too.
            again, faults = self._try_stock(f"{outcome.stock.name}, again", kind, timed=False)
            if faults:
                outcome.reasons = [f"{again.name}: {fault}" for fault in faults]
                return
            for answers in again.passes:
                baseline.add(answers)
            outcome.trials[-2] = ours, self._faults_of(ours)
        outcome.reasons = self._faults_of(ours)
        outcome.verdict = Verdict.MISMATCH if outcome.reasons else Verdict.PASS
        if outcome.reasons:
            self._search()

    def _search(self) -> None:
        outcome, switches = self.outcome, self._variant.switches
        self._progress.say("Looking for the switch at fault")
        # It may take the load of the timed rounds to bring a failure back.
        timed = outcome.ours is not None and outcome.ours.failure is not None
        earlier = len(outcome.trials)

        def agrees(kept: frozenset[Switch]) -> bool:
            return not self._faults_of(self._try_ours(kept, timed))

        culprits = find_culprits(switches, agrees)
        # If no trial has failed since, the last switch is blamed only for being last.
        if not any(faults for _, faults in outcome.trials[earlier:]) and agrees(switches):
            culprits = None
            outcome.notes.append(
                "The fault did not come back with the same flags, so no switch can be named. "
                "Read that server's log, check that the GPUs are free, and run verify again."
            )
            # One that never started gave no wrong answer.
            if outcome.ours is not None and outcome.ours.start_s is None:
                outcome.verdict = Verdict.INCONCLUSIVE
                return
        if culprits is None:
            outcome.flags = "--no-cc-aware"
            if outcome.stock is not None and outcome.stock.name == _FORCED_STOCK:
                outcome.notes.append("With --no-cc-aware, set VLLM_CONFIDENTIAL_COMPUTE=1.")
        else:
            outcome.culprits = culprits
            kept = switches - set(culprits)
            outcome.flags = f"--cc-aware --cc-variant {spell(self._variant, kept)}"

    def _try_stock(self, name: str, kind: str, timed: bool) -> tuple[Trial, list[str]]:
        trial = self._bench.run(name, Arm(kind, self._profile), timed)
        questions = self._bench.questions
        if trial.failure is not None:
            faults = [trial.failure]
        elif not any(
            answer is not None and question.kind in (GREEDY, POOLED)
            for question, answer in zip(questions, trial.passes[0], strict=True)
        ):
            faults = ["it refused the plainest requests. They need a --max-logprobs of 5 or more"]
        else:
            faults = signs_of_junk(questions, trial.passes)
            faults = [f"it answers junk ({'; '.join(faults)})"] if faults else []
        self._record(trial, faults, "its answers are sound")
        return trial, faults

    def _try_ours(self, switches: frozenset[Switch], timed: bool) -> Trial:
        variant = spell(self._variant, switches)
        name = "--cc-aware" if variant == "default" else f"--cc-variant {variant}"
        trial = self._bench.run(name, Arm(variant, self._profile), timed)
        self._record(trial, self._faults_of(trial), "it agrees with stock")
        return trial

    def _faults_of(self, trial: Trial) -> list[str]:
        assert self.outcome.baseline is not None
        return [trial.failure] if trial.failure else self.outcome.baseline.mismatches(trial.passes)

    def _record(self, trial: Trial, faults: list[str], otherwise: str) -> None:
        self.outcome.trials.append((trial, faults))
        self._progress.say(f"{trial.name}: {'; '.join(faults) or otherwise}")


def _unchecked(questions: list[Question], answered: dict[str, int]) -> list[str]:
    asked = Counter(question.kind for question in questions)
    refused = asked - Counter(answered)
    notes = []
    if TOOL_CALL in refused and TOOL_CALL not in answered:
        del refused[TOOL_CALL]
        notes.append("Tool calls are checked only with --enable-auto-tool-choice and their parser.")
    kinds = [k if n == asked[k] else f"{k} ({n} of {asked[k]})" for k, n in sorted(refused.items())]
    return [f"Stock refused, so unchecked: {', '.join(kinds)}.", *notes] if kinds else notes
