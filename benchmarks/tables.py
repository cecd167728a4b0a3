"""Markdown for results files."""

from collections.abc import Iterable, Sequence
from typing import Any


def grid(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def with_range(median_low_high: Sequence[float], style: str, unit: float = 1) -> str:
    middle, low, high = (format(value / unit, style) for value in median_low_high)
    return middle if low == high else f"{middle} ({low} to {high})"


def section(document: dict[str, Any], caption: str, *parts: str) -> str:
    """`parts`, between the run's conditions and headline, and the command that made them."""
    profiles = ", ".join(f"`{name}`" for name in document["profiles"])
    emulation = f"emulated, by {profiles}" if profiles else "no emulation"
    conditions = f"On {document['hardware']['gpu']}; {emulation}. {caption}"
    figures = [(f"`{name}`", f"{value:g}") for name, value in document["headline"].items()]
    command = f"```sh\n{document['command']}\n```"
    return "\n\n".join([conditions, grid(("Headline", "Measured"), figures), *parts, command])
