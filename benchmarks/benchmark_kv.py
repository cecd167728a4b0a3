"""KV offload under churn: a prefix is asked twice, evicted by three others, and asked again.

It takes 50 GiB of a GPU, 60 GiB of host memory and 8 minutes.
"""

import argparse
import asyncio
import json
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import aiohttp

from benchmarks.kv import report, summary
from benchmarks.kv.workloads import Sizes, Workloads
from benchmarks.results_file import RESULTS_DIR, read_results, write_results
from benchmarks.running import exit_code
from benchmarks.shapes import SHAPES, write_shape
from vllm_cc.errors import CcError
from vllm_cc.harness.arms import CC_AWARE, GOLD, STOCK, Arm
from vllm_cc.harness.cases import split_list
from vllm_cc.harness.client import open_session
from vllm_cc.harness.machine import describe_device, on_cpu_preview, read_profiles
from vllm_cc.harness.server import VLLM_MODULE, Server

_THRESHOLD = "--kv-transfer-config.kv_connector_extra_config.store_threshold"
ARMS = {
    summary.GOLD: (GOLD, []),
    "stock": (STOCK, []),
    "sync": (CC_AWARE, ["--no-async-scheduling"]),
    summary.EAGER: (CC_AWARE, [_THRESHOLD, "1"]),
    summary.OURS: (CC_AWARE, []),
}
# In prefixes. Three others must evict one from the GPU, and the host must hold all the chats.
_GPU_CACHE, _HOST_POOL = 2.25, 7
_WARM_UP_TOKENS = 1024
_TIMEOUT_S = 900


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks.benchmark_kv", description=__doc__)
    add = parser.add_argument
    add("--shape", choices=("3b", "8b", "tiny"), default="3b", help="(default: %(default)s)")
    add("--arms", type=split_list, default=list(ARMS), help=f"of {', '.join(ARMS)}")
    add("--profile", default="h200", help="what to emulate; '' for nothing (default: h200)")
    add("--prefix-tokens", type=int, default=32_000, help="(default: 32000, 1.1 GiB at 3b)")
    add("--neighbours", type=int, default=32, help="(default: %(default)s)")
    add("--neighbour-tokens", type=int, default=300, help="(default: %(default)s)")
    add("--rounds", type=int, default=3, help="(default: %(default)s)")
    add("--timeout", type=float, default=_TIMEOUT_S, help="seconds for a request (default: 900)")
    add("--output", type=Path, default=RESULTS_DIR / "kv.json")
    args = parser.parse_args()
    if unknown := set(args.arms) - ARMS.keys():
        parser.error(f"there is no arm {min(unknown)}; these exist: {', '.join(ARMS)}")
    if min(args.rounds, args.neighbours, args.neighbour_tokens - 2, args.prefix_tokens // 64) < 1:
        parser.error("it needs a round, a neighbour of 3 tokens, and a prefix of 64")
    if not args.timeout > 0:
        parser.error("--timeout must be above 0")
    return args


class Churn:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self._args, self._scratch, self._device = args, scratch, describe_device()
        self._arms = {
            name: Arm(ARMS[name][0], None if name == GOLD else args.profile or None)
            for name in args.arms
        }
        self._profiles = read_profiles(self._arms.values())
        shape = SHAPES[args.shape]
        numbers = 2 * shape["num_hidden_layers"] * shape["num_key_value_heads"] * shape["head_dim"]
        self._prefix_bytes = args.prefix_tokens * numbers * (4 if on_cpu_preview() else 2)
        self._servers: dict[str, Server] = {}
        self._rounds: summary.Rounds = {}
        self._failures: dict[str, str] = {}

    def run(self) -> bool:
        model = write_shape(self._args.shape, self._scratch)
        with ExitStack() as stack:
            for name in self._arms:
                self._servers[name] = self._start(name, model)
                stack.callback(self._servers[name].stop)
            turns = [*self._arms, *[summary.GOLD_AGAIN] * (GOLD in self._arms)]
            # The first round warms the kernels with short prompts, and is not kept.
            for number in range(self._args.rounds + 1):
                first = number % len(turns)
                for name in turns[first:] + turns[:first]:
                    self._take_turn(name, number)
                self._save()
        if self._rounds:
            print(report.table(read_results(self._args.output)))
        return not self._failures

    def _start(self, name: str, model: Path) -> Server:
        length = max(self._args.prefix_tokens, self._args.neighbour_tokens) + 32
        flags = {
            "--load-format": "dummy",
            "--max-model-len": length,
            "--hf-overrides": json.dumps({"max_position_embeddings": length}),
            "--max-num-seqs": self._args.neighbours + 1,
            "--kv-cache-memory-bytes": int(_GPU_CACHE * self._prefix_bytes),
            "--kv-offloading-size": _HOST_POOL * self._prefix_bytes / 2**30,
            "--gpu-memory-utilization": 0.05,
        } | ({"--block-size": 32} if on_cpu_preview() else {})
        words = ["serve", str(model), *(str(word) for pair in flags.items() for word in pair)]
        arm, ledger = self._arms[name], self._scratch / f"{name}.ledger"
        return Server(
            lambda listen: arm.command(VLLM_MODULE, [*words, *ARMS[name][1], *listen], ledger),
            arm.environment(),
            self._scratch / f"{name}.log",
        )

    def _take_turn(self, turn: str, number: int) -> None:
        name = GOLD if turn == summary.GOLD_AGAIN else turn
        if name in self._failures:
            return
        try:
            self._servers[name].wait_until_healthy(time.monotonic() + _TIMEOUT_S)
            # Gold's second turn needs prompts that it has not seen.
            seed = 2 * number + (turn != name)
            found = asyncio.run(self._measure(name, seed, warming=not number))
        except (CcError, OSError, aiohttp.ClientError) as error:
            cause = str(error) or f"no answer within {self._args.timeout:g} s (--timeout)"
            self._failures[name] = cause.replace(str(self._scratch), "").replace(sys.prefix, "")
            print(f"FAILED {name}: {cause}", file=sys.stderr)
            return
        if number:
            self._rounds.setdefault(turn, []).append(found)

    async def _measure(self, name: str, seed: int, warming: bool) -> dict[str, float]:
        args, server = self._args, self._servers[name]
        ledger = self._scratch / f"{name}.ledger" if self._arms[name].profile else None
        length = min(args.prefix_tokens, _WARM_UP_TOKENS) if warming else args.prefix_tokens
        sizes = Sizes(length, args.neighbours, args.neighbour_tokens)
        async with open_session(server.url, None, args.timeout) as session:
            workloads = Workloads(session, server, ledger, sizes)
            return await workloads.churn(seed) | (await workloads.chat(seed) if seed == 2 else {})

    def _save(self) -> None:
        if not self._rounds:
            return
        rows = summary.summarize(self._rounds)
        gbps = next((profile["h2d_gbps"] for profile in self._profiles.values()), None)
        figures = summary.headline(rows, self._prefix_bytes, gbps)
        body: dict[str, Any] = {"profiles": self._profiles, "prefix_bytes": self._prefix_bytes}
        body |= {"failures": self._failures, "summary": rows, "rounds": self._rounds}
        write_results(self._args.output, figures, self._device, **body)
        print(json.dumps(figures), flush=True)


def main() -> int:
    args = parse_arguments()
    with tempfile.TemporaryDirectory() as scratch:
        return exit_code("benchmark_kv", lambda: Churn(args, Path(scratch)).run())


if __name__ == "__main__":
    sys.exit(main())
