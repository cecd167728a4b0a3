"""Holds start-up until the host can serve, or refuses with the cause."""

import time
from collections.abc import Callable

from vllm_cc.errors import CcError
from vllm_cc.host.findings import Finding, errors_in
from vllm_cc.host.machine import Machine
from vllm_cc.host.watchdog import read_machine

# Many workers open NVML at once, and a slow start is better than a false refusal.
_CALL_TIMEOUT_S = 60.0
_POLL_INTERVAL_S = 1.0


def read_at_start() -> Machine:
    return read_machine(_CALL_TIMEOUT_S)


def await_host(
    machine: Machine,
    check: Callable[[Machine], list[Finding]],
    timeout_s: float,
    who: str,
    log: Callable[[str], object],
) -> tuple[Machine, list[Finding]]:
    """Starts from a reading already made. Returns the last one, with what was found in it."""
    deadline, announced = time.monotonic() + timeout_s, set()
    while errors := errors_in(findings := check(machine)):
        if lasting := [error for error in errors if not error.transient]:
            raise CcError(f"{who} can't serve. {_joined(lasting)}")
        left_s = deadline - time.monotonic()
        if left_s <= 0:
            raise CcError(
                f"{who} was not ready within {timeout_s:g} s (--cc-ready-timeout). "
                + _joined(errors)
            )
        for error in errors:
            if error.check not in announced:
                announced.add(error.check)
                log(f"Waiting up to {timeout_s:g} s (--cc-ready-timeout) for {who}. {error}")
        time.sleep(min(_POLL_INTERVAL_S, left_s))
        machine = read_at_start()
    return machine, findings


def _joined(findings: list[Finding]) -> str:
    return "\n".join(map(str, findings))
