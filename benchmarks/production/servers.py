"""One shape's servers, and what is measured on them."""

import re
import sys
from collections import Counter
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.production import traffic
from benchmarks.production.arms import UNEMULATED, server_of
from benchmarks.production.cases import MANY, POISSON, STEADY, Case, Request, script, shortened
from benchmarks.production.deployments import DEPLOYMENTS
from benchmarks.production.steady import steady_rate, stream
from benchmarks.shapes import write_shape
from vllm_cc.bridge.emulator.environment import PROFILE_VARIABLE, emulation
from vllm_cc.bridge.emulator.ledger import read_ledger
from vllm_cc.errors import CcError
from vllm_cc.harness import step_times
from vllm_cc.harness.arms import CC_AWARE, GOLD, Arm
from vllm_cc.harness.counts import rates, read_counts
from vllm_cc.harness.server import VLLM_MODULE, Server, total
from vllm_cc.policy.profile import Profile

_STEPS_TO_COUNT, _MOST_COUNTING_RUNS = 100, 4
# We record a whole step for a number of requests once we have seen it three times.
_STEPS_AT_EACH_SIZE = 5
_FROM_THE_LOG = {
    "kv_tokens": r"KV cache size: ([\d,]+) tokens",
    "capture_s": r"Graph capturing finished in (\d+) secs",
    "proof_s": r"replays passed their proof \(([\d.]+) s\)",
}


class Servers:
    def __init__(self, shape: str, cases: Collection[Case], profile: Profile | None) -> None:
        """With no profile nothing is emulated."""
        self.shape, self._cases, self._profile = shape, cases, profile
        self._deployment = DEPLOYMENTS[shape]
        self.flags = self._deployment.serve_flags(cases)
        self._servers: dict[str, Server] = {}

    def start(self, kinds: Collection[str], folder: Path, stack: ExitStack) -> None:
        self._ledger, emulated = folder / f"{self.shape}.ledger", {}
        if self._profile:
            self._emulation = stack.enter_context(emulation(self._profile, self._ledger))
            names = "LD_LIBRARY_PATH", PROFILE_VARIABLE
            emulated = {name: self._emulation.environment[name] for name in names}
        stack.callback(self.stop)
        serve = ["serve", str(write_shape(self.shape, folder)), *self.flags]

        def start(arm: Arm) -> Server:
            return Server(
                lambda listen: arm.command(VLLM_MODULE, [*serve, *listen], self._ledger),
                arm.environment() | ({} if arm.kind == GOLD else emulated),
                folder / f"{self.shape}.{arm}.log",
            )

        for kind in kinds:
            self._servers[kind] = start(Arm(kind))

    def has(self, arm: str) -> bool:
        return server_of(arm) in self._servers

    def warm_up(self, tokens: int, deadline: float) -> bool:
        """Whether every server is ready. Only the loss of gold or of ours ends the shape."""

        def is_ready(kind: str) -> bool:
            try:
                self._warm_up(kind, tokens, deadline)
            except (CcError, OSError) as error:
                print(f"FAILED {self.shape}, {kind}: {error}", file=sys.stderr, flush=True)
                self.stop(None if kind in (GOLD, CC_AWARE) else kind)
                return False
            return True

        with ThreadPoolExecutor(max(1, len(self._servers))) as pool:
            return all(list(pool.map(is_ready, list(self._servers))))

    def ask_to_stop(self) -> None:
        for server in list(self._servers.values()):
            server.process.terminate()

    def stop(self, only: str | None = None) -> None:
        with ExitStack() as stack:
            for kind in [only] if only else list(self._servers):
                if server := self._servers.pop(kind, None):
                    server.process.terminate()
                    stack.callback(server.stop)

    def facts(self, arm: str) -> dict[str, Any]:
        server = self._servers[arm]
        log, found = server.output(), dict[str, Any]()
        for name, pattern in _FROM_THE_LOG.items():
            if figures := re.findall(pattern, log):
                found[name] = float(figures[-1].replace(",", ""))
        if plan := server.plan(expected=Arm(arm).is_ours):
            found["switches"] = plan["switches"]
        return found | {"gpu_memory_mib": server.gpu_memory_mib()}

    def run(
        self, arm: str, case: Case, seed: int, tokens: int, per_second: float | None = None
    ) -> dict[str, Any]:
        """What is said of a step is over the whole run, its first prompts included."""
        self._emulate(arm != UNEMULATED)
        kind = server_of(arm)
        server, profile = self._servers[kind], self._profile if kind != GOLD else None
        counted = server, Arm(kind, profile.name if profile else None), self._ledger
        before = read_counts(*counted)
        with step_times.watching(server) as seconds:
            if case in STEADY:
                found = {"tokens_per_s": steady_rate(list(stream(server.url, case, tokens)))}
            else:
                shorter = self._deployment.shorter
                lengths = shortened(script(case, seed), shorter, shorter)
                found = traffic.measure(server.url, lengths, per_second)
                _let_aborts_finish(server)
        found |= rates(before, read_counts(*counted))
        found |= step_times.per_step(seconds, found["steps"])
        return {name: round(x, 3) if isinstance(x, float) else x for name, x in found.items()}

    def counts(self, case: Case, tokens: int) -> dict[str, float]:
        """A step's share of the ledger. A scrape is a step or two behind it, so we count many."""
        self._emulate(True)
        counted: Counter[str] = Counter()
        for _ in range(_MOST_COUNTING_RUNS if self._profile and self.has(CC_AWARE) else 0):
            if readings := self._read_while_all_decode(case, tokens):
                counted.update({name: n - readings[0][name] for name, n in readings[-1].items()})
            if counted["steps"] >= _STEPS_TO_COUNT:
                break
        steps, names = counted["steps"], ("launches", "uploads", "downloads")
        return {"steps": steps} | {name: counted[name] / steps for name in names} if steps else {}

    def _emulate(self, is_on: bool) -> None:
        if self._profile:
            self._emulation.switch_to(self._profile if is_on else None)

    def _warm_up(self, kind: str, tokens: int, deadline: float) -> None:
        if (server := self._servers.get(kind)) is None:
            raise CcError("it was stopped with the rest of its shape")
        server.wait_until_healthy(deadline)
        server.plan(expected=Arm(kind).is_ours)
        shorter, most = self._deployment.shorter, 0
        for case in dict.fromkeys(MANY if each == POISSON else each for each in self._cases):
            if case in STEADY:
                list(stream(server.url, case, tokens // 8))
            else:
                # Prompts at their full length, since Triton compiles for what it meets.
                traffic.measure(server.url, shortened(script(case, -1), shorter, 8 * shorter))
                most = max(most, case.requests)
        # Every number of requests in turn, as a server that has run for a while has seen them.
        apart = self._deployment.accepted * (_STEPS_AT_EACH_SIZE if Arm(kind).is_ours else 1)
        outputs = [2 + round(n * apart / shorter) for n in range(min(most, MANY.requests) + 1)]
        traffic.send_all(server.url, [Request(1 + 16 // shorter, n) for n in outputs[1:]])

    def _read_while_all_decode(self, case: Case, tokens: int) -> list[dict[str, float]]:
        server, readings = self._servers[CC_AWARE], []
        idle = self._read(server)
        with ThreadPoolExecutor(1) as pool:
            load = pool.submit(lambda: list(stream(server.url, case, tokens)))
            while not load.done():
                now = self._read(server)
                have_started = now["started"] == idle["started"] + case.requests
                if have_started and now["ended"] == idle["ended"]:
                    readings.append(now)
            load.result()
        return readings

    def _read(self, server: Server) -> dict[str, float]:
        samples, ledger = server.metrics(), read_ledger(self._ledger)
        return {
            "started": total(samples, "vllm:time_to_first_token_seconds_count"),
            "ended": total(samples, "vllm:request_success_total"),
            "steps": total(samples, "vllm:iteration_tokens_total_count"),
            "launches": ledger.kernel_launches + ledger.graph_launches,
            "uploads": ledger.uploads.count,
            "downloads": ledger.downloads.count,
        }


def _let_aborts_finish(server: Server) -> None:
    """The requests that were dropped are ahead of this one, and must not run into the next arm."""
    traffic.send_all(server.url, [Request(prompt=16, output=2)])
