"""loader.json as Markdown."""

from typing import Any

from benchmarks.loader.summary import POOL_ARM
from benchmarks.tables import grid, section, with_range

_STARTS = ("Loader", "Whole start, s", "KV cache, tokens")
_HEADLINE = {
    "speedup_vs_best_stock": (
        "Speed-up over vLLM's fastest loader, at the largest size",
        "at least 2; 1 at the others",
    ),
    "share_of_bridge": ("Share of the bridge's bandwidth that is used", "at least 0.7"),
    "kv_cache_vs_stock": ("Size of the KV cache, over stock's", "1"),
}


def table(document: dict[str, Any]) -> str:
    parts = [_loads(document["summary"])]
    if starts := document["starts"]:
        parts.append(grid(_STARTS, (_start_row(arm, start) for arm, start in starts.items())))
    if failed := sorted({load["arm"] for load in document["loads"] if "failure" in load}):
        parts.append(f"**Loads FAILED:** {', '.join(failed)}.")
    if document["not_installed"]:
        parts.append(f"Not installed: {', '.join(document['not_installed'])}.")
    caption = f"`{POOL_ARM}` is our default. Seconds that loading adds: median (range)."
    return section(document, caption, *parts, titles=_HEADLINE)


def _loads(rows: list[dict[str, Any]]) -> str:
    """A row for each loader, and a column for each size and state of the page cache."""
    seconds = {(row["arm"], _case(row)): with_range(row["added_s"], ".2f") for row in rows}
    cases = list(dict.fromkeys(map(_case, rows)))
    lines = []
    for arm in dict.fromkeys(row["arm"] for row in rows):
        peak = max(row["peak_host_mib"] for row in rows if row["arm"] == arm)
        lines.append([arm, *(seconds.get((arm, case), "") for case in cases), f"{peak:,.0f}"])
    return grid(("Loader", *cases, "Peak host memory, MiB"), lines)


def _case(row: dict[str, Any]) -> str:
    return f"{row['bytes'] / 2**30:.2g} GiB {'cached' if row['cached'] else 'from disk'}, s"


def _start_row(arm: str, start: dict[str, Any]) -> list[str]:
    if "failure" in start:
        return [arm, "FAILED", ""]
    return [arm, f"{start['seconds']:.1f}", f"{start['kv_cache_tokens']:,}"]
