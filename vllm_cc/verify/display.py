"""The report, for a terminal."""

from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.table import Table

from vllm_cc.harness.tables import with_range
from vllm_cc.policy.plan import Decision, format_table

_ARMS = ("stock", "cc_aware")
_ANSWERS = {
    "replies": ("replies set against stock's first pass", ",.0f"),
    "forked_replies": ("  with other tokens", ",.0f"),
    "median_gap": ("  median gap in logprobs", ".2g"),
    "largest_gap": ("  largest gap in logprobs", ".2g"),
}
_SPEED = {
    "tokens_per_s": ("tokens/s", ",.1f"),
    "median_tpot_ms": ("TPOT, ms", ",.1f"),
    "p99_ttft_ms": ("p99 TTFT, ms", ",.0f"),
    "uploads_per_step": ("uploads a step", ".1f"),
    "downloads_per_step": ("downloads a step", ".1f"),
    "own_uploads_per_step": ("vllm-cc's uploads a step", ".1f"),
    "own_downloads_per_step": ("vllm-cc's downloads a step", ".1f"),
    "draft_acceptance": ("draft tokens accepted", ".0%"),
}
_COLOURS = {"pass": "green", "mismatch": "red", "inconclusive": "yellow"}


def show(report: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False)
    if rows := [
        Decision(r["setting"], r["value"], r["reason"]) for r in report.get("decisions", ())
    ]:
        console.print(
            f"The plan, as `vllm-cc plan` foresees it:\n{format_table(rows)}\n", soft_wrap=True
        )
    if report["answers"]:
        table = Table("", "stock", "--cc-aware", box=None, pad_edge=False)
        for row in _rows(report):
            if any(row[1:]) or not row[0].startswith(" "):
                table.add_row(*row)
        console.print(table, "")
    console.soft_wrap = True
    for line in (f"Measured on {report['measured_on']}.", *report["notes"], ""):
        console.print(line)
    console.print("\n".join(_verdict(report)), style=f"bold {_COLOURS[report['verdict']]}")


def _rows(report: dict[str, Any]) -> Iterator[list[str]]:
    servers = report["servers"]
    ours = next((n for n, server in enumerate(servers) if server["name"].startswith("--")), 0)
    pair = servers[ours - 1 : ours + 1] if ours else servers[-1:]
    yield ["start-up, s", *(_number(server["start_s"], ",.0f") for server in pair)]
    for name, (label, style) in _ANSWERS.items():
        yield [label, *(_number(report["answers"].get(arm, {}).get(name), style) for arm in _ARMS)]
    for row in report["speed"]:
        yield [f"at concurrency {row['concurrency']}"]
        for name, (label, style) in _SPEED.items():
            yield [f"  {label}", *(_range(row.get(arm, {}).get(name), style) for arm in _ARMS)]
        yield ["  throughput over stock's", "", _number(row.get("vs_stock"), ".2f")]


def _verdict(report: dict[str, Any]) -> Iterator[str]:
    reasons = [f"  - {reason}" for reason in report["reasons"]]
    if report["verdict"] == "pass":
        yield "PASS: --cc-aware answers as stock does, within stock's own noise."
    elif report["verdict"] == "inconclusive":
        yield from ("INCONCLUSIVE: nothing is proved, for or against --cc-aware.", *reasons)
    else:
        yield from ("MISMATCH: do not serve with these flags.", *reasons)
        if culprits := report["switches_at_fault"]:
            yield f"At fault: {', '.join(culprits)}. These flags were seen to agree with stock:"
        elif report["flags"]:
            yield "No one switch is at fault. Serve with:"
        if report["flags"]:
            yield f"  {report['flags']}"


def _number(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style)


def _range(figures: list[float] | None, style: str) -> str:
    return "" if figures is None else with_range(figures, style)
