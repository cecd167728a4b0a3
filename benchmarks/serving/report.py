"""A comparison as a Markdown table and as a plot."""

from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

from benchmarks.tables import grid, with_range
from vllm_cc.bench.plot import draw_bars
from vllm_cc.bench.summary import AGAIN

COLUMNS = {
    "tokens_per_s": ("Output tokens/s", ",.0f"),
    "vs_gold": ("Over gold's", ".2f"),
    "vs_stock": ("Over stock's", ".2f"),
    "gap_recovered": ("Gap recovered", ".0%"),
    "median_tpot_ms": ("Time a token, ms", ".1f"),
    "p99_tpot_ms": ("p99 time a token, ms", ".1f"),
    "median_ttft_ms": ("First token, ms", ".0f"),
    "p99_ttft_ms": ("p99 first token, ms", ".0f"),
    "uploads_per_step": ("Uploads a step", ".1f"),
    "downloads_per_step": ("Downloads a step", ".1f"),
    "launches_per_step": ("Launches a step", ".0f"),
}
_WITHOUT_LEDGER = {"uploads_per_step", "downloads_per_step"}


def markdown(
    run: dict[str, Any], columns: Sequence[str] = tuple(COLUMNS), ranged: Container[str] = COLUMNS
) -> str:
    """Each figure is a median. Those of the columns in `ranged` have their range too."""
    rows = _in_order(run["summary"])
    shown = [name for name in columns if any(_cell(row, name) for row in rows)]
    lines, last_case = [], None
    for row in rows:
        case = _case(row)
        arm = row["arm"]
        cells = [_cell(row, name, name in ranged) for name in shown]
        if arm.endswith(AGAIN):
            arm += f": {with_range(row['vs_itself'], '.2f')} of itself"
            cells = [""] * len(shown)
        lines.append([case if case != last_case else "", arm, *cells])
        last_case = case
    table = grid(["Load", "Arm", *(COLUMNS[name][0] for name in shown)], lines)
    failures = "".join(f"\n\n**{arm} FAILED:** {why}" for arm, why in run["failures"].items())
    return f"{caption(run)}\n\n{table}{failures}"


def caption(run: dict[str, Any]) -> str:
    counts = sorted({row["rounds"] for row in run["summary"]} or {0})
    rounds = " or ".join(map(str, counts))
    profiles = {arm.partition("@")[2] for arm in run["arms"]} - {"", "none"}
    emulation = "an arm with @ is emulated" if profiles else "no emulation"
    model = run["model"] + ", with a draft model," * ("--draft-shape" in run.get("command", ""))
    return f"{model} on {run['device']}; {emulation}. Median (range) of {rounds} rounds."


def plot(run: dict[str, Any], path: Path, arms: Sequence[str] | None = None) -> None:
    from matplotlib.figure import Figure

    rows = [r for r in _in_order(run["summary"]) if not r["arm"].endswith(AGAIN)]
    names = list(arms or dict.fromkeys(row["arm"] for row in rows))
    cases = list(dict.fromkeys((row["workload"], row["concurrency"]) for row in rows))
    figure = Figure(figsize=(max(7.5, 3 + 1.2 * len(cases)), 4.2), layout="constrained")
    axes = figure.subplots()
    draw_bars(axes, rows, names, cases, "tokens_per_s")
    axes.set_xticks(range(len(cases)), [f"{workload}\nc={level}" for workload, level in cases])
    axes.set_ylabel("output tokens/s")
    axes.set_title(caption(run), fontsize=9, loc="left")
    axes.legend(frameon=False, fontsize=8, loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(path, dpi=110)


def _in_order(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    return sorted(rows, key=lambda row: (row["workload"], row["concurrency"]))


def _case(row: dict[str, Any]) -> str:
    return str(row["workload"]) + f", {row['concurrency']} at once" * bool(row["concurrency"])


def _cell(row: dict[str, Any], name: str, with_its_range: bool = True) -> str:
    is_ours = name not in row and name in _WITHOUT_LEDGER
    if (figures := row.get(f"own_{name}" if is_ours else name)) is None:
        return ""
    style = COLUMNS[name][1]
    text = with_range(figures, style) if with_its_range else format(figures[0], style)
    return text + " of ours" * is_ours
