"""From single loads to medians and headline figures."""

from collections import defaultdict
from statistics import median
from typing import Any

POOL_ARM = "pool-prewarm"
Row = dict[str, Any]


def summarize(loads: list[Row]) -> list[Row]:
    """`added_s` is all of a load and its teardown, less what stock takes to build the model."""
    runs, building = defaultdict(list), defaultdict(list)
    for load in (load for load in loads if "failure" not in load):
        runs[load["bytes"], load["cached"], load["arm"]].append(load)
        if _is_stock(load["arm"]):
            building[load["bytes"]].append(load["create_model_s"])
    rows = []
    for (size, cached, arm), found in runs.items():
        added = [load["total_s"] - median(building[size] or [0]) for load in found]
        row = {"bytes": size, "cached": cached, "arm": arm, "rounds": len(found)}
        row["added_s"] = [median(added), min(added), max(added)]
        row["gbps"] = size / 1e9 / median(load["load_weights_s"] for load in found)
        row["peak_host_mib"] = max(load["peak_host_mib"] for load in found)
        rows.append(row | {"contexts": max(load.get("contexts", 1) for load in found)})
    return rows


def main_row(rows: list[Row]) -> Row | None:
    ours = [row for row in rows if row["arm"] == POOL_ARM and row["cached"]]
    return max(ours, key=lambda row: row["bytes"], default=None)


def headline(rows: list[Row], bridge_gbps: float | None) -> dict[str, float]:
    figures, main = {}, main_row(rows)
    for ours in (row for row in rows if row["arm"] == POOL_ARM):
        alike = [r for r in rows if (r["bytes"], r["cached"]) == (ours["bytes"], ours["cached"])]
        if stock := [row["added_s"][0] for row in alike if _is_stock(row["arm"])]:
            size = f"{ours['bytes'] / 2**30:.2g}gib_"
            prefix = "" if ours is main else size if ours["cached"] else "cold_"
            figures[f"{prefix}speedup_vs_best_stock"] = min(stock) / ours["added_s"][0]
    if main and bridge_gbps:
        figures["share_of_bridge"] = main["gbps"] / bridge_gbps
    return {name: round(value, 3) for name, value in figures.items()}


def _is_stock(arm: str) -> bool:
    return not arm.startswith("pool")
