"""Reads the machine in a child process, and gives up on a call that hangs.

A thread would not do: one that is stuck in the driver keeps its whole process from exiting.
"""

import os
import selectors
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import msgspec

from vllm_cc.host.cc import CcMode, CcState
from vllm_cc.host.machine import Machine

DEFAULT_CALL_TIMEOUT_S = 15.0
# Starting Python on a busy machine is no fault of NVML's.
_START_TIMEOUT_S = 120.0
_LONGEST_TIMEOUT_S = 86400.0
_EXIT_TIMEOUT_S = 1.0


def read_machine(call_timeout_s: float = DEFAULT_CALL_TIMEOUT_S) -> Machine:
    machine, last_call = None, "its start"
    ours, theirs = os.pipe()
    try:
        child = _start_survey(theirs)
    except OSError as error:
        os.close(ours)
        return _cut_short(None, f"the process that reads NVML could not start: {error}")
    finally:
        os.close(theirs)
    try:
        for line in _lines(ours, min(call_timeout_s, _LONGEST_TIMEOUT_S)):
            news = msgspec.json.decode(line, type=str | Machine)
            if isinstance(news, str):
                last_call = news
            else:
                machine = news
        if (status := child.wait(_START_TIMEOUT_S)) == 0 and machine is not None:
            return machine
        failure = f"the process that reads NVML ended with status {status} in {last_call}"
    except (TimeoutError, subprocess.TimeoutExpired):
        failure = f"NVML did not return from {last_call} within {call_timeout_s:g} s"
    finally:
        os.close(ours)
        child.kill()
        with suppress(subprocess.TimeoutExpired):
            child.wait(_EXIT_TIMEOUT_S)
    return _cut_short(machine, failure)


def _start_survey(pipe: int) -> subprocess.Popen[bytes]:
    # It shares no stream with us, so that whoever reads our output does not wait for it either.
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "vllm_cc.host.survey", str(pipe)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        pass_fds=[pipe],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )


def _lines(pipe: int, call_timeout_s: float) -> Iterator[bytes]:
    timeout_s, unfinished = _START_TIMEOUT_S, b""
    with selectors.DefaultSelector() as selector:
        selector.register(pipe, selectors.EVENT_READ)
        while selector.select(timeout_s):
            if not (chunk := os.read(pipe, 1 << 16)):
                return
            *lines, unfinished = (unfinished + chunk).split(b"\n")
            yield from lines
            timeout_s = call_timeout_s
    raise TimeoutError


def _cut_short(machine: Machine | None, failure: str) -> Machine:
    return replace(machine or Machine(CcState(CcMode.UNKNOWN, failure)), failure=failure)
