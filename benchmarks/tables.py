"""Markdown for results files."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from vllm_cc.harness.tables import grid as grid
from vllm_cc.harness.tables import with_range as with_range

# For a headline's key: what the figure means, and its target.
Titles = Mapping[str, tuple[str, str]]
# These say where a run kept its files, or how long it would wait, and change no figure.
_BOOKKEEPING = re.compile(r" --(?:logs|scratch|timeout|start-seconds)[ =]\S+")


def commands_block(commands: Iterable[str]) -> str:
    shown = dict.fromkeys(_BOOKKEEPING.sub("", command) for command in commands)
    return "\n".join(["```sh", *shown, "```"])


def section(
    document: dict[str, Any], caption: str, *parts: str, titles: Titles | None = None
) -> str:
    """`parts`, between the run's conditions and headline, and the command that made them.

    Given `titles`, it shows only the headline figures that have one.
    """
    profiles = ", ".join(f"`{name}`" for name in document["profiles"])
    emulation = f"emulated, by {profiles}" if profiles else "no emulation"
    conditions = f"On {document['hardware']['gpu']}; {emulation}. {caption}"
    figures = document["headline"]
    titles = titles or {name: (name.replace("_", " ").capitalize(), "") for name in figures}
    rows = [
        (title, f"{figures[name]:.3g}", target)
        for name, (title, target) in titles.items()
        if name in figures
    ]
    commands = commands_block([*document.get("earlier_commands", []), document["command"]])
    headline = grid(("Figure", "Measured", "Target"), rows)
    return "\n\n".join([conditions, headline, *parts, commands])
