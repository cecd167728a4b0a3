"""vllm-cc emulate: run a command as if its GPU were confidential."""

import argparse
import dataclasses
import json
import re
import sys
from pathlib import Path

from vllm_cc.bridge.emulator.child import run_child
from vllm_cc.bridge.emulator.environment import emulation
from vllm_cc.bridge.emulator.ledger import FORMAT_VERSION, Crossings, Ledger, read_ledger
from vllm_cc.errors import CcError
from vllm_cc.policy.profile import built_in_profiles, load_profile

_THREADS_SHOWN = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- COMMAND [ARGUMENT ...]"
    parser.add_argument(
        "--profile",
        default="h200",
        metavar="NAME|FILE",
        help=f"{', '.join(built_in_profiles())}, a file, or none to only count (default: h200)",
    )
    parser.add_argument(
        "--ledger", type=Path, metavar="FILE", help="keep the counts here, readable while it runs"
    )
    parser.add_argument(
        "--allow-mapped-memory",
        action="store_true",
        help="lift the rules on mapped and pinned memory",
    )
    parser.add_argument("--json", action="store_true", help="print the summary as one line of JSON")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the program to run")


def run(args: argparse.Namespace) -> int:
    command = args.command[1:] if args.command[:1] == ["--"] else args.command
    if not command or not command[0]:
        raise CcError("no command was given. Try: vllm-cc emulate -- vllm serve MODEL")
    if re.match(r"[A-Za-z_]\w*=", command[0]):
        command = ["env", *command]  # variables in front, as a shell takes them
    profile = None if args.profile.strip().lower() == "none" else load_profile(args.profile)

    with emulation(profile, args.ledger, args.allow_mapped_memory) as emulated:
        exit_code = run_child(command, emulated.environment)
        try:
            ledger = read_ledger(emulated.ledger)
        except CcError as error:
            print(f"vllm-cc emulate: {error}", file=sys.stderr)
            return exit_code

    name = profile.name if profile else "none"
    if args.json:
        header = {"format_version": FORMAT_VERSION, "profile": name, "exit_code": exit_code}
        print(json.dumps(header | dataclasses.asdict(ledger)), file=sys.stderr)
    else:
        print(_summary(name, ledger), file=sys.stderr)
    return exit_code


def _summary(profile_name: str, ledger: Ledger) -> str:
    lines = [
        f"vllm-cc emulate, profile {profile_name}: "
        f"{ledger.kernel_launches:,} kernel launches, {ledger.graph_launches:,} graph launches",
        f"{'':24}{'uploads':>11}{'bytes':>17}{'blocked':>11}"
        f"{'downloads':>11}{'bytes':>17}{'blocked':>11}",
        f"{'all':24}{_cells(ledger.uploads)}{_cells(ledger.downloads)}",
    ]
    threads = [thread for thread in ledger.threads if thread.uploads.count + thread.downloads.count]
    threads.sort(key=lambda thread: -(thread.uploads + thread.downloads).blocked_s)
    for thread in threads[:_THREADS_SHOWN]:
        label = f"{thread.name} {thread.tid}"
        lines.append(f"{label:24}{_cells(thread.uploads)}{_cells(thread.downloads)}")
    if len(threads) > _THREADS_SHOWN:
        lines.append(f"and {len(threads) - _THREADS_SHOWN} more threads; --json lists all")
    return "\n".join(lines)


def _cells(crossings: Crossings) -> str:
    return f"{crossings.count:>11,}{crossings.bytes:>17,}{crossings.blocked_s:>9.3f} s"
