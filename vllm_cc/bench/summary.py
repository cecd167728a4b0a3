"""From rounds to medians, ranges and headline figures. A ratio is taken within its round."""

from collections import defaultdict
from collections.abc import Callable, Collection
from statistics import median
from typing import Any

from vllm_cc.harness.arms import CC_AWARE, GOLD, STOCK, UNAWARE, Arm

AGAIN = " again"
Round = dict[str, Any]
Run = dict[str, Any]
# A workload's name and its concurrency, which is 0 where it has no limit.
CaseKey = tuple[str, int]


def key_of(row: dict[str, Any]) -> CaseKey:
    return row["workload"], row["concurrency"]


def title_of(key: CaseKey) -> str:
    workload, concurrency = key
    return f"{workload}, c={concurrency}" if concurrency else workload


def summarize(rounds: list[Round], failed: set[str]) -> list[dict[str, Any]]:
    """One row for each case and arm, with [median, lowest, highest] of each measure."""
    values: dict[tuple[str, int, str], dict[str, list[float]]] = {}
    best = best_stocks(rounds, failed)
    for each in rounds:
        runs = {arm: run for arm, run in each["arms"].items() if server_of(arm) not in failed}
        speeds = {arm: run["tokens_per_s"] for arm, run in runs.items()}
        for arm, run in runs.items():
            row = values.setdefault((each["workload"], each["concurrency"], arm), defaultdict(list))
            rival = best.get((key_of(each), with_stock(arm)[1]))
            for name, value in (run | _ratios(arm, speeds, rival)).items():
                row[name].append(value)
    return [
        {"workload": workload, "concurrency": concurrency, "arm": arm}
        | {"rounds": len(row["tokens_per_s"])}
        | {name: [median(found), min(found), max(found)] for name, found in row.items()}
        for (workload, concurrency, arm), row in values.items()
    ]


def best_stocks(rounds: list[Round], failed: Collection[str]) -> dict[tuple[CaseKey, str], str]:
    """By case and stock@PROFILE, the fastest tuning of it, wherever two or more were tried."""
    speeds: dict[tuple[CaseKey, str], dict[str, list[float]]] = defaultdict(dict)
    for each in rounds:
        for arm, run in each["arms"].items():
            if arm == server_of(arm) and arm not in failed and Arm(arm.partition("@")[0]).is_stock:
                tried = speeds[key_of(each), with_stock(arm)[1]]
                tried.setdefault(arm, []).append(run["tokens_per_s"])
    return {
        key: max((median(found), arm) for arm, found in tried.items())[1]
        for key, tried in speeds.items()
        if len(tried) > 1
    }


def headline(
    rows: list[dict[str, Any]],
    facts: dict[str, dict[str, Any]],
    across_profiles: bool = False,
    loads: Collection[str] = (),
) -> dict[str, float]:
    """Each figure is the worst median over the concurrencies, and over the user's `loads`."""
    figures: dict[str, float] = {}

    def keep(worst: Callable[[float, float], float], name: str, value: float) -> None:
        figures[name] = round(worst(value, figures.get(name, value)), 4)

    for row in rows:
        kind, _, profile = row["arm"].partition("@")
        prefix = prefix_of(row, loads)
        wanted = []
        if "vs_itself" in row:
            keep(max, prefix + "baseline_spread", max(abs(r - 1) for r in row["vs_itself"]))
        elif kind == UNAWARE:
            wanted = [(min, "unaware_ratio", "vs_gold")]
        elif kind == CC_AWARE:
            by_profile = f"{profile}_" if profile and not across_profiles else ""
            wanted = [(min, f"{by_profile}vs_gold", "vs_gold")]
            wanted += [(min, name, name) for name in ("vs_stock", "vs_best_stock")]
            wanted += [(max, f"{by_profile}bridge_tax", "bridge_tax")]
            wanted += [(max, name, name) for name in ("uploads_per_step", "downloads_per_step")]
            memory = [facts.get(a, {}).get("gpu_memory_mib") for a in with_stock(row["arm"])]
            if memory[0] and memory[1]:
                keep(max, "gpu_memory_vs_stock", memory[0] / memory[1])
        for worst, name, measure in wanted:
            if measure in row:
                keep(worst, prefix + name, row[measure][0])
    return figures


def prefix_of(row: dict[str, Any], loads: Collection[str]) -> str:
    return "" if row["workload"] in ("decode", *loads) else row["workload"] + "_"


def _ratios(arm: str, speeds: dict[str, float], best_stock: str | None) -> dict[str, float]:
    speed = speeds[arm]
    if arm.endswith(AGAIN):
        return {"vs_itself": speed / first} if (first := speeds.get(server_of(arm))) else {}
    kind, _, profile = arm.partition("@")
    gold, unemulated = (speeds.get(name) or speeds.get(f"{name}@none") for name in (GOLD, kind))
    stock = speeds.get(with_stock(arm)[1])
    ratios = {}
    if gold and kind != GOLD:
        ratios["vs_gold"] = speed / gold
    if stock and kind not in (GOLD, STOCK):
        ratios["vs_stock"] = speed / stock
        if gold and gold > stock:
            ratios["gap_recovered"] = (speed - stock) / (gold - stock)
    if best_stock in speeds and Arm(kind).is_ours:
        ratios["vs_best_stock"] = speed / speeds[best_stock]
    if unemulated and profile not in ("", "none"):
        ratios["bridge_tax"] = 1 - speed / unemulated
    return ratios


def server_of(arm: str) -> str:
    return arm.removesuffix(AGAIN)


def with_stock(arm: str) -> tuple[str, str]:
    _, at, profile = arm.partition("@")
    return arm, STOCK + at + profile
