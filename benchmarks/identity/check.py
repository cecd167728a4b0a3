"""Starts replays as different arms, and compares their answers."""

import json
import random
import socket
import subprocess
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from benchmarks.identity.script import MAX_MODEL_LEN, SCENARIOS
from benchmarks.shapes import write_shape
from vllm_cc.errors import CcError
from vllm_cc.harness.arms import GOLD, STOCK, Arm
from vllm_cc.harness.children import Child
from vllm_cc.harness.server import VLLM_MODULE

_REPLAY_MODULE = "benchmarks.identity.replay"
# Few enough rows and blocks that rows are reused, and requests are preempted.
_ON_GPU = {"--longest-reply": 64, "--max-num-seqs": 32, "--block-size": 16}
_ON_CPU = {"--longest-reply": 24, "--max-num-seqs": 6, "--block-size": 32}
_BLOCKS_ON_GPU, _BLOCKS_ON_CPU = 112, 10
_FEW_GRAPHS = {"cudagraph_capture_sizes": [4, 16, 32, 64, 128]}
_PORTS, _PORTS_TAKEN = (10000, 29000), 4
_NCCL_OVER_LOOPBACK = {
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
}
_EVERYWHERE = {
    "--max-model-len": MAX_MODEL_LEN,
    "--max-num-batched-tokens": 192,
    "--kv-cache-memory-bytes": 64 << 20,
    "--gpu-memory-utilization": 0.01,
}


class Replay(Child):
    def __init__(
        self,
        arm: Arm,
        scenario: str,
        model: Path,
        requests: int,
        stem: Path,
        on_cpu: bool,
        module: str = _REPLAY_MODULE,
        compilation: dict[str, Any] | None = None,
        variables: dict[str, str] | None = None,
        more_flags: Sequence[str] = (),
    ) -> None:
        engines = SCENARIOS[scenario].engines
        self._answers = [Path(f"{stem}{f'.{n}' * bool(n)}.json") for n in range(engines)]
        ledger = Path(f"{stem}.ledger")
        flags: dict[str, object] = {**_EVERYWHERE, **(_ON_CPU if on_cpu else _ON_GPU)}
        blocks = _BLOCKS_ON_CPU if on_cpu else _BLOCKS_ON_GPU
        flags["--num-gpu-blocks-override"] = blocks + SCENARIOS[scenario].extra_blocks
        if SCENARIOS[scenario].default_cache:
            del flags["--num-gpu-blocks-override"], flags["--kv-cache-memory-bytes"]
            flags["--gpu-memory-utilization"] = 0.025
        own: dict[str, object] = {"--scenario": scenario, "--requests": requests, "--model": model}
        own["--longest-reply"] = flags.pop("--longest-reply")
        own |= {"--ledger": ledger} if arm.profile else {}
        environ = arm.environment() | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | (variables or {})
        if on_cpu:
            environ |= {"VLLM_CC_CPU": "1", "OMP_NUM_THREADS": "1"}
        else:
            sizes = {} if SCENARIOS[scenario].default_graph_sizes else _FEW_GRAPHS
            flags["--compilation-config"] = json.dumps(sizes | (compilation or {}))
            environ["VLLM_BATCH_INVARIANT"] = str(int(SCENARIOS[scenario].batch_invariant))
        arguments = [str(word) for pair in flags.items() for word in pair]
        arguments += [flag.replace("{model}", str(model)) for flag in SCENARIOS[scenario].flags]
        arguments += more_flags
        root, self._followers = Path(__file__).parents[2], []
        if SCENARIOS[scenario].ranks > 1:
            arguments += _sharing_one_gpu(SCENARIOS[scenario].ranks)
            environ |= _NCCL_OVER_LOOPBACK | {"NCCL_HOSTID": "0"}
        for rank in map(str, range(1, SCENARIOS[scenario].ranks)):
            serve = ["serve", str(model), *arguments, "--headless", "--node-rank", rank]
            command = arm.command(VLLM_MODULE, serve, Path(f"{stem}.{rank}.ledger"))
            log = Path(f"{stem}.{rank}.log")
            self._followers.append(Child(command, environ | {"NCCL_HOSTID": rank}, log, root))
        arguments += [str(word) for pair in own.items() for word in pair]
        if engines > 1:
            arguments += ["--distributed-executor-backend", "uni"]
            environ |= _NCCL_OVER_LOOPBACK | _engines_on_one_gpu(engines)
        for number in range(1, engines):
            its_own = [*arguments, "--answers", str(self._answers[number])]
            command = arm.command(module, its_own, Path(f"{stem}.{number}.ledger"))
            place = dict.fromkeys(("VLLM_DP_RANK", "NCCL_HOSTID"), str(number))
            log = Path(f"{stem}.{number}.log")
            self._followers.append(Child(command, environ | place, log, root))
        arguments += ["--answers", str(self._answers[0])]
        super().__init__(arm.command(module, arguments, ledger), environ, Path(f"{stem}.log"), root)

    def stop(self, patience_s: float = 15) -> None:
        with ExitStack() as stack:
            for follower in self._followers:
                stack.callback(follower.stop, patience_s)
            super().stop(patience_s)

    def result(self, timeout_s: float) -> dict[str, Any]:
        """With several engines, the answers and counts of all, and the plan of the first."""
        try:
            for engine in [self, *self._followers][: len(self._answers)]:
                if status := engine.process.wait(timeout_s):
                    raise CcError(f"the replay ended with status {status}:\n{engine.last_words()}")
        except subprocess.TimeoutExpired:
            raise CcError(f"the replay took over {timeout_s:g} s:\n{self.last_words()}") from None
        finally:
            self.stop()
        first, *others = (json.loads(file.read_text()) for file in self._answers)
        for other in others:
            first["answers"] |= other["answers"]
            first["counts"] = Counter(first["counts"]) + Counter(other["counts"])
        return first


def _free_port() -> int:
    """vLLM takes the next few too, so they lie below the ports that connections are given."""
    while True:
        first = random.randrange(*_PORTS, _PORTS_TAKEN)
        with suppress(OSError), ExitStack() as stack:
            for port in range(first, first + _PORTS_TAKEN):
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def _engines_on_one_gpu(engines: int) -> dict[str, str]:
    """The first engine's variables."""
    first = dict.fromkeys(("VLLM_DP_RANK", "VLLM_DP_RANK_LOCAL", "NCCL_HOSTID"), "0")
    return first | {"VLLM_DP_SIZE": str(engines), "VLLM_DP_MASTER_PORT": str(_free_port())}


def _sharing_one_gpu(ranks: int) -> list[str]:
    """NCCL refuses two ranks on one GPU, unless each is a node of its own."""
    flags = f"-tp {ranks} --nnodes {ranks} --master-addr 127.0.0.1 --master-port {_free_port()}"
    return [*flags.split(), "--disable-custom-all-reduce", "--distributed-executor-backend", "mp"]


def differences(expected: dict[str, Any], actual: dict[str, Any]) -> list[str]:
    """Names of the requests that differ in any token or logprob. An abort may fall a step apart."""
    differing = []
    for name, one in expected["answers"].items():
        other = actual["answers"][name]
        for part in ("tokens", "logprobs", "prompt_logprobs"):
            left, right = one.get(part, []), other.get(part, [])
            shared = min(len(left), len(right)) if one["aborted"] else None
            if left[:shared] != right[:shared]:
                differing.append(name)
                break
    return differing


class TokenCheck:
    """Dummy weights answer every prompt alike, so each arm also runs a small seeded checkpoint."""

    def __init__(self, arms: Sequence[Arm], scratch: Path, logs: Path, on_cpu: bool) -> None:
        model = write_shape(SCENARIOS["greedy"].shape, scratch, seeded=True)
        # With no gold, stock's CC path is the reference: it is right on any host.
        stock = [arm for kind in (GOLD, STOCK) for arm in arms if arm.kind == kind]
        self._baseline = stock[0] if stock else Arm(STOCK)
        self._requests = 6 if on_cpu else 96
        self._replays = {
            arm: Replay(arm, "greedy", model, self._requests, logs / f"{arm}.tokens", on_cpu)
            for arm in dict.fromkeys([self._baseline, *arms])
        }

    def failures(self, timeout_s: float) -> dict[Arm, str]:
        baseline, results, failures = self._baseline, {}, {}
        for arm, replay in self._replays.items():
            try:
                results[arm] = replay.result(timeout_s)
            except CcError as error:
                failures[arm] = f"checking its tokens, {error}"
        for arm, result in results.items():
            if baseline not in results:
                failures[arm] = f"its tokens could not be checked, since {baseline} gave none"
            elif wrong := differences(results[baseline], result):
                failures[arm] = f"{len(wrong)} of {self._requests} replies differ from {baseline}'s"
        return failures

    def stop(self) -> None:
        with ExitStack() as stack:
            for replay in self._replays.values():
                stack.callback(replay.stop)
