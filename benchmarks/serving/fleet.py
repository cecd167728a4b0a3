"""All arms' servers, started side by side and measured one at a time."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vllm_cc.errors import CcError
from vllm_cc.harness.arms import Arm
from vllm_cc.harness.cases import Case
from vllm_cc.harness.counts import rates, read_counts
from vllm_cc.harness.server import VLLM_MODULE, Server

if TYPE_CHECKING:
    from vllm_cc.engine.bench_load import Load


class Fleet:
    """An arm that fails is reported and stopped, and the others go on."""

    def __init__(self, folder: Path) -> None:
        self.servers: dict[Arm, Server] = {}
        self.failures: dict[str, str] = {}
        self.facts: dict[str, dict[str, Any]] = {}
        self._folder = folder

    def start(self, arm: Arm, serve_arguments: list[str]) -> None:
        def command(listen: list[str]) -> list[str]:
            return arm.command(VLLM_MODULE, ["serve", *serve_arguments, *listen], self._ledger(arm))

        self.servers[arm] = Server(command, arm.environment(), self._folder / f"{arm}.log")

    def wait_until_healthy(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        for arm, server in list(self.servers.items()):
            with self.guarding(arm):
                server.wait_until_healthy(deadline)
                self.facts[str(arm)] = {"plan": server.plan(expected=arm.is_ours)}

    def warm_up(self, load: "Load", case: Case) -> None:
        arms = [arm for arm in case.arms if arm in self.servers]
        errors = load.warm_up(case, [self.servers[arm].url for arm in arms])
        for arm, error in zip(arms, errors, strict=True):
            if error is not None:
                self.fail(arm, f"warming up: {error}")

    def measure(self, load: "Load", case: Case, arm: Arm) -> dict[str, float] | None:
        if arm not in self.servers:
            return None
        with self.guarding(arm):
            server = self.servers[arm]
            before = read_counts(server, arm, self._ledger(arm))
            measured = load.run(case, server.url)
            measured |= rates(before, read_counts(server, arm, self._ledger(arm)))
            self.facts[str(arm)]["gpu_memory_mib"] = server.gpu_memory_mib()
            return measured
        return None

    def fail(self, arm: Arm, reason: str) -> None:
        self.failures[str(arm)] = reason.replace(str(self._folder), "").replace(sys.prefix, "")
        print(f"FAILED {arm}: {reason}", file=sys.stderr, flush=True)
        if server := self.servers.pop(arm, None):
            server.stop()

    @contextmanager
    def guarding(self, arm: Arm) -> Iterator[None]:
        try:
            yield
        except (CcError, OSError) as error:
            self.fail(arm, str(error))

    def stop(self) -> None:
        with ExitStack() as stack:
            for server in self.servers.values():
                server.process.terminate()
                stack.callback(server.stop)

    def _ledger(self, arm: Arm) -> Path:
        return self._folder / f"{arm}.ledger"
