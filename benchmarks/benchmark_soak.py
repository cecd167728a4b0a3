"""Keeps one `vllm serve --cc-aware` under rough traffic, and checks that nothing grows or drifts.

Arguments after `--` go to `vllm serve`. It exits with 1 if a target is missed. vLLM starts its
eight threads for grammars as it needs them, so the count of threads rises at first.
"""

import argparse
import asyncio
import dataclasses
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.results_file import RESULTS_DIR, write_results
from benchmarks.running import exit_code
from benchmarks.shapes import SHAPES, write_shape
from benchmarks.soak.traffic import Canaries, Scale, Traffic
from benchmarks.soak.usage import Reading, growth, read_usage
from benchmarks.tables import commands_block, grid
from vllm_cc.commands.options import seconds
from vllm_cc.errors import CcError
from vllm_cc.harness.arms import STOCK, Arm
from vllm_cc.harness.client import SERVED_NAME, open_session
from vllm_cc.harness.machine import describe_device, on_cpu_preview, read_profiles
from vllm_cc.harness.server import VLLM_MODULE, Server

ON_GPU = Scale(32, 2048, 512, 8192, longest_reply=128, canaries=8, idle_s=2)
ON_CPU_PREVIEW = Scale(4, 256, 96, 288, longest_reply=6, canaries=4, idle_s=1)
# The most that each may be.
TARGETS = {
    "wrong_canaries": 0,
    "short_replies": 0,
    "rss_growth": 0.02,
    "gpu_memory_growth": 0.02,
    "thread_growth": 2,
    "descriptor_growth": 2,
    "processes_left": 0,
    "forced_kills": 0,
}
_TITLES = {
    "steps": "Steps",
    "requests": "Requests",
    "aborts": "Aborts",
    "preemptions": "Preemptions",
    "canaries": "Canaries",
    "wrong_canaries": "Canaries with wrong tokens",
    "short_replies": "Replies cut short",
    "rss_growth": "Growth of host memory, as a share",
    "gpu_memory_growth": "Growth of GPU memory, as a share",
    "thread_growth": "Threads gained",
    "descriptor_growth": "File descriptors gained",
    "processes_left": "Processes left after the stop",
    "forced_kills": "Processes that needed SIGKILL",
}
_BLOCK_SIZE = 32
_STOP_PATIENCE_S = 60


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks.benchmark_soak", description=__doc__)
    add = parser.add_argument
    model = parser.add_mutually_exclusive_group()
    model.add_argument("--model", help="a hub name or a folder")
    small = [name for name in SHAPES if name.startswith("tiny")]
    model.add_argument("--shape", choices=small, default="tiny", help="seeded (default: tiny)")
    add("--arm", default="cc-aware", help="as in benchmark_serving, such as cc-aware@h200")
    add("--steps", type=int, default=50_000, help="run at least this many (default: %(default)s)")
    add("--cpus", type=int, default=7, help="the server gets this many (default: %(default)s)")
    add("--timeout", type=seconds, default=900, help="seconds for a start or a request")
    add("--output", type=Path, default=RESULTS_DIR / "soak.json")
    add("--logs", type=Path, help="keep the server's log in this folder")
    split = words.index("--") if "--" in words else len(words)
    args = parser.parse_args(words[:split])
    args.serve_arguments = words[split + 1 :]
    if args.steps < 1 or args.cpus < 1:
        parser.error("--steps and --cpus must be 1 or more")
    return args


class Soak:
    def __init__(self, args: argparse.Namespace) -> None:
        self._args, self._arm = args, Arm.parse(args.arm)
        self._scale = ON_CPU_PREVIEW if on_cpu_preview() else ON_GPU
        self._cpus = sorted(os.sched_getaffinity(0))[: args.cpus]
        self._hardware = describe_device() | {"server_cpus": len(self._cpus)}
        self._profiles = read_profiles([self._arm])
        self._readings: list[Reading] = []
        self._counts: dict[str, int] = {}
        self._failure: str | None = None

    def run(self) -> bool:
        args = self._args
        with tempfile.TemporaryDirectory() as scratch:
            model = args.model or str(write_shape(args.shape, Path(scratch), seeded=True))
            logs = args.logs or Path(scratch)
            # From stock, or a fault that is there from the start would be in the canaries too.
            with self._serving(Arm(STOCK), model, logs / "reference.log") as server:
                canaries = asyncio.run(self._learn_canaries(server))
            with self._serving(self._arm, model, logs / "soak.log") as server:
                try:
                    asyncio.run(self._soak(server, canaries))
                except (CcError, OSError) as error:
                    self._failure = "the server failed, or a request did"
                    print(f"{error}\n{server.last_words()}", file=sys.stderr)
                self._counts |= _stop(server)
        headline = self._save()
        print("\n".join(f"{name:20}{value:>12,}" for name, value in headline.items()))
        misses = missed_targets(headline) + [self._failure] * bool(self._failure)
        print("".join(f"MISSED: {miss}\n" for miss in misses) + f"Wrote {self._args.output}")
        return not misses

    @contextmanager
    def _serving(self, arm: Arm, model: str, log: Path) -> Iterator[Server]:
        args, scale = self._args, self._scale
        log.parent.mkdir(parents=True, exist_ok=True)
        flags = {
            "--served-model-name": SERVED_NAME,
            "--max-num-seqs": scale.max_num_seqs,
            "--max-model-len": scale.max_model_len,
            "--max-num-batched-tokens": scale.max_num_batched_tokens,
            "--block-size": _BLOCK_SIZE,
            "--num-gpu-blocks-override": scale.kv_cache_tokens // _BLOCK_SIZE + 1,
        }
        words = ["serve", model, *(f"{flag}={value}" for flag, value in flags.items())]
        words += ["--disable-uvicorn-access-log", *args.serve_arguments]
        pinned = ["taskset", "--cpu-list", ",".join(map(str, self._cpus))]
        environ = arm.environment() | {"VLLM_API_KEY": ""}
        if not arm.is_ours:
            # Stock otherwise kills its engine at once, and the same GPU must serve the next.
            environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", str(_STOP_PATIENCE_S // 2))
        if not on_cpu_preview():
            # Otherwise a canary's tokens would rightly depend on what it is batched with.
            environ["VLLM_BATCH_INVARIANT"] = "1"

        def command(listen: list[str]) -> list[str]:
            return pinned + arm.command(VLLM_MODULE, words + listen, log.with_suffix(".ledger"))

        server = Server(command, environ, log)
        try:
            server.wait_until_healthy(time.monotonic() + args.timeout)
            server.plan(expected=arm.is_ours)
            yield server
        finally:
            server.stop(_STOP_PATIENCE_S)

    async def _learn_canaries(self, server: Server) -> Canaries:
        async with open_session(server.url, None, self._args.timeout) as session:
            return await Traffic(session, self._scale, []).learn_canaries()

    async def _soak(self, server: Server, canaries: Canaries) -> None:
        began = time.monotonic()
        async with open_session(server.url, None, self._args.timeout) as session:
            traffic = Traffic(session, self._scale, canaries)
            while not self._readings or self._readings[-1]["steps"] < self._args.steps:
                await traffic.cycle()
                reading = read_usage(server) | {"seconds": round(time.monotonic() - began)}
                if not reading["steps"]:
                    raise CcError("the server counts no steps: leave out --disable-log-stats")
                self._readings.append(reading)
                self._counts = dict(traffic.counts)
                self._save()
                print(
                    "{seconds} s, {steps:,} steps: {rss_mib:,.0f} MiB, {threads} threads, {fds} "
                    "descriptors, {wrong_canaries} wrong canaries".format(
                        **reading, **self._counts
                    ),
                    flush=True,
                )

    def _save(self) -> dict[str, Any]:
        last = self._readings[-1] if self._readings else {}
        headline = {name: last.get(name, 0) for name in ("steps", "preemptions")}
        headline |= self._counts | growth(self._readings)
        write_results(
            self._args.output,
            headline,
            self._hardware,
            arm=str(self._arm),
            profiles=self._profiles,
            scale=dataclasses.asdict(self._scale),
            failure=self._failure,
            rounds=self._readings,
        )
        return headline


def _stop(server: Server) -> dict[str, int]:
    server.process.terminate()
    left = server.wait_until_gone(_STOP_PATIENCE_S)
    return {"processes_left": len(left), "forced_kills": int(server.was_killed())}


def missed_targets(headline: dict[str, Any]) -> list[str]:
    misses = [
        f"{name} is {headline[name]}, over {most}"
        for name, most in TARGETS.items()
        if headline.get(name, 0) > most
    ]
    return misses + ["too few cycles to tell whether memory grows"] * ("rss_growth" not in headline)


def table(document: dict[str, Any]) -> str:
    hardware, arm = document["hardware"], document["arm"]
    emulated = ", emulated," * ("@" in arm)
    lines = [f"`{arm}`{emulated} on {hardware['gpu']} and {hardware['server_cpus']} CPUs.", ""]
    figures = document["headline"]
    rows = [
        (title, f"{figures[name]:,g}", TARGETS.get(name, ""))
        for name, title in _TITLES.items()
        if name in figures
    ]
    lines.append(grid(("Figure", "Measured", "At most"), rows))
    return "\n".join([*lines, "", commands_block([document["command"]])])


def main() -> int:
    args = parse_arguments(sys.argv[1:])
    return exit_code("benchmark_soak", lambda: Soak(args).run())


if __name__ == "__main__":
    sys.exit(main())
