"""Says whether an arm is faster than its rival, slower, or within the noise of it.

The noise is the 99% confidence interval of their ratio, by Student's t on logarithms.
"""

import math
from collections.abc import Iterator, Sequence
from statistics import geometric_mean, mean
from typing import Any

from vllm_cc.bench.summary import AGAIN, Round, Run, key_of, server_of, with_stock
from vllm_cc.harness.arms import GOLD, STOCK

FASTER, SLOWER, TIE = "faster", "slower", "tie"
TIE_WITHIN = 0.02
THROUGHPUT = "tokens_per_s"
# The first of these that is no tie decides the verdict. A pooling model has only the last latency.
MEASURES = (THROUGHPUT, "median_tpot_ms", "median_ttft_ms", "p99_ttft_ms", "median_e2el_ms")
# Student's t for 99%, by degrees of freedom. Between two entries the larger value is taken.
_T = {1: 63.66, 2: 9.92, 3: 5.84, 4: 4.6, 5: 4.03, 6: 3.71, 7: 3.5, 8: 3.36, 10: 3.17, 20: 2.85}
_WIDEST_NOISE = 1000.0

# A logarithm of one measure for each arm that ran, in each round.
Logs = list[dict[str, float]]


def verdicts(run: Run) -> Iterator[dict[str, Any]]:
    """One for each case, and each arm in it but the baseline."""
    tie_within = run.get("tie_within", TIE_WITHIN)
    for key in dict.fromkeys(map(key_of, run["summary"])):
        rows = {row["arm"]: row for row in run["summary"] if key_of(row) == key}
        rounds = [each for each in run["rounds"] if key_of(each) == key]
        arms = [arm for arm in rows if not arm.endswith(AGAIN)]
        for arm in arms:
            if (rival := run.get("rivals", {}).get(arm) or rival_of(arm, arms)) == arm:
                continue
            if rival not in rows:
                continue
            measures = {
                name: found
                for name in measures_of(rows[arm])
                if (found := _judge(rounds, name, arm, rival, tie_within))
            }
            verdict = _overall(measures, tie_within)
            # Dropping requests is no way to win.
            if _share_failed(rows[arm]) > _share_failed(rows[rival]) + 0.01:
                verdict = SLOWER
            about = {"workload": key[0], "concurrency": key[1], "arm": arm, "rival": rival}
            yield about | {"verdict": verdict, "measures": measures}


def measures_of(row: dict[str, Any]) -> list[str]:
    return [name for name in MEASURES[: -1 if "median_ttft_ms" in row else None] if name in row]


def ran_side_by_side(rounds: Sequence[Round]) -> bool:
    # Version 0.1 always did, and did not say so.
    return all(each.get("side_by_side", True) for each in rounds)


def typical(rounds: Sequence[Round], arm: str, measure: str) -> float:
    """The figure that a verdict's ratio is taken of."""
    names = [arm] if ran_side_by_side(rounds) else [arm, arm + AGAIN]
    runs = [each["arms"].get(name, {}) for each in rounds for name in names]
    values = [run[measure] for run in runs if measure in run]
    return geometric_mean(values) if all(values) else mean(values)


def rival_of(arm: str, arms: Sequence[str]) -> str:
    """Stock under the same emulation. Failing that gold, any stock, or the first arm."""
    kinds = [name.partition("@")[0] for name in arms]
    if arm.partition("@")[0] not in (GOLD, STOCK) and with_stock(arm)[1] in arms:
        return with_stock(arm)[1]
    return arms[next((kinds.index(kind) for kind in (GOLD, STOCK) if kind in kinds), 0)]


def _overall(measures: dict[str, dict[str, Any]], tie_within: float) -> str:
    """A lesser measure cannot overrule a change that only the noise kept from deciding."""
    leanings: set[str] = set()
    for name, each in measures.items():
        if each["verdict"] != TIE:
            return each["verdict"] if leanings <= {each["verdict"]} else TIE
        leanings |= {_direction(name, math.log(each["ratio"]), tie_within)} - {TIE}
    return TIE


def _direction(measure: str, difference: float, noise: float) -> str:
    if abs(difference) <= math.log1p(noise):
        return TIE
    return FASTER if (difference > 0) == (measure == THROUGHPUT) else SLOWER


def _judge(
    rounds: list[Round], measure: str, arm: str, rival: str, tie_within: float
) -> dict[str, Any] | None:
    logs = [
        {name: math.log(run[measure]) for name, run in each["arms"].items() if run.get(measure)}
        for each in rounds
    ]
    if (
        found := (_within_rounds if ran_side_by_side(rounds) else _across_rounds)(logs, arm, rival)
    ) is None:
        return None
    difference, squares, freedom, weight = found
    noise, verdict = None, TIE
    if freedom:
        t = _T[max(known for known in _T if known <= freedom)]
        width = min(t * math.sqrt(squares / freedom * weight), math.log1p(_WIDEST_NOISE))
        noise = max(tie_within, math.expm1(width))
        verdict = _direction(measure, difference, noise)
    return {"ratio": math.exp(difference), "noise": noise, "verdict": verdict}


# The mean difference, a sum of squared errors, its degrees of freedom, and the factor that turns
# the variance of one run into the variance of that mean.
Estimate = tuple[float, float, int, float]


def _within_rounds(logs: Logs, arm: str, rival: str) -> Estimate | None:
    """Side by side, a round's runs follow each other closely, and share the machine's mood."""
    differences = [each[arm] - each[rival] for each in logs if arm in each and rival in each]
    if not differences:
        return None
    from_itself = [
        value - each[server_of(name)]
        for each in logs
        for name, value in each.items()
        if name.endswith(AGAIN) and server_of(name) in each
    ]
    squares = _squares(differences) + sum(error**2 for error in from_itself)
    freedom = len(differences) - 1 + len(from_itself)
    return mean(differences), squares, freedom, 1 / len(differences)


def _across_rounds(logs: Logs, arm: str, rival: str) -> Estimate | None:
    runs: dict[str, list[float]] = {}
    for each in logs:
        for name, value in each.items():
            runs.setdefault(server_of(name), []).append(value)
    if arm not in runs or rival not in runs:
        return None
    ours, theirs = runs[arm], runs[rival]
    # If these two ran once each, the baseline's two runs tell the noise.
    groups = [ours, theirs] if len(ours) + len(theirs) > 2 else list(runs.values())
    freedom = sum(len(group) - 1 for group in groups)
    weight = 1 / len(ours) + 1 / len(theirs)
    return mean(ours) - mean(theirs), sum(map(_squares, groups)), freedom, weight


def _squares(values: list[float]) -> float:
    middle = mean(values)
    return sum((value - middle) ** 2 for value in values)


def _share_failed(row: dict[str, Any]) -> float:
    return row["failed_requests"][0] / row["requests"][0] if "failed_requests" in row else 0.0
