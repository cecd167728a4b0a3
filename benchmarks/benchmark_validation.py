"""Repeats the H200 experiment of arXiv 2606.23969, to see whether the emulator predicts it.

It needs that paper's vLLM, 0.22.1, and 69 GiB for each scheduling. Each run adds its rounds to
those in the output. With --scheduling it can run in parts, but then a change in the host's speed
between them skews the ratios. Arguments after `--` go to `vllm serve`.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.results_file import RESULTS_DIR, command_line, read_results, write_results
from benchmarks.running import exit_code
from benchmarks.shapes import write_shape
from benchmarks.validation import cells
from vllm_cc.commands.options import log_folder, number_from, seconds, writable
from vllm_cc.errors import CcError
from vllm_cc.harness.arms import GOLD, Arm
from vllm_cc.harness.cases import Case
from vllm_cc.harness.client import keep_loopback_from_proxies
from vllm_cc.harness.machine import describe_device, read_profiles
from vllm_cc.harness.results import describe_cpu, versions
from vllm_cc.policy.profile import Profile, load_profile

PAPERS_VLLM = "0.22.1"
SHAPE = "27b"
# The paper names no load for its H200. This is that of its B300.
CASE = Case("long", concurrency=128, arms=(), rounds=1, num_requests=128)
_FLAGS = (
    "--load-format dummy --language-model-only --max-model-len 2304 --max-num-seqs 128 "
    # vLLM would choose FlashInfer's kernel on Hopper, whether or not that is installed.
    "--gdn-prefill-backend triton "
    # A request ends with six blocks of 49 MiB. This is just enough, to leave room for two servers.
    f"--kv-cache-memory-bytes {37 << 30} --gpu-memory-utilization 0.4"
)


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks.benchmark_validation", description=__doc__)
    add = parser.add_argument
    add("--scheduling", type=str.lower, choices=cells.SCHEDULINGS, help="only this one's two cells")
    add(
        "--rounds",
        type=number_from(1, 100),
        default=cells.TARGET_ROUNDS,
        help="in all (%(default)s)",
    )
    add("--profile", default="h200", help="what to emulate (%(default)s)")
    add("--bf16", action="store_true", help="where fp8, the paper's precision, does not run")
    add("--timeout", type=seconds, default=900, help="seconds for a start or a run (%(default)s)")
    add("--logs", type=Path, help="a folder for the servers' logs")
    add("--output", type=Path, default=RESULTS_DIR / "validation.json")
    split = words.index("--") if "--" in words else len(words)
    args = parser.parse_args(words[:split])
    precision = [] if args.bf16 else ["--quantization", "fp8"]
    args.flags = [*_FLAGS.split(), *precision, *words[split + 1 :]]
    return args


def _conditions(args: argparse.Namespace) -> dict[str, Any]:
    """What all parts must share."""
    found = versions()
    if (version := found.get("vllm", "none")).partition("+")[0] != PAPERS_VLLM:
        raise CcError(f"it needs the paper's vLLM, {PAPERS_VLLM}, and this is {version}")
    return {
        "versions": found,
        "hardware": describe_cpu() | describe_device(),
        "profiles": read_profiles([Arm(GOLD, args.profile)]),
        "serve_flags": args.flags,
    }


def _measure(
    args: argparse.Namespace,
    due: list[tuple[str, bool]],
    profile: Profile,
    scratch: Path,
    save: Callable[[str, cells.Round], None],
) -> None:
    # Slow: they import vLLM.
    from benchmarks.validation.serving import Served
    from vllm_cc.harness.load import Load

    keep_loopback_from_proxies()
    model, logs = str(write_shape(SHAPE, scratch)), log_folder(args.logs, "validation")
    with ExitStack() as stack:
        servers = {}
        for name in dict(due):
            log = logs / f"{name}.log"
            print(f"Starting {name} scheduling. Its log is {log}", file=sys.stderr)
            servers[name] = Served(stack, [model, *args.flags], name, profile, log)
        load = Load(model, False, args.timeout)
        for server in servers.values():
            server.warm_up(load, CASE, args.timeout)
        for name, turned in due:
            save(name, servers[name].measure_round(load, CASE, turned))


def _validate(args: argparse.Namespace, scratch: Path) -> bool:
    profile, conditions, output = (
        load_profile(args.profile),
        _conditions(args),
        writable(args.output),
    )
    rounds: cells.Rounds = {}
    commands = [command_line()]
    if output.exists():
        earlier = read_results(output)
        rounds = cells.earlier_rounds(earlier, conditions)
        commands = [*earlier["commands"], *commands]

    def save(scheduling: str, measured: cells.Round) -> None:
        rounds.setdefault(scheduling, []).append(measured)
        body: dict[str, Any] = conditions | {"commands": commands, "cells": rounds}
        write_results(output, cells.headline(rounds), **body)
        speeds = ", ".join(f"{name} {run['tokens_per_s']:,.0f}" for name, run in measured.items())
        print(f"{scheduling}, round {len(rounds[scheduling])}, tokens/s: {speeds}", file=sys.stderr)

    schedulings = [args.scheduling] if args.scheduling else cells.SCHEDULINGS
    _measure(args, cells.due(rounds, schedulings, args.rounds), profile, scratch, save)
    if cells.headline(rounds):
        print(cells.table(read_results(output)))
    else:
        print(f"Saved in {output}. Run the other --scheduling to complete it.")
    return True


def main() -> int:
    args = parse_arguments(sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        return exit_code("benchmark_validation", lambda: _validate(args, Path(scratch)))


if __name__ == "__main__":
    sys.exit(main())
