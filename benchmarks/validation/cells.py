"""The paper's four cells, ours beside them, and how the parts of a run are joined."""

from collections.abc import Sequence
from statistics import median
from typing import Any

from benchmarks.tables import commands_block, grid
from vllm_cc.errors import CcError

SCHEDULINGS = ("async", "sync")
PLAIN, EMULATED = "plain", "emulated"
# Tokens a second on an H200 without CC and with it: arXiv 2606.23969, section 5.3.
PUBLISHED = {
    ("async", PLAIN): 3497,
    ("sync", PLAIN): 3174,
    ("async", EMULATED): 3106,
    ("sync", EMULATED): 3133,
}
TARGET_ERROR, TARGET_ROUNDS = 0.05, 3

Cell = tuple[str, str]
# What was measured, plain and emulated.
Round = dict[str, dict[str, float]]
# By scheduling.
Rounds = dict[str, list[Round]]
_STEP_TIMES = {"step_ms": "A step, ms", "gpu_ms": "GPU, ms", "frontend_ms": "API server's CPU, ms"}
_TITLES = ("Cell", "Tokens a second", "Over plain sync", "Over plain async", *_STEP_TIMES.values())


def earlier_rounds(earlier: dict[str, Any], now: dict[str, Any]) -> Rounds:
    """Refuses a file whose rounds could not be set beside those about to be measured."""
    if "cells" not in earlier:
        raise CcError("the output is not from this benchmark. Name another with --output")
    for name, value in now.items():
        if earlier[name] != value:
            raise CcError(
                f"the earlier part differs in its {name}: {earlier[name]}, not {value}. "
                "Name another --output"
            )
    return earlier["cells"]


def due(rounds: Rounds, schedulings: Sequence[str], wanted: int) -> list[tuple[str, bool]]:
    """The rounds that are missing, each as its scheduling and whether its order is turned.

    The schedulings take turns, and every other round runs backwards, so that a host which slows
    down costs all cells alike.
    """
    return [
        (scheduling, bool(number % 2))
        for number in range(wanted)
        for scheduling in (reversed(schedulings) if number % 2 else schedulings)
        if number >= len(rounds.get(scheduling, []))
    ]


def speeds(rounds: Rounds, cell: Cell) -> list[float]:
    return _values(rounds, cell, "tokens_per_s")


def _values(rounds: Rounds, cell: Cell, name: str) -> list[float]:
    scheduling, bridge = cell
    return [each[bridge][name] for each in rounds.get(scheduling, []) if name in each[bridge]]


def _median_of(values: list[float]) -> str:
    return f"{median(values):.1f}" if values else ""


def ratio(rounds: Rounds, cell: Cell, baseline: str) -> float:
    """Over that scheduling with no emulation. Rounds are paired by their number."""
    pairs = zip(speeds(rounds, cell), speeds(rounds, (baseline, PLAIN)), strict=False)
    return median(speed / base for speed, base in pairs)


def published_ratio(cell: Cell, baseline: str) -> float:
    return PUBLISHED[cell] / PUBLISHED[baseline, PLAIN]


def headline(rounds: Rounds) -> dict[str, float]:
    """Empty until both schedulings have a round."""
    if not (fewest := min(len(rounds.get(scheduling, [])) for scheduling in SCHEDULINGS)):
        return {}
    figures = {
        f"{cell[0]}_{cell[1]}_vs_{baseline}": ratio(rounds, cell, baseline)
        for baseline in SCHEDULINGS
        for cell in PUBLISHED
        if cell != (baseline, PLAIN)
    }
    predicted = [(scheduling, EMULATED) for scheduling in SCHEDULINGS]
    figures["worst_error"] = max(
        abs(ratio(rounds, cell, "sync") - published_ratio(cell, "sync")) for cell in predicted
    )
    plain = [speeds(rounds, (scheduling, PLAIN)) for scheduling in SCHEDULINGS]
    figures["baseline_spread"] = max(max(runs) / min(runs) - 1 for runs in plain)
    return {name: round(value, 4) for name, value in figures.items()} | {"rounds": fewest}


def table(results: dict[str, Any]) -> str:
    rounds, figures = results["cells"], results["headline"]
    rows = [
        [
            ", ".join(cell),
            f"{median(speeds(rounds, cell)):,.0f} ({published:,})",
            *(
                f"{ratio(rounds, cell, baseline):.3f} ({published_ratio(cell, baseline):.3f})"
                for baseline in ("sync", "async")
            ),
            *(_median_of(_values(rounds, cell, name)) for name in _STEP_TIMES),
        ]
        for cell, published in PUBLISHED.items()
    ]
    is_met = figures["worst_error"] <= TARGET_ERROR and figures["rounds"] >= TARGET_ROUNDS
    return "\n\n".join(
        [
            f"On {results['hardware']['gpu']}, emulated by `{', '.join(results['profiles'])}`. "
            "The paper's figures are in brackets.",
            grid(_TITLES, rows),
            f"Over plain sync, the worse prediction is off by {figures['worst_error']:.3f}. "
            f"Rounds: {figures['rounds']}. "
            f"The target, at most {TARGET_ERROR} over {TARGET_ROUNDS} rounds or more, is "
            f"{'met' if is_met else '**missed**'}.",
            commands_block(results["commands"]),
        ]
    )
