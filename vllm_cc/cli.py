"""The vllm-cc command."""

import argparse
import importlib
import sys
from collections.abc import Sequence

from vllm_cc import __version__
from vllm_cc.errors import CcError

# Each has a module in vllm_cc.commands with add_arguments(parser) and run(args) -> exit code.
COMMANDS = {
    "doctor": "report whether this machine is confidential, and can serve",
    "probe": "measure the bridge between host and GPU",
    "emulate": "run a command as if its GPU were confidential",
    "variants": "list the switches that --cc-variant accepts",
    "verify": "compare --cc-aware with stock vLLM, on your own model and GPUs",
    "pace": "proxy a server so that its packets say nothing about its replies",
    "link": "join nodes by an encrypted link of constant rate",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(
        prog="vllm-cc", epilog="To serve a model: vllm serve MODEL --cc-aware"
    )
    parser.add_argument("--version", action="version", version=f"vllm-cc {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, description=summary[0].upper() + summary[1:] + "."
        )
        # Only the chosen command is imported, so that each starts at once.
        if words[:1] == [name]:
            module = importlib.import_module(f"vllm_cc.commands.{name}")
            module.add_arguments(command)
            command.set_defaults(run_command=module.run)
    args = parser.parse_args(words)
    try:
        return args.run_command(args)
    except CcError as error:
        print(f"vllm-cc {words[0]}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
