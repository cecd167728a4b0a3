"""kv.json as Markdown."""

from collections.abc import Collection
from typing import Any

from benchmarks.tables import grid, section, with_range

_MS, _MIB = 1e-3, 2**20
_MEASURES = {
    "cold_ttft_s": ("TTFT of a new prompt, ms", _MS),
    "gpu_hit_ttft_s": ("TTFT of a hit on the GPU, ms", _MS),
    "warm_ttft_s": ("TTFT of a restore, ms", _MS),
    "busy_ttft_s": ("TTFT of a restore beside neighbours, ms", _MS),
    "first_reuse_ttft_s": ("TTFT of a first reuse, ms", _MS),
    "neighbour_p99_itl_s": ("Neighbours' p99 gap, ms", _MS),
    "restored_bytes": ("Restored, MiB", _MIB),
    "spilled_bytes": ("Stored and never reused, MiB", _MIB),
    "chat_mean_ttft_s": ("Chat: mean TTFT, ms", _MS),
    "chat_stored_bytes": ("Chat: stored, MiB", _MIB),
    "chat_restored_bytes": ("Chat: restored, MiB", _MIB),
}
# All are of the default, `threshold-2`.
_HEADLINE = {
    "restored_share": ("Share of the prefix that is restored, in the worst round", "at least 0.9"),
    "warm_ttft_vs_floor": (
        "TTFT of a restore, over gold's plus the prefix's time on the bridge",
        "at most 1.15",
    ),
    "spill_share": ("Bytes stored and never reused, over `threshold-1`'s", "at most 0.01"),
    "neighbour_itl_ratio": ("Neighbours' p99 gap during a restore, over gold's", "at most 1.25"),
}
_OF_RESTORES = ("cold_ttft_s", "warm_ttft_s", "busy_ttft_s", "neighbour_p99_itl_s")


def table(document: dict[str, Any], measures: Collection[str] = tuple(_MEASURES)) -> str:
    arms = document["summary"]
    rows = [
        [title, *(with_range(a[name], ",.1f", unit) if name in a else "" for a in arms.values())]
        for name, (title, unit) in _MEASURES.items()
        if name in measures and any(name in arm for arm in arms.values())
    ]
    failures = [f"**{arm} FAILED:** {why}" for arm, why in document["failures"].items()]
    rounds = max(map(len, document["rounds"].values()))
    chat = "; the chat runs once" if "chat_mean_ttft_s" in measures else ""
    caption = f"`gold` is never emulated. Median (range) of {rounds} rounds{chat}."
    return section(document, caption, grid(["", *arms], rows), *failures, titles=_HEADLINE)


def restores_table(document: dict[str, Any]) -> str:
    return table(document, _OF_RESTORES)
