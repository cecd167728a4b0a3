"""The README's tables, which repeat the headline figures."""

from collections.abc import Iterator
from statistics import median
from typing import Any

from benchmarks.loader import summary as loader_summary
from benchmarks.production.cases import CROWD, FEW, MANY
from benchmarks.production.summary import Measured, best_stock, ratio
from benchmarks.startup.summary import BUNDLE, STOCK_COLD, STOCK_WARM, TARGETED
from benchmarks.tables import grid
from vllm_cc.harness.arms import CC_AWARE, GOLD, STOCK

Document = dict[str, Any]
Row = tuple[str, str, str]

_TRITON_GDN = "With `--gdn-prefill-backend triton`"
_FLASH = "With FlashAttention, Hopper's default"
# What a shape follows, and when its steps with a prompt are whole graphs.
_SHAPES = {
    "hybrid-moe": ("Qwen3.6-35B-A3B: linear attention, MoE, MTP", _TRITON_GDN),
    "mla-moe": ("GLM-4.7-Flash: MLA, MoE, MTP", "Up to 512 tokens, on Hopper"),
    "sinks-moe": ("gpt-oss-20b: attention sinks, MoE", _FLASH),
    "windowed-moe": ("Gemma-4-26B-A4B: sliding windows, MoE", "With Triton attention"),
    "27b": ("Qwen3.6-27B in fp8: linear attention, dense", _TRITON_GDN),
    "8b": ("Llama 8B: dense", _FLASH),
}
_HEADER = (
    "Model shape",
    "Requests at once",
    "Over stock without CC",
    "Over stock with CC, tuned",
    "A step with a prompt is [one CUDA graph](docs/serving.md#mixed-graphs)",
)


def chat_table(document: Document) -> str:
    rows = []
    for shape, (title, graphs) in _SHAPES.items():
        found = document["shapes"].get(shape, {})
        cases = {c.requests: found[str(c)] for c in (FEW, MANY, CROWD) if str(c) in found}
        columns = (
            map(str, cases),
            (_over(measured, GOLD) for measured in cases.values()),
            (_over(measured, best_stock(measured)) for measured in cases.values()),
        )
        rows += [(title, *map(" / ".join, columns), graphs)] if cases else []
    return grid(_HEADER, rows)


def _over(measured: Measured, base: str | None) -> str:
    """A loss is in bold."""
    if not (found := ratio(measured, CC_AWARE, base)):
        return "not run"
    return f"{found[0]:.2f}" if round(found[0], 2) >= 1 else f"**{found[0]:.2f}**"


def waits_table(loader: Document, startup: Document, kv: Document) -> str:
    header = "With an H200's bridge emulated", "`--cc-aware`", "Stock's CC path"
    return grid(header, [_loading(loader), *_starts(startup), _restore(kv)])


def _on(document: Document) -> str:
    return f"on an {document['hardware']['gpu'].split()[1]}"


def _loading(document: Document) -> Row:
    ours = loader_summary.main_row(document["summary"])
    assert ours is not None
    seconds, speedup = ours["added_s"][0], document["headline"]["speedup_vs_best_stock"]
    size = f"{ours['bytes'] / 2**30:.0f} GiB"
    return (
        f"[Loading](docs/loading.md#speed) a cached {size} checkpoint, {_on(document)}",
        f"{seconds:.1f} s",
        f"{seconds * speedup:.1f} s with its fastest loader",
    )


def _starts(document: Document) -> Iterator[Row]:
    """Of the first run, which has every kind of start."""
    for shape in TARGETED[::-1]:
        ours, cold, warm = (
            median(s["first_token_s"] for s in document["shapes"][shape][kind] if s["run"] == 0)
            for kind in (BUNDLE, STOCK_COLD, STOCK_WARM)
        )
        model = _SHAPES[shape][0].partition(":")[0]
        yield (
            f"[A cold start](docs/startup.md#speed) of the {model} shape, {_on(document)}",
            f"{ours:.0f} s to the first token, with a bundle",
            f"{cold:.0f} s; {warm:.0f} s with warm caches",
        )


def _restore(document: Document) -> Row:
    ours, stock = (document["summary"][arm] for arm in ("threshold-2", STOCK))
    alone, busy = (1e3 * ours[name][0] for name in ("warm_ttft_s", "busy_ttft_s"))
    prefix = f"a {ours['restored_bytes'][0] / 2**30:.1f} GiB prefix"
    why = ", to recompute it: its stores fail" * (not stock["restored_bytes"][0])
    return (
        f"First token after [KV offload](docs/kv-offload.md#speed) of {prefix}, {_on(document)}",
        f"{alone:,.0f} ms; {busy:,.0f} ms beside running requests",
        f"{1e3 * stock['warm_ttft_s'][0]:,.0f} ms{why}",
    )
