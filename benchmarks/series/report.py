"""series.json as Markdown."""

from typing import Any

from benchmarks.serving import report
from benchmarks.tables import grid
from patches.tool.measured import side_by_side
from vllm_cc.bench.summary import Run

_COLUMNS = (
    "tokens_per_s",
    "vs_stock",
    "p99_ttft_ms",
    "uploads_per_step",
    "downloads_per_step",
    "launches_per_step",
)
_RANGED = ("vs_stock", "p99_ttft_ms")


def table(results: dict[str, Any]) -> str:
    runs, tokens = results["runs"].values(), results["tokens"]
    parts = [*map(speed_table, runs), *([tokens_table(tokens)] if tokens else [])]
    commands = [c for run in runs for c in (*run.get("earlier_commands", []), run["command"])]
    commands += [tokens["command"]] if tokens else []
    return "\n\n".join([*parts, "\n".join(["```sh", *commands, "```"])])


def speed_table(run: Run) -> str:
    return "\n\n".join(report.markdown(group, _COLUMNS, _RANGED) for group in side_by_side(run))


def tokens_table(tokens: dict[str, Any]) -> str:
    lines = [
        [each["scenario"], each["arm"], f"{each['differing']} of {each['requests']}"]
        for each in tokens["replays"]
    ]
    failures = [f"**{name} FAILED:** {why}" for name, why in tokens["failures"].items()]
    caption = f"Tokens and logprobs with the series against stock's, on {tokens['device']}."
    return "\n\n".join([caption, grid(["replay", "arm", "replies that differ"], lines), *failures])
