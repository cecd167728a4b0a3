"""The production benchmark's ratios and headlines, and what each headline covers."""

from collections.abc import Callable, Iterable
from statistics import median, quantiles
from typing import Any, NamedTuple

from benchmarks.production.arms import UNEMULATED
from benchmarks.production.cases import POISSON, STEADY, TRAFFIC, Case
from benchmarks.production.deployments import DENSE, DEPLOYMENTS, PRODUCTION
from vllm_cc.harness.arms import CC_AWARE, GOLD, Arm

COUNTED = ("launches", "uploads", "downloads")
# Requests that came together, and those that came to a busy server.
WAITS = ("first_wave_ttft_ms", "arrival_ttft_ms")
_BUSIEST_CLIENT = 0.85

# One case of one shape. Its `rounds` each hold a run of every arm.
Measured = dict[str, Any]
# By shape, then by case.
Shapes = dict[str, dict[str, Measured]]


def ratio(measured: Measured, arm: str, base: str | None) -> list[float]:
    """The median, lowest and highest of the ratios within each round. Empty if an arm is absent."""
    if not {arm, base} <= measured["rounds"][0].keys():
        return []
    ratios = [runs[arm]["tokens_per_s"] / runs[base]["tokens_per_s"] for runs in measured["rounds"]]
    return [median(ratios), min(ratios), max(ratios)]


def typical(measured: Measured, arm: str, name: str) -> float | None:
    found = [runs[arm][name] for runs in measured["rounds"] if name in runs.get(arm, {})]
    return median(found) if found else None


def p99(measured: Measured, arm: str, waits: str) -> float:
    """Over the requests of all rounds, since one round has too few."""
    pooled = [ms for runs in measured["rounds"] for ms in runs[arm][waits]]
    return float(quantiles(pooled, n=100, method="inclusive")[-1])


def fastest_stock(measured: Measured) -> dict[str, Any] | None:
    """None unless a tuning was tried. They are ranked within each round, since the host drifts."""
    tried = [arm for arm in measured["rounds"][0] if Arm(arm).is_stock]
    if not any(Arm(arm).tunings for arm in tried):
        return None
    return {"arm": max(tried, key=lambda arm: ratio(measured, arm, tried[0])[0]), "among": tried}


def best_stock(measured: Measured) -> str | None:
    return (measured.get("best_stock") or {}).get("arm")


def doubts(measured: Measured) -> list[str]:
    runs = [run for each in measured["rounds"] for run in each.values()]
    causes = {
        "the client was too busy": any(r.get("client_busy", 0) > _BUSIEST_CLIENT for r in runs),
        "requests were preempted": any(run.get("preemptions") for run in runs),
    }
    return [cause for cause, holds in causes.items() if holds]


class _Headline(NamedTuple):
    # The shapes and cases that its target is for.
    wanted: list[tuple[str, str]]
    worst: Callable[[Iterable[float]], float]
    # None, or one figure of a case.
    figure: Callable[[Measured], list[float]]


def _pairs(shapes: Iterable[str], cases: Iterable[Case]) -> list[tuple[str, str]]:
    found = [(shape, case) for shape in shapes for case in cases]
    return [(s, str(case)) for s, case in found if case in DEPLOYMENTS[s].cases]


def _over(base: str) -> Callable[[Measured], list[float]]:
    return lambda measured: ratio(measured, CC_AWARE, base)[:1]


def _tax(measured: Measured) -> list[float]:
    return [1 - kept for kept in _over(UNEMULATED)(measured)]


def _count(name: str) -> Callable[[Measured], list[float]]:
    return lambda measured: [measured["per_step"][name]] if measured.get("per_step") else []


def _waits(measured: Measured) -> list[float]:
    if CC_AWARE not in measured["rounds"][0]:
        return []
    return [max(p99(measured, CC_AWARE, waits) / p99(measured, GOLD, waits) for waits in WAITS)]


_STEADY, _TRAFFIC = _pairs(PRODUCTION, STEADY), _pairs((*PRODUCTION, DENSE), TRAFFIC)
_CLOSED_LOOP = [pair for pair in _TRAFFIC if pair[1] != str(POISSON)]
_HEADLINES = {
    "steady_vs_gold": _Headline(_STEADY, min, _over(GOLD)),
    "steady_bridge_tax": _Headline(_STEADY, max, _tax),
    **{f"steady_{name}_per_step": _Headline(_STEADY, max, _count(name)) for name in COUNTED},
    "traffic_vs_gold": _Headline(_CLOSED_LOOP, min, _over(GOLD)),
    "traffic_vs_best_stock": _Headline(
        _CLOSED_LOOP, min, lambda measured: ratio(measured, CC_AWARE, best_stock(measured))[:1]
    ),
    "traffic_bridge_tax": _Headline(_CLOSED_LOOP, max, _tax),
    "ttft_p99_vs_gold": _Headline(_TRAFFIC, max, _waits),
}


def headline(shapes: Shapes) -> tuple[dict[str, float], dict[str, str]]:
    """The worst case of each, and a sentence on what it is the worst of."""
    figures, covers = {}, {}
    for name, (wanted, worst, figure) in _HEADLINES.items():
        done = {(s, case): shapes[s][case] for s, case in wanted if case in shapes.get(s, {})}
        if done := {pair: measured for pair, measured in done.items() if figure(measured)}:
            figures[name] = round(worst(figure(measured)[0] for measured in done.values()), 3)
            covers[name] = _coverage(done, len(wanted))
    return figures, covers


def _coverage(done: dict[tuple[str, str], Measured], wanted: int) -> str:
    groups: dict[str, list[str]] = {}
    for shape in dict.fromkeys(shape for shape, _ in done):
        cases = ", ".join(case for other, case in done if other == shape)
        groups.setdefault(cases, []).append(f"`{shape}`")
    listed = "; ".join(f"{', '.join(shapes)} at {cases}" for cases, shapes in groups.items())
    rounds = sorted({len(measured["rounds"]) for measured in done.values()})
    sentences = [
        f"{len(done)} of {wanted} cases: {listed}",
        f"Rounds: {' to '.join(map(str, dict.fromkeys([rounds[0], rounds[-1]])))}",
        *(f"In `{s}` at {c}, {doubt}" for (s, c), each in done.items() for doubt in doubts(each)),
    ]
    return ". ".join(sentences) + "."
