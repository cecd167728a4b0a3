"""loader.json as Markdown."""

from typing import Any

from benchmarks.tables import grid, section, with_range

_LOADS = ("GiB", "Page cache", "Arm", "Rounds", "Added, s", "GB/s", "Contexts", "Peak host MiB")
_STARTS = ("Arm", "Whole start, s", "KV cache, tokens")


def table(document: dict[str, Any]) -> str:
    parts = [grid(_LOADS, map(_load_row, document["summary"]))]
    if starts := document["starts"]:
        parts.append(grid(_STARTS, (_start_row(arm, start) for arm, start in starts.items())))
    if failed := sorted({load["arm"] for load in document["loads"] if "failure" in load}):
        parts.append(f"**Loads FAILED:** {', '.join(failed)}.")
    if document["not_installed"]:
        parts.append(f"Not installed: {', '.join(document['not_installed'])}.")
    if earlier := document.get("earlier_commands"):
        parts.append(f"With what `--keep` kept of {', '.join(f'`{c}`' for c in earlier)}.")
    return section(document, "Median (range) over the rounds.", *parts)


def _load_row(row: dict[str, Any]) -> list[object]:
    case = [f"{row['bytes'] / 2**30:.2g}", "warm" if row["cached"] else "cold", row["arm"]]
    speed = [with_range(row["added_s"], ".2f"), f"{row['gbps']:.1f}"]
    return [*case, row["rounds"], *speed, row["contexts"], f"{row['peak_host_mib']:,.0f}"]


def _start_row(arm: str, start: dict[str, Any]) -> list[str]:
    if "failure" in start:
        return [arm, "FAILED", ""]
    return [arm, f"{start['seconds']:.1f}", f"{start['kv_cache_tokens']:,}"]
