"""The report, as data. Nothing in it comes from a prompt, a reply or a server's log.

Format version 1:

    verdict, reasons, notes       the outcome
    switches_at_fault, flags      what to turn off, and the flags to serve with
    answers                       how far each side is from stock's first answers
    answered                      the questions of each kind
    speed                         each measure's median, lowest and highest
    servers                       each server's start-up time, memory and plan
    measured_on, effort, options  the hardware, verify's settings, and the user's
    decisions, doctor, probe      the JSON of `vllm-cc plan`, `doctor` and `probe`
"""

from collections.abc import Iterator
from statistics import median
from typing import Any

from vllm_cc.verify.comparison import summarize
from vllm_cc.verify.trial import Trial
from vllm_cc.verify.verdict import Outcome

FORMAT_VERSION = 1
# One start of each server says little of a smaller difference.
_NOTABLE_SHORTFALL = 0.95


def make_report(outcome: Outcome, setting: dict[str, Any]) -> dict[str, Any]:
    """`setting` says what ran where, and is already fit to share."""
    speed = list(_speed_rows(outcome.stock, outcome.ours))
    return {
        "format_version": FORMAT_VERSION,
        "verdict": outcome.verdict.value,
        "reasons": outcome.reasons,
        "switches_at_fault": [switch.value for switch in outcome.culprits],
        "flags": outcome.flags,
        "notes": [*outcome.notes, *_shortfalls(speed)],
        "answers": _answers(outcome),
        "answered": outcome.answered,
        "speed": speed,
        "servers": [_server(trial, faults) for trial, faults in outcome.trials],
        **setting,
    }


def _answers(outcome: Outcome) -> dict[str, Any]:
    if (baseline := outcome.baseline) is None:
        return {}
    found = {"stock": summarize(baseline.noise)}
    if outcome.ours is not None and outcome.ours.passes:
        found["cc_aware"] = summarize(baseline.distances(outcome.ours.passes))
    return found


def _server(trial: Trial, faults: list[str]) -> dict[str, Any]:
    return {
        "name": trial.name,
        "faults": faults,
        "start_s": trial.start_s,
        "gpu_memory_mib": trial.gpu_memory_mib,
        "plan": trial.plan,
    }


def _speed_rows(stock: Trial | None, ours: Trial | None) -> Iterator[dict[str, Any]]:
    for level, rounds in stock.speed.items() if stock else ():
        row: dict[str, Any] = {
            "concurrency": level,
            "rounds": len(rounds),
            "stock": _ranges(rounds),
        }
        if ours is not None and level in ours.speed:
            row["cc_aware"] = _ranges(ours.speed[level])
            row["vs_stock"] = row["cc_aware"]["tokens_per_s"][0] / row["stock"]["tokens_per_s"][0]
        yield row


def _ranges(rounds: list[dict[str, float]]) -> dict[str, list[float]]:
    """The median, lowest and highest of each measure."""
    found = {name: [each[name] for each in rounds if name in each] for name in rounds[0]}
    return {name: [median(values), min(values), max(values)] for name, values in found.items()}


def _shortfalls(speed: list[dict[str, Any]]) -> Iterator[str]:
    for row in speed:
        if "cc_aware" not in row or row["rounds"] == 1:
            continue
        for measure, what in (("tokens_per_s", "throughput"), ("draft_acceptance", "acceptance")):
            if measure in row["stock"]:
                highest, lowest = row["cc_aware"].get(measure, [0] * 3)[2], row["stock"][measure][1]
                if highest < _NOTABLE_SHORTFALL * lowest:
                    level = row["concurrency"]
                    yield f"At concurrency {level}, {what} was below stock's in every round."
