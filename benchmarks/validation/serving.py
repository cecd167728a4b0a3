"""A server for one kind of scheduling, measured with the bridge's costs and without them."""

import sys
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.validation.cells import EMULATED, PLAIN
from vllm_cc.bridge.emulator.environment import PROFILE_VARIABLE, emulation
from vllm_cc.harness import step_times
from vllm_cc.harness.arms import GOLD, Arm
from vllm_cc.harness.cases import Case
from vllm_cc.harness.client import SERVED_NAME, Target
from vllm_cc.harness.counts import rates, read_counts
from vllm_cc.harness.load import Load, run_alone
from vllm_cc.harness.server import VLLM_MODULE, Server
from vllm_cc.policy.profile import Profile

_FLAG_OF = {"async": "--async-scheduling", "sync": "--no-async-scheduling"}


class Served:
    """It starts at once, and stops with `stack`."""

    def __init__(
        self, stack: ExitStack, serve: list[str], scheduling: str, profile: Profile, log: Path
    ) -> None:
        # None of our flags: vllm-cc does not attach to the paper's vLLM.
        command = [sys.executable, "-m", VLLM_MODULE, "serve", *serve]
        command += ["--served-model-name", SERVED_NAME, _FLAG_OF[scheduling]]
        # That vLLM knows nothing of CC, so the memory rules might stop it.
        self._bridge = stack.enter_context(emulation(profile, allow_mapped_memory=True))
        self._bridge.switch_to(None)  # The start is not measured, so it need not pay.
        names = "LD_LIBRARY_PATH", PROFILE_VARIABLE
        environ = Arm(GOLD).environment() | {name: self._bridge.environment[name] for name in names}
        self._server = Server(lambda listen: [*command, *listen], environ, log)
        stack.callback(self._server.stop)
        self._profile, self._target = profile, Target(self._server.url)

    def warm_up(self, load: Load, case: Case, timeout_s: float) -> None:
        self._server.wait_until_healthy(time.monotonic() + timeout_s)
        run_alone(load.warming(case, self._target))

    def measure_round(self, load: Load, case: Case, turned: bool) -> dict[str, dict[str, float]]:
        order = (EMULATED, PLAIN) if turned else (PLAIN, EMULATED)
        return {name: self._measure(load, case, name) for name in order}

    def _measure(self, load: Load, case: Case, name: str) -> dict[str, float]:
        self._bridge.switch_to(self._profile if name == EMULATED else None)
        counted = self._server, Arm(GOLD, self._profile.name), self._bridge.ledger
        before = read_counts(*counted)
        with step_times.watching(self._server) as seconds:
            found = load.measure(case, self._target)
        found |= rates(before, read_counts(*counted))
        return found | step_times.per_step(seconds, found["steps"])
