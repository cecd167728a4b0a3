import argparse
import json

from rich.console import Console
from rich.table import Table

from vllm_cc.policy.switches import DEFAULT, INTENTS, UNDESCRIBED, conflicts_of

FORMAT_VERSION = 1
_USAGE = (
    "--cc-variant NAME[,NAME] selects exactly these, on top of the base `none`: UVA off and plain "
    "copies. `default` stands for the default set, and `no-NAME` takes one away. The paper does "
    f"not describe {', '.join(UNDESCRIBED)}."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the list as JSON")


def run(args: argparse.Namespace) -> int:
    if args.json:
        switches = [
            {"name": s, "intent": intent, "default": s in DEFAULT, "conflicts": conflicts_of(s)}
            for s, intent in INTENTS.items()
        ]
        print(json.dumps({"format_version": FORMAT_VERSION, "switches": switches}, indent=2))
        return 0
    table = Table("switch", "default", "what it does", "conflicts with", box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    for switch, intent in INTENTS.items():
        table.add_row(switch, "yes" * (switch in DEFAULT), intent, ", ".join(conflicts_of(switch)))
    console = Console(highlight=False, markup=False)
    console.print(table)
    console.print("\n" + _USAGE)
    return 0
