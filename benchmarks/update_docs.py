"""Rewrites the tables and the plot in the README and docs/ from the files in results/."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import (
    benchmark_emulator,
    benchmark_link,
    benchmark_pacer,
    benchmark_pacer_load,
    benchmark_soak,
    readme,
)
from benchmarks.kv import report as kv_report
from benchmarks.loader import report as loader_report
from benchmarks.production import report as production_report
from benchmarks.results_file import RESULTS_DIR, read_results
from benchmarks.series import report as series_report
from benchmarks.serving import report
from benchmarks.startup import summary as startup_summary
from benchmarks.tables import commands_block
from benchmarks.validation import cells

DOCS = Path(__file__).parents[1] / "docs"
_BLOCK = re.compile(r"(<!-- results:([\w-]+) -->\n).*?(<!-- /results -->)", re.DOTALL)
_COLUMNS = (
    "tokens_per_s",
    "vs_gold",
    "vs_stock",
    "median_tpot_ms",
    "p99_ttft_ms",
    "uploads_per_step",
    "downloads_per_step",
    "launches_per_step",
)
_PLOTTED = ("none@h200", "sync@h200", "v10c@h200", "cc-aware@h200", "gold")

Row = dict[str, Any]


def _part(run: dict[str, Any], keep: Callable[[Row], bool]) -> dict[str, Any]:
    return run | {"summary": list(filter(keep, run["summary"]))}


def _serving(keep: Callable[[Row], bool] = bool) -> Callable[[Any], str]:
    def table(results: dict[str, Any]) -> str:
        run = results["runs"][""]
        commands = commands_block([*run.get("earlier_commands", []), run["command"]])
        figures = report.markdown(_part(run, keep), _COLUMNS, ranged=("vs_gold", "vs_stock"))
        return f"{figures}\n\n{commands}"

    return table


def _is_decode(row: Row) -> bool:
    return bool(row["workload"] == "decode")


# A block's name, its results files, and what turns those into Markdown.
BLOCKS: dict[str, tuple[str, Callable[..., str]]] = {
    "readme-chat": ("production", readme.chat_table),
    "readme-waits": ("loader startup kv", readme.waits_table),
    "decode": ("decode", _serving()),
    "ablation": ("variants", _serving(keep=lambda r: _is_decode(r) and r["concurrency"] == 128)),
    "other-requests": ("variants", _serving(keep=lambda row: not _is_decode(row))),
    "production-steady": ("production", production_report.steady_table),
    "production-traffic": ("production", production_report.traffic_table),
    "production-harsh": ("production_harsh", production_report.profile_table),
    "production-b300": ("production_b300", production_report.profile_table),
    "production-servers": ("production", production_report.graph_costs_table),
    "best-stock": ("production", production_report.best_stock_table),
    "validation": ("validation", cells.table),
    "loader": ("loader", loader_report.table),
    "startup": ("startup", startup_summary.report),
    "startup-phases": ("startup", startup_summary.phases_table),
    "kv": ("kv", kv_report.table),
    "kv-harsh": ("kv_harsh", kv_report.restores_table),
    "emulator": ("emulator", benchmark_emulator.table),
    "soak": ("soak", benchmark_soak.table),
    "pacer": ("pacer", benchmark_pacer.table),
    "pacer-load": ("pacer_load", benchmark_pacer_load.table),
    "link": ("link", benchmark_link.table),
    "series": ("series", series_report.table),
}


def with_current_figures(page: str) -> str:
    def fill(block: re.Match[str]) -> str:
        files, table = BLOCKS[block[2]]
        paths = [RESULTS_DIR / f"{file}.json" for file in files.split()]
        is_measured = all(path.exists() for path in paths)
        figures = table(*map(read_results, paths)).strip() if is_measured else "Not measured yet."
        return f"{block[1]}{figures}\n{block[3]}"

    return _BLOCK.sub(fill, page)


def main() -> None:
    for path in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        path.write_text(with_current_figures(path.read_text()))
    ablation = read_results(RESULTS_DIR / "variants.json")["runs"][""]
    report.plot(_part(ablation, _is_decode), DOCS / "variants.png", _PLOTTED)


if __name__ == "__main__":
    main()
