"""series.json as Markdown."""

from collections.abc import Collection, Iterator
from typing import Any

from benchmarks.serving import report
from benchmarks.tables import commands_block, grid, with_range
from patches.tool.measured import side_by_side
from vllm_cc.bench.summary import AGAIN, Run, with_stock

_COLUMNS = (
    "tokens_per_s",
    "vs_stock",
    "p99_ttft_ms",
    "uploads_per_step",
    "downloads_per_step",
    "launches_per_step",
)
_RANGED = ("vs_stock", "p99_ttft_ms")
_OVERVIEW = (
    "Model",
    "Load",
    "Arm",
    "Rounds",
    "Tokens/s: arm / stock",
    "Over stock's",
    "Stock over itself",
    "p99 first token, ms: arm / stock",
    "Launches a step: arm / stock",
    "GPU busy in stock",
)


def table(results: dict[str, Any]) -> str:
    runs, tokens = results["runs"].values(), results["tokens"]
    parts = [_overview(runs), *([tokens_table(tokens)] if tokens else [])]
    commands = [c for run in runs for c in (*run.get("earlier_commands", []), run["command"])]
    commands += [tokens["command"]] if tokens else []
    return "\n\n".join([*parts, commands_block(commands)])


def _overview(runs: Collection[Run]) -> str:
    """One line for each patch and load, beside the stock that ran with it."""
    lines = sorted(line for run in runs for group in side_by_side(run) for line in _lines(group))
    devices = ", ".join(sorted({run["device"] for run in runs}))
    caption = f"On {devices}; an arm with @ is emulated. Median (range) within rounds."
    failures = [f"**{arm} FAILED:** {why}" for run in runs for arm, why in run["failures"].items()]
    return "\n\n".join([caption, grid(_OVERVIEW, lines), *failures])


def _lines(run: Run) -> Iterator[list[str]]:
    rows = {row["arm"]: row for row in run["summary"]}
    for arm, row in rows.items():
        if "vs_stock" not in row:
            continue
        stock, again = (rows.get(with_stock(arm)[1] + suffix, {}) for suffix in ("", AGAIN))
        yield [
            run["model"],
            f"{row['workload']}, {row['concurrency']} at once",
            arm,
            str(row["rounds"]),
            _pair(row, stock, "tokens_per_s"),
            with_range(row["vs_stock"], ".2f"),
            with_range(again["vs_itself"], ".2f") if "vs_itself" in again else "",
            _pair(row, stock, "p99_ttft_ms"),
            _pair(row, stock, "launches_per_step"),
            f"{stock['gpu_ms'][0] / stock['step_ms'][0]:.0%}" if "gpu_ms" in stock else "",
        ]


def _pair(patched: dict[str, Any], stock: dict[str, Any], name: str) -> str:
    return " / ".join(f"{row[name][0]:,.0f}" for row in (patched, stock) if name in row)


def speed_table(run: Run) -> str:
    return "\n\n".join(report.markdown(group, _COLUMNS, _RANGED) for group in side_by_side(run))


def tokens_table(tokens: dict[str, Any]) -> str:
    lines = [
        [each["scenario"], each["arm"], f"{each['differing']} of {each['requests']}"]
        for each in tokens["replays"]
    ]
    failures = [f"**{name} FAILED:** {why}" for name, why in tokens["failures"].items()]
    caption = f"Tokens and logprobs with the series against stock's, on {tokens['device']}."
    titles = "Scenario", "Arm", "Replies that differ"
    return "\n\n".join([caption, grid(titles, lines), *failures])
