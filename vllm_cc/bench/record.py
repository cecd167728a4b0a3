"""A run's measurements and their file, which is rewritten as they come.

Format version 1 has `command`, `hardware`, `versions`, `headline`, and `runs` by label. A run has
`arms`, `loads`, `profiles`, `failures`, `rounds`, `summary`, `verdicts`, `best_stock` and
`highest_rates`. Each figure of the headline is a worst case:

    vs_stock, vs_best_stock, PROFILE_vs_gold   cc-aware's throughput over that arm's
    gpu_memory_vs_stock                        cc-aware's GPU memory over stock's
    PROFILE_bridge_tax                         1 - cc-aware emulated / not emulated
    uploads_per_step, downloads_per_step       the emulator's counts for cc-aware
    unaware_ratio                              unaware over gold
    ARM_highest_rate                           the highest rate that meets the goal
    baseline_spread                            the baseline's distance from itself
"""

from pathlib import Path
from typing import Any

from vllm_cc.bench import keeping, summary
from vllm_cc.bench.experiment import Experiment
from vllm_cc.bench.schedule import Step
from vllm_cc.bench.summary import AGAIN, Round, Run, key_of
from vllm_cc.bench.sweeps import highest_rates
from vllm_cc.bench.verdicts import THROUGHPUT, verdicts
from vllm_cc.errors import CcError
from vllm_cc.harness.results import read_results, save_results

_PARTS = ("command", "model", "device", "profiles", "arms", "failures", "summary", "rounds")


def read_runs(path: Path) -> dict[str, Any]:
    """A results file of this command's, by its labels."""
    document = read_results(path)
    runs = document.get("runs")
    if not isinstance(runs, dict) or not all(
        isinstance(run, dict) and run.keys() >= set(_PARTS) for run in runs.values()
    ):
        raise CcError(f"{path} is not the results of vllm-cc bench")
    return document


def earlier_runs(experiment: Experiment) -> dict[str, Run]:
    """A file that is not ours is refused, and so never written over. An empty one may be."""
    output, joins = experiment.output, experiment.label or experiment.keep
    if not output.exists() or not (joins or output.stat().st_size):
        return {}
    return read_runs(output)["runs"]


class Record:
    def __init__(self, experiment: Experiment, setup: dict[str, Any], fingerprint: str) -> None:
        self.rounds: list[Round] = []
        # What the arms that have run said of themselves.
        self.facts: dict[str, dict[str, Any]] = {}
        self._experiment, self._setup, self._fingerprint = experiment, setup, fingerprint
        runs = earlier_runs(experiment)
        earlier = runs.get(experiment.label)
        self._kept = earlier if experiment.keep else None
        if self._kept:
            keeping.require_alike(self._kept, setup)
        unfinished = (earlier or {}).get("unfinished", {})
        self.is_resumed = experiment.resume and unfinished.get("fingerprint") == fingerprint
        if earlier and self.is_resumed:
            begun = set(map(tuple, unfinished["cases"]))
            self.rounds = [each for each in earlier["rounds"] if key_of(each) in begun]
            self.facts = earlier["arms"]
        joins = experiment.label or experiment.keep or self.is_resumed
        self._others = runs if joins else {}
        replaces = bool(runs and not joins) or bool(earlier and not (self._kept or self.is_resumed))
        # Where the file that this run replaces is put, so that hours of work are not lost.
        self.backup = experiment.output.with_suffix(".previous.json") if replaces else None
        self._is_saved = False

    def has(self, step: Step) -> bool:
        return any(step.name in each["arms"] for each in self._rounds_of(step))

    def add(self, step: Step, measured: dict[str, float], side_by_side: bool) -> None:
        if not self._rounds_of(step):
            workload, concurrency = step.traffic.key
            about = {"round": step.round, "workload": workload, "concurrency": concurrency}
            self.rounds.append(about | {"side_by_side": side_by_side, "arms": {}})
        [found] = self._rounds_of(step)
        # In the order in which the arms were named, whatever the order of the round.
        order = [f"{arm}{again}" for again in ("", AGAIN) for arm in step.traffic.arms]
        arms = found["arms"] | {step.name: measured}
        found["arms"] = {name: arms[name] for name in order if name in arms}

    def save(self, state: dict[str, Any], hardware: dict[str, Any], is_finished: bool) -> Run:
        """`state` has the arms, their failures, and whether their tokens were checked."""
        rows = summary.summarize(self.rounds, set(state["failures"]))
        run = self._setup | state | {"summary": rows, "rounds": self.rounds}
        if self._kept:
            run = keeping.merged(self._kept, run)
        if not is_finished:
            begun = list(dict.fromkeys(map(key_of, self.rounds)))
            run["unfinished"] = {"fingerprint": self._fingerprint, "cases": begun}
        run |= {"verdicts": list(verdicts(run)), "highest_rates": list(highest_rates(run))}
        run["best_stock"] = [
            {"workload": key[0], "concurrency": key[1], "arm": arm}
            for (key, _), arm in summary.best_stocks(run["rounds"], state["failures"]).items()
        ]
        if self.rounds:
            output = self._experiment.output
            if self.backup and not self._is_saved:
                self.backup.write_bytes(output.read_bytes())
            runs = self._others | {self._experiment.label: run}
            save_results(output, self._setup["command"], headline_of(runs), hardware, runs=runs)
            self._is_saved = True
        return run

    def _rounds_of(self, step: Step) -> list[Round]:
        wanted = (step.traffic.key, step.round)
        return [each for each in self.rounds if (key_of(each), each["round"]) == wanted]


def headline_of(runs: dict[str, Run]) -> dict[str, float]:
    return {
        f"{label}_{name}".lstrip("_"): value
        for label, run in runs.items()
        for name, value in _headline(run, bool(label)).items()
    }


def _headline(run: Run, across_profiles: bool) -> dict[str, float]:
    loads = [load["workload"] for load in run.get("loads", [])]
    figures = summary.headline(run["summary"], run["arms"], across_profiles, loads)
    rivals = {(key_of(each), each["rival"]) for each in run.get("verdicts", [])}
    repeated = {key_of(row) for row in run["summary"] if row["arm"].endswith(AGAIN)}
    # One at a time, a baseline's repeats are its rounds.
    for row in run["summary"]:
        if (key_of(row), row["arm"]) in rivals and key_of(row) not in repeated:
            _, lowest, highest = row[THROUGHPUT]
            name = summary.prefix_of(row, loads) + "baseline_spread"
            figures[name] = max(figures.get(name, 0), round(highest / lowest - 1, 4))
    for found in run.get("highest_rates", []):
        name, rate = f"{found['arm']}_highest_rate", found["rate"] or 0
        figures[name] = min(figures.get(name, rate), rate)
    return figures
