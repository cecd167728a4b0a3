"""How long a step takes, and how much of it the GPU and the host are busy.

It looks from outside, so it costs every arm the same, and needs no CUDA event: those mistime under
CC. The GPU's share is NVML's, so it includes any other user of that GPU. The host's is the CPU time
of a main thread, so it includes waits that spin.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from statistics import mean

import psutil
import pynvml

from vllm_cc.harness.children import Child
from vllm_cc.host.nvml import nvml_open

_POLL_S = 0.1
# NVML reports the period that has just ended, so the first readings are of the time before.
_STALE_READINGS = 3
_ENGINE_TITLES = ("VLLM::Engine", "VLLM::Worker")


@contextmanager
def watching(server: Child) -> Iterator[dict[str, float]]:
    """Afterwards it holds seconds: `step` in all, and `gpu`, `engine` and `frontend` if known."""
    seconds: dict[str, float] = {}
    family, has_ended = server.family(), threading.Event()
    readings: list[float] = []
    poller = threading.Thread(target=_poll_gpus, args=(family, readings, has_ended))
    before, began = _cpu_seconds(family), time.perf_counter()
    poller.start()
    try:
        yield seconds
        seconds["step"] = time.perf_counter() - began
    finally:
        has_ended.set()
        poller.join()
    for (part, pid), used in _cpu_seconds(family).items():
        seconds[part] = max(seconds.get(part, 0), used - before.get((part, pid), used))
    if fresh := readings[_STALE_READINGS:]:
        seconds["gpu"] = mean(fresh) * seconds["step"]


def per_step(seconds: dict[str, float], steps: float) -> dict[str, float]:
    return {f"{part}_ms": 1e3 * spent / steps for part, spent in seconds.items() if steps}


def _cpu_seconds(family: list[psutil.Process]) -> dict[tuple[str, int], float]:
    found = {}
    for process in family:
        with suppress(psutil.Error, StopIteration):
            main = next(thread for thread in process.threads() if thread.id == process.pid)
            part = "engine" if process.name().startswith(_ENGINE_TITLES) else "frontend"
            found[part, process.pid] = main.user_time + main.system_time
    return found


def _poll_gpus(
    family: list[psutil.Process], readings: list[float], has_ended: threading.Event
) -> None:
    with suppress(pynvml.NVMLError), nvml_open():
        gpus = list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount())))
        # In a container NVML may name other process ids. Then only a lone GPU is known to be ours.
        if len(gpus) > 1:
            pids, users = {each.pid for each in family}, pynvml.nvmlDeviceGetComputeRunningProcesses
            gpus = [gpu for gpu in gpus if pids & {user.pid for user in users(gpu)}]
        while gpus and not has_ended.wait(_POLL_S):
            readings.append(mean(pynvml.nvmlDeviceGetUtilizationRates(g).gpu for g in gpus) / 100)
