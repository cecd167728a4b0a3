"""One server, measured with the bridge's costs and without them in turn."""

import sys
import time
from collections.abc import Generator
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


def measure_rounds(
    model: Path,
    flags: list[str],
    scheduling: str,
    case: Case,
    profile: Profile,
    numbers: range,
    log: Path,
    timeout_s: float,
) -> Generator[dict[str, dict[str, float]], None, None]:
    # None of our flags: vllm-cc does not attach to the paper's vLLM.
    command = [sys.executable, "-m", VLLM_MODULE, "serve", str(model), *flags]
    command += ["--served-model-name", SERVED_NAME, _FLAG_OF[scheduling]]
    with ExitStack() as stack:
        # That vLLM knows nothing of CC, so the memory rules might stop it.
        bridge = stack.enter_context(emulation(profile, allow_mapped_memory=True))
        bridge.switch_to(None)  # The start is not measured, so it need not pay.
        names = "LD_LIBRARY_PATH", PROFILE_VARIABLE
        environ = Arm(GOLD).environment() | {name: bridge.environment[name] for name in names}
        server = Server(lambda listen: [*command, *listen], environ, log)
        stack.callback(server.stop)
        load, target = Load(str(model), False, timeout_s), Target(server.url)
        server.wait_until_healthy(time.monotonic() + timeout_s)
        run_alone(load.warming(case, target))

        def measure(name: str) -> dict[str, float]:
            bridge.switch_to(profile if name == EMULATED else None)
            counted = server, Arm(GOLD, profile.name), bridge.ledger
            before = read_counts(*counted)
            with step_times.watching(server) as seconds:
                found = load.measure(case, target)
            found |= rates(before, read_counts(*counted))
            return found | step_times.per_step(seconds, found["steps"])

        for number in numbers:
            # The order turns, so that a machine that slows down costs both alike.
            order = (EMULATED, PLAIN) if number % 2 else (PLAIN, EMULATED)
            yield {name: measure(name) for name in order}
