"""The arms' servers: all that run at one time, whether one or many."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from vllm_cc.bench import gpus
from vllm_cc.bench.arms import BenchArm
from vllm_cc.bench.preparation import Prepared
from vllm_cc.bench.traffic import Traffic
from vllm_cc.bridge.emulator.environment import PROFILE_VARIABLE, Emulation, emulation
from vllm_cc.errors import CcError
from vllm_cc.harness import step_times
from vllm_cc.harness.arms import STOCK, Arm
from vllm_cc.harness.client import Target
from vllm_cc.harness.counts import rates, read_counts
from vllm_cc.harness.deployment import STOP_PATIENCE_S
from vllm_cc.harness.load import run_together
from vllm_cc.harness.privacy import without_words
from vllm_cc.harness.server import VLLM_MODULE, Server
from vllm_cc.policy.profile import load_profile


class Fleet:
    """An arm that fails is reported and stopped, and the others go on."""

    def __init__(self, prepared: Prepared, say: Callable[[str], None]) -> None:
        self.failures: dict[str, str] = {}
        self.facts: dict[str, dict[str, Any]] = {}
        self._prepared, self._say = prepared, say
        self._servers: dict[BenchArm, Server] = {}
        self._shared: dict[BenchArm, Emulation] = {}
        self._starts: Counter[BenchArm] = Counter()

    def is_sound(self, arm: BenchArm) -> bool:
        return str(arm) not in self.failures

    @contextmanager
    def serving(
        self, arms: Sequence[BenchArm], logs: Path, share_stock: bool, timeout_s: float
    ) -> Iterator[None]:
        """When it ends, the servers have gone and their GPUs are free."""
        ours = [arm for arm in arms if arm.url is None and self.is_sound(arm)]
        before = gpus.memory_in_use() if ours else []
        with ExitStack() as stack:
            plain = [arm for arm in ours if arm == BenchArm(STOCK, arm.profile)]
            if share_stock and (stock := [a for a in plain if a.profile not in (None, "none")]):
                self._start_shared_stock(stock, self._next_log(stock[0], logs), stack)
            stack.callback(self._stop_all)
            for arm in ours:
                if arm not in self._servers:
                    self._start(arm, arm, {}, self._next_log(arm, logs))
            self._wait_until_healthy(time.monotonic() + timeout_s)
            serving = gpus.memory_in_use() if self._servers else []
            yield
            if self._servers:
                serving = gpus.memory_in_use()
        gpus.wait_until_free(before, serving, 2 * STOP_PATIENCE_S)

    def warm_up(self, traffic: Traffic, arms: Sequence[BenchArm]) -> None:
        targets = {self._target(a): a for a in arms if a in traffic.arms and self.is_sound(a)}
        results = run_together([traffic.warming(target) for target in targets])
        for arm, result in zip(targets.values(), results, strict=True):
            if isinstance(result, BaseException):
                self.fail(arm, f"warming up: {_own_words(result)}")

    def measure(self, traffic: Traffic, arm: BenchArm) -> dict[str, float] | None:
        if not self.is_sound(arm):
            return None
        try:
            if arm.url is not None:
                return traffic.measure(self._target(arm))
            server = self._servers[arm]
            if arm in self._shared:
                self._shared[arm].switch_to(load_profile(str(arm.profile)))
            ledger = server.log.with_suffix(".ledger")
            before = read_counts(server, arm, ledger)
            with step_times.watching(server) as seconds:
                measured = traffic.measure(self._target(arm))
            measured |= rates(before, read_counts(server, arm, ledger))
            # The load's own time leaves out the client's work before and after it.
            seconds["step"] = measured["seconds"]
            measured |= step_times.per_step(seconds, measured["steps"])
        except (CcError, OSError) as error:
            self.fail(arm, _own_words(error))
            return None
        self.facts[str(arm)]["gpu_memory_mib"] = server.gpu_memory_mib()
        return measured

    def fail(self, arm: BenchArm, reason: str) -> None:
        """Only the first line goes into the results. The rest is from the server's log."""
        reason = without_words(reason, self._prepared.private)
        server = self._servers.get(arm)
        sharing = [other for other, its in self._servers.items() if its is server]
        for each in sharing or [arm]:
            self.failures[str(each)] = reason.partition("\n")[0].rstrip(":")
            self._servers.pop(each, None)
        self._say(f"FAILED {arm}: {reason}" + (f"\nIts log is {server.log}" if server else ""))
        if server is not None:
            _stop_gently([server])

    def _target(self, arm: BenchArm) -> Target:
        if arm.url is not None:
            return self._prepared.running[arm].target
        deployment = self._prepared.deployments[arm]
        # As in vLLM, the flag wins over the variable.
        own = None if "api_key" in deployment.options else dict(arm.variables).get("VLLM_API_KEY")
        return Target(self._servers[arm].url, api_key=own or deployment.api_key)

    def _next_log(self, arm: BenchArm, logs: Path) -> Path:
        self._starts[arm] += 1
        number = self._starts[arm]
        return logs / (f"{arm}.log" if number == 1 else f"{arm}.start{number}.log")

    def _start(self, arm: BenchArm, run_as: Arm, variables: dict[str, str], log: Path) -> None:
        words = self._prepared.serve_words(arm)

        def command(listen: list[str]) -> list[str]:
            ledger = log.with_suffix(".ledger")
            return run_as.command(VLLM_MODULE, ["serve", *words, *listen], ledger)

        self._servers[arm] = Server(command, arm.environment() | variables, log)

    def _start_shared_stock(self, arms: list[BenchArm], log: Path, stack: ExitStack) -> None:
        """One server for these `stock@PROFILE` arms. Stock chooses nothing by the costs."""
        first, ledger = arms[0], log.with_suffix(".ledger")
        shared = stack.enter_context(emulation(load_profile(str(first.profile)), ledger))
        changes = {name: shared.environment[name] for name in ("LD_LIBRARY_PATH", PROFILE_VARIABLE)}
        self._start(first, Arm(STOCK), changes, log)
        self._servers |= dict.fromkeys(arms, self._servers[first])
        self._shared = dict.fromkeys(arms, shared)

    def _wait_until_healthy(self, deadline: float) -> None:
        for arm, server in list(self._servers.items()):
            try:
                if self.is_sound(arm):
                    server.wait_until_healthy(deadline)
                    self.facts.setdefault(str(arm), {})["plan"] = server.plan(expected=arm.is_ours)
            except (CcError, OSError) as error:
                self.fail(arm, _own_words(error))

    def _stop_all(self) -> None:
        servers, self._servers = self._servers, {}
        _stop_gently(list(dict.fromkeys(servers.values())))
        for arm, server in servers.items():
            if server.was_killed():
                self._say(f"{arm}: vLLM killed a process that would not stop. See {server.log}")


def _stop_gently(servers: list[Server]) -> None:
    """Under CC, killing a process that holds a GPU can wedge the driver."""
    with ExitStack() as stack:
        for server in servers:
            server.process.terminate()
            stack.callback(server.stop)
        for server in servers:
            server.wait_until_gone(STOP_PATIENCE_S)


def _own_words(error: BaseException) -> str:
    """Another library's message might quote a prompt or an address."""
    if isinstance(error, CcError):
        return str(error)
    what = "the server stopped answering" if isinstance(error, OSError) else "the load failed"
    return f"{what} ({type(error).__name__})"
