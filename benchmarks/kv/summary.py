"""From rounds to medians and headline figures."""

from statistics import median

GOLD, GOLD_AGAIN, OURS, EAGER = "gold", "gold again", "threshold-2", "threshold-1"
Rounds = dict[str, list[dict[str, float]]]
Summary = dict[str, dict[str, list[float]]]


def summarize(rounds: Rounds) -> Summary:
    """For each arm, [median, lowest, highest] of each measure. The chat runs in one round only."""

    def spread(runs: list[dict[str, float]], name: str) -> list[float]:
        found = [run[name] for run in runs if name in run]
        return [median(found), min(found), max(found)]

    return {arm: {name: spread(runs, name) for name in runs[0]} for arm, runs in rounds.items()}


def headline(summary: Summary, prefix_bytes: int, h2d_gbps: float | None) -> dict[str, float]:
    middle = {arm: {name: found[0] for name, found in row.items()} for arm, row in summary.items()}
    ours, gold, figures = middle.get(OURS), middle.get(GOLD), {}
    if ours is None:
        return {}
    # The worst round, and by the ledger wherever there is one.
    restored = summary[OURS].get("ledger_upload_bytes", summary[OURS]["restored_bytes"])
    figures["restored_share"] = restored[1] / prefix_bytes
    figures["first_reuse_vs_cold"] = ours["first_reuse_ttft_s"] / ours["cold_ttft_s"]
    if (eager := middle.get(EAGER)) and eager["spilled_bytes"]:
        figures["spill_share"] = ours["spilled_bytes"] / eager["spilled_bytes"]
    if gold:
        figures["neighbour_itl_ratio"] = ours["neighbour_p99_itl_s"] / gold["neighbour_p99_itl_s"]
    if gold and h2d_gbps:
        floor = gold["warm_ttft_s"] + prefix_bytes / h2d_gbps / 1e9
        figures["warm_ttft_vs_floor"] = ours["warm_ttft_s"] / floor
    if gold and (again := middle.get(GOLD_AGAIN)):
        figures["baseline_spread"] = abs(again["warm_ttft_s"] / gold["warm_ttft_s"] - 1)
    return {name: round(value, 4) for name, value in figures.items()}
