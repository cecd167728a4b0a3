"""Each performance patch alone, and the whole series, against stock's CC path.

A trial's servers start side by side. `decode` is the usual load, `crowded` has enough requests to
outgrow stock's graphs, `logprobs` gives the API server more work, and `offload` stores prompts that
never recur. `tokens` times nothing: it compares the patched vLLM's answers with stock's, also under
--cc-aware.
"""

import argparse
import dataclasses
import shlex
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.results_file import command_line
from benchmarks.running import exit_code
from benchmarks.series import report, tokens, trials
from benchmarks.series.record import Record
from benchmarks.shapes import write_shape
from patches.tool.measured import RESULTS
from vllm_cc.bench.experiment import Experiment
from vllm_cc.bench.summary import Run
from vllm_cc.commands.bench_options import add_options, read_experiment
from vllm_cc.commands.options import log_folder, number_from, seconds, writable
from vllm_cc.harness.machine import describe_device, on_cpu_preview
from vllm_cc.harness.progress import Progress


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks.benchmark_series", description=__doc__)
    add = parser.add_argument
    add("--shape", type=str.lower, choices=trials.SHAPES, default="8b")
    add("--trial", type=str.lower, choices=trials.TRIALS, default=trials.DECODE)
    add("--only", metavar="series,N,...", help="these against stock, in place of the trial's own")
    add("--rounds", type=number_from(1, 1000), default=3)
    add("--waves", type=number_from(1, 1000), default=2, help="requests, over the concurrency")
    add("--profile", default="" if on_cpu_preview() else "h200", help="the costs to emulate")
    add("--timeout", type=seconds, default=900, help="for a start or a run")
    add("--output", type=Path, default=RESULTS)
    add("--keep", action="store_true", help="add to what --output holds, also to a trial's rounds")
    add("--logs", type=Path, metavar="FOLDER", help="keep the servers' logs")
    return parser.parse_args(words)


def experiment_of(
    args: argparse.Namespace, builds: list[trials.Build], scratch: Path
) -> Experiment:
    shape = trials.SHAPES[args.shape]
    workload = "smoke" if on_cpu_preview() else trials.workload_of(args.trial)
    words = [word for build in builds for word in trials.arm_words(build, shape, scratch)]
    words += ["--case", f"{workload}:{trials.size_of(args.trial, shape).concurrency}"]
    words += [f"--{name}={vars(args)[name]}" for name in ("rounds", "waves", "profile", "timeout")]
    words += ["--side-by-side", "--output", str(scratch / "bench.json")]
    parser = argparse.ArgumentParser()
    add_options(parser)
    serve = [str(write_shape(args.shape, scratch)), *trials.serve_flags(args.trial, shape)]
    title = f"The {args.shape} shape" + " with KV offload" * (args.trial == trials.OFFLOAD)
    experiment = read_experiment(parser.parse_args(words), shlex.split(command_line()), serve)
    return dataclasses.replace(experiment, model_title=title)


def _measure_speed(args: argparse.Namespace, record: Record, scratch: Path, logs: Path) -> bool:
    label, progress = f"{args.shape}-{args.trial}", Progress()
    record.require_same_gpu(label)
    builds = trials.builds_of(args.trial, trials.SHAPES[args.shape], args.only)
    experiment = experiment_of(args, builds, scratch)
    by_name = {build.name: build.digest for build in builds}
    digests = {str(arm): by_name[str(arm.name)] for arm in experiment.arms}
    # This process reads the arms' flags with vLLM's parser, and a patch adds one.
    sys.path.insert(0, str(trials.whole_series().write(scratch)))
    saved: list[Run] = []

    def save(run: Run) -> None:
        saved.append(record.save_run(label, run | {"digests": digests}))

    try:
        # vLLM logs to standard output, which is for the table alone.
        with redirect_stdout(sys.stderr):
            from benchmarks.series.speed import measure

            return measure(experiment, logs, progress, save)
    finally:
        if saved:
            print(report.speed_table(saved[-1]))


def _compare_tokens(args: argparse.Namespace, record: Record, scratch: Path, logs: Path) -> bool:
    found = tokens.compare(args.profile or None, scratch, logs, args.timeout)
    found |= {"command": command_line(), "device": describe_device()["gpu"]}
    record.save_tokens(found)
    print(report.tokens_table(found))
    return not found["failures"] and not any(each["differing"] for each in found["replays"])


def _run(args: argparse.Namespace, scratch: Path) -> bool:
    record = Record(writable(args.output), args.keep, describe_device())
    logs = log_folder(args.logs, "series")
    trial = _compare_tokens if args.trial == trials.TOKENS else _measure_speed
    if not (went_well := trial(args, record, scratch, logs)):
        print(f"The logs are in {logs}.", file=sys.stderr)
    elif args.logs is None:
        shutil.rmtree(logs)
    return went_well


def main() -> int:
    args = parse_arguments(sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        return exit_code("benchmark_series", lambda: _run(args, Path(scratch)))


if __name__ == "__main__":
    sys.exit(main())
