"""Seconds from the command to the first token, with and without a bundle. See docs/startup.md.

After the first token it counts what a mixed workload compiles, and compares the tokens of two
greedy prompts. The bundle is made with no emulation. Python's bytecode must exist, as in our image:
without it, each process compiles what it imports, and stock starts more of them in turn. With
--side-by-side, the cold starts run at once and then the warm ones, and stock reads its own copy of
the checkpoint.

To run in parts, give each run a --shape, a --part, --keep, and the same --work folder. On a second
machine, --bundles FOLDER --keep starts from the first's bundles and compares the tokens.
"""

import argparse
import functools
import importlib.util
import os
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks.results_file import RESULTS_DIR
from benchmarks.running import exit_code
from benchmarks.startup import summary, waves
from benchmarks.startup.record import Record
from benchmarks.startup.starts import FLAGS, Starts
from vllm_cc.errors import CcError
from vllm_cc.harness.machine import describe_device, on_cpu_preview
from vllm_cc.policy.profile import load_profile

_PARTS = (summary.WARM, *summary.STARTS)
_SLOW_IMPORTS = ("torch", "transformers", "vllm")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--shape", action="append", choices=FLAGS, help="may be repeated")
    add("--part", action="append", choices=_PARTS, help="only this; may be repeated")
    add("--profile", default="h200")
    add("--rounds", type=int, default=2)
    add(
        "--side-by-side",
        type=int,
        metavar="CORES",
        help="run independent starts at once, a cold one pinned to this many cores (0 pins none)",
    )
    add(
        "--warm-wave-by",
        type=float,
        metavar="SECONDS",
        help="from then on, a warm start waits only for its own caches",
    )
    add("--cached", action="store_true", help="start with the checkpoint in the page cache")
    add("--bundles", type=Path, metavar="FOLDER", help="use its SHAPE.bundle, made elsewhere")
    add("--work", type=Path, help="keep the models, bundles, stock's caches and the logs here")
    add("--output", type=Path, default=RESULTS_DIR / "startup.json")
    add("--keep", action="store_true", help="add to the rounds that the output file holds")
    args = parser.parse_args()
    if args.rounds < 1 or (args.side_by_side or 0) < 0:
        parser.error("--rounds is at least 1, and --side-by-side at least 0")
    if args.bundles and not args.work:
        parser.error(
            "--bundles needs the --work that made them, since the model's path is in a key"
        )
    args.shape = args.shape or (["tiny"] if on_cpu_preview() else summary.TARGETED)
    args.part = args.part or ([summary.BUNDLE] if args.bundles else _PARTS)
    return args


def require_bytecode(package: str) -> None:
    """Without it every process imports slowly, and stock starts more of them in turn than we do."""
    spec = importlib.util.find_spec(package)
    if spec and spec.cached and not Path(spec.cached).exists():
        raise CcError(f"{package} has no bytecode, which would flatter us. Run compileall on it")


def run(args: argparse.Namespace) -> bool:
    profile = None if on_cpu_preview() else load_profile(args.profile)
    for package in _SLOW_IMPORTS if profile else ():
        require_bytecode(package)
    shapes, together = list(dict.fromkeys(args.shape)), args.side_by_side is not None
    cores = waves.share_cores(sorted(os.sched_getaffinity(0)), len(shapes), args.side_by_side or 0)
    conditions = {
        "side_by_side": together,
        "cached": args.cached,
        "bundles_from_elsewhere": bool(args.bundles),
    }
    record = Record(args.output, args.keep, describe_device(), profile, conditions)
    latest = args.warm_wave_by and time.monotonic() + args.warm_wave_by

    def run_shape(shape: str, starts: Starts, its_cores: dict[str, list[int]]) -> None:
        if all_its_cores := {core for each in its_cores.values() for core in each}:
            os.sched_setaffinity(0, all_its_cores)
        starts.write_model(args.part)
        if args.bundles:
            shutil.copyfile(args.bundles / f"{shape}.bundle", starts.bundle)
        run_part = functools.partial(record.run, shape, starts)
        for number in range(args.rounds):
            parts = [p for p in _PARTS if p in args.part and not (number and p == summary.WARM)]
            if together:
                waves.side_by_side(parts, its_cores, run_part, starts.set_page_cache, latest)
                continue
            for part in parts:
                starts.set_page_cache()
                run_part(part)

    with ExitStack() as stack:
        work = (args.work or Path(stack.enter_context(tempfile.TemporaryDirectory()))).absolute()
        pool = stack.enter_context(ThreadPoolExecutor(len(shapes) if together else 1))
        running = []
        for shape, its_cores in zip(shapes, cores, strict=True):
            starts = Starts(shape, work, args.profile if profile else None, together, args.cached)
            record.note_flags(shape, starts.flags)
            running.append(pool.submit(run_shape, shape, starts, its_cores))
            stack.callback(starts.end)
        for error in [each.exception() for each in running]:
            if error:
                raise error
    print(summary.table(record.body["shapes"]), summary.headline(record.body["shapes"]), sep="\n")
    return not record.has_failed


if __name__ == "__main__":
    sys.exit(exit_code("benchmark_startup", lambda: run(parse_arguments())))
