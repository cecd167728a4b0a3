"""What benchmark_series has measured of a patch."""

import hashlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from patches.tool.series import FOLDER, Patch
from vllm_cc.bench.record import read_runs
from vllm_cc.bench.summary import AGAIN, Run, key_of, summarize, title_of, with_stock
from vllm_cc.harness.tables import grid, with_range

RESULTS = FOLDER.parent / "benchmarks" / "results" / "series.json"
_MEASURES = {
    "tokens_per_s": ("tokens/s", ",.0f"),
    "median_tpot_ms": ("median TPOT, ms", ".1f"),
    "p99_ttft_ms": ("p99 TTFT, ms", ".0f"),
    "uploads_per_step": ("uploads a step", ".1f"),
    "downloads_per_step": ("downloads a step", ".1f"),
    "launches_per_step": ("launches a step", ".0f"),
}


def digest(patches: Iterable[Patch]) -> str:
    """Of their changes to vLLM's code. A patch keeps it when its number, tests or words change."""
    diffs = [diff for patch in patches for diff in patch.diffs if diff.path.startswith("vllm/")]
    changes = [(diff.path, hunk.old, hunk.new) for diff in diffs for hunk in diff.hunks]
    return hashlib.sha256(ascii(changes).encode()).hexdigest()[:12]


def side_by_side(run: Run) -> list[Run]:
    """Its rounds, by the arms that they had. Others may be from a faster or slower machine."""
    groups: dict[frozenset[str], list[Any]] = {}
    for each in run["rounds"]:
        groups.setdefault(frozenset(each["arms"]), []).append(each)
    return [
        run | {"rounds": rounds, "summary": summarize(rounds, set(run["failures"]))}
        for arms, rounds in groups.items()
        if len(groups) == 1 or len({arm.removesuffix(AGAIN) for arm in arms}) > 1
    ]


def speed_of(patch: Patch, results: Path) -> str:
    """Markdown. Figures for an earlier form of the patch do not count."""
    runs = read_runs(results)["runs"].values() if results.exists() else []
    groups = [group for run in runs for group in side_by_side(run)]
    found = [part for group in groups for part in _comparisons(group, digest([patch]))]
    return "\n\n".join(found) or "Its effect on speed is unmeasured."


def _comparisons(run: Run, wanted: str) -> Iterator[str]:
    rows = {row["arm"]: row for row in run["summary"]}
    for arm, row in rows.items():
        if run.get("digests", {}).get(arm) != wanted or "vs_stock" not in row:
            continue
        stock = with_stock(arm)[1]
        profile = arm.partition("@")[2]
        how = f"with CC emulated (`{profile}` costs), not on CC hardware"
        yield (
            f"{run['model']} with dummy weights, {title_of(key_of(row))}, on {run['device']}, "
            f"{how if profile else 'with the CC path forced on'}. "
            f"Median (range) of {row['rounds']} rounds. Throughput was "
            f"{with_range(row['vs_stock'], '.2f')} of that without the change, which against "
            f"itself gave {with_range(rows[stock + AGAIN]['vs_itself'], '.2f')}."
        )
        yield _before_and_after(rows[stock], row)


def _before_and_after(before: dict[str, Any], after: dict[str, Any]) -> str:
    lines = [
        [title, with_range(before[name], style), with_range(after[name], style)]
        for name, (title, style) in _MEASURES.items()
        if name in after
    ]
    return grid(["", "Without the change", "With it"], lines)
