import os
import signal
import sys
import time
from contextlib import nullcontext
from types import SimpleNamespace

import pynvml
import pytest

from vllm_cc.harness import step_times
from vllm_cc.harness.children import Child

ENGINE = """
import signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
open("/proc/self/comm", "w").write("VLLM::EngineCore")
print("ready", flush=True)
signal.sigwait([signal.SIGUSR1])
until = time.thread_time() + 0.2
while time.thread_time() < until: pass
print("done", flush=True)
signal.pause()
"""


def wait_for(condition):
    while not condition():
        time.sleep(0.005)


@pytest.mark.timeout(60)
def test_it_sees_the_engines_cpu_time_and_only_the_servers_own_gpu(tmp_path, monkeypatch):
    engine, readings = Child([sys.executable, "-c", ENGINE], os.environ, tmp_path / "log"), []

    def utilization(gpu):
        readings.append(gpu)
        return SimpleNamespace(gpu=25 if len(readings) > 3 else 100)

    users = [[SimpleNamespace(pid=1)], [SimpleNamespace(pid=engine.process.pid)]]
    monkeypatch.setattr(step_times, "nvml_open", nullcontext)
    monkeypatch.setattr(step_times, "_POLL_S", 0.01)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetCount", lambda: 2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByIndex", int)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetComputeRunningProcesses", users.__getitem__)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", utilization)
    try:
        wait_for(lambda: "ready" in engine.output())
        with step_times.watching(engine) as seconds:
            engine.process.send_signal(signal.SIGUSR1)
            wait_for(lambda: "done" in engine.output() and len(readings) > 4)
    finally:
        engine.stop()
    found = step_times.per_step(seconds, steps=10)
    assert found["engine_ms"] == pytest.approx(20, abs=3) and "frontend_ms" not in found
    assert found["gpu_ms"] == pytest.approx(found["step_ms"] / 4) and set(readings) == {1}
