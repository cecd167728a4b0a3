"""One `vllm serve`, on loopback."""

import os
import socket
import time
import urllib.request
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import pynvml
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from vllm_cc.errors import CcError
from vllm_cc.harness.children import Child
from vllm_cc.host.nvml import nvml_open

VLLM_MODULE = "vllm.entrypoints.cli.main"
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server(Child):
    def __init__(
        self,
        command: Callable[[list[str]], list[str]],
        environ: Mapping[str, str],
        log: Path,
        cwd: Path | None = None,
    ) -> None:
        """`command` is given the flags that say where to listen."""
        # Bound but not listening, so that the port stays ours until vLLM, which shares it, is up.
        self._reservation = socket.socket()
        for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
            self._reservation.setsockopt(socket.SOL_SOCKET, option, 1)
        self._reservation.bind(("127.0.0.1", 0))
        port = self._reservation.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        super().__init__(command(["--host", "127.0.0.1", "--port", str(port)]), environ, log, cwd)

    def wait_until_healthy(self, deadline: float) -> None:
        with self._reservation:
            while not self.is_healthy():
                if self.process.poll() is not None:
                    raise CcError(f"the server did not start:\n{self.last_words()}")
                if time.monotonic() > deadline:
                    raise CcError(f"the server did not start in time:\n{self.last_words()}")
                time.sleep(0.5)

    def is_healthy(self) -> bool:
        try:
            self._get("/health", timeout_s=2)
        except OSError:
            return False
        return True

    def metrics(self) -> list[Sample]:
        families = text_string_to_metric_families(self._get("/metrics", timeout_s=30))
        return [sample for family in families for sample in family.samples]

    def plan(self, expected: bool) -> dict[str, str] | None:
        plans = [sample.labels for sample in self.metrics() if sample.name == "vllm_cc:info"]
        if bool(plans) != expected:
            raise CcError(f"its plan is {'on' if plans else 'off'}, which it should not be")
        return plans[0] if plans else None

    def was_killed(self) -> bool:
        """Whether vLLM says that it used SIGKILL on a process of its own."""
        return any(words in self.output() for words in ("force killing", "sending SIGKILL"))

    def gpu_memory_mib(self) -> float | None:
        """None where NVML can't tell, as in a container with its own process ids."""
        used = 0
        with suppress(pynvml.NVMLError), nvml_open():
            for index in range(pynvml.nvmlDeviceGetCount()):
                gpu = pynvml.nvmlDeviceGetHandleByIndex(index)
                for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu):
                    with suppress(ProcessLookupError):
                        if os.getsid(process.pid) == self.process.pid:
                            used += process.usedGpuMemory or 0
        return used / 2**20 or None

    def _get(self, path: str, timeout_s: float) -> str:
        with _NO_PROXY.open(self.url + path, timeout=timeout_s) as response:
            return response.read().decode()


def total(samples: list[Sample], name: str, **labels: str) -> float:
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())
