"""One shape's starts. What a later one needs stays in a folder, so that they can be run apart."""

import json
import os
import re
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.loader.checkpoint import set_page_cache, write_checkpoint
from benchmarks.shapes import write_shape
from benchmarks.startup.log_phases import phases_in
from benchmarks.startup.summary import BUNDLE, STOCK_COLD, STOCK_WARM, WARM
from benchmarks.startup.workload import complete, send_mixed
from vllm_cc.engine.bundle import caches
from vllm_cc.engine.bundle.archive import read_bundle
from vllm_cc.errors import CcError
from vllm_cc.harness.arms import CC_AWARE, STOCK, Arm
from vllm_cc.harness.children import Child
from vllm_cc.harness.client import SERVED_NAME
from vllm_cc.harness.machine import on_cpu_preview
from vllm_cc.harness.server import VLLM_MODULE, Server

_MTP = ["--speculative-config", json.dumps({"method": "mtp", "num_speculative_tokens": 3})]
FLAGS = {
    "8b": ["--max-model-len", "4096", "--max-num-seqs", "128"],
    "hybrid-moe": [
        *("--max-model-len", "4096", "--max-num-seqs", "128", "--load-format", "dummy"),
        *("--gdn-prefill-backend", "triton", *_MTP),
    ],
    "tiny": ["--max-model-len", "256"],
}
# Servers that start side by side would upset each other's profiling, so their KV cache is fixed.
_KV_CACHE_GIB = {"8b": 2, "hybrid-moe": 6, "tiny": 1}
_8B_GIB = 13.7
_START_TIMEOUT_S, _STOP_TIMEOUT_S = 1800, 15
_STOCKS = (STOCK_COLD, STOCK_WARM)


class Starts:
    """Its starts may run in several threads. Each stays on its thread's cores."""

    def __init__(
        self,
        shape: str,
        work: Path,
        profile: str | None,
        side_by_side: bool = False,
        cached: bool = False,
    ) -> None:
        self._shape, self._folder, self._profile = shape, work / shape, profile
        self.bundle, self._stocks = self._folder / "cache.bundle", self._folder / "stock"
        self.flags = [*FLAGS[shape], "--served-model-name", SERVED_NAME]
        if side_by_side and not on_cpu_preview():
            self.flags += ["--gpu-memory-utilization", "0.02"]
            self.flags += ["--kv-cache-memory-bytes", str(_KV_CACHE_GIB[shape] << 30)]
        self._cached, self._model = cached, self._folder / "model"
        # With one checkpoint, whichever read it first would fill the page cache for the other.
        is_apart = side_by_side and not cached
        self._stocks_model = self._folder / "stocks-model" if is_apart else self._model
        self._running: set[Child] = set()
        self._is_ending = False

    def write_model(self, parts: list[str]) -> None:
        if not self._model.exists():
            made = (
                write_checkpoint(_8B_GIB, self._folder)
                if self._shape == "8b"
                else write_shape(self._shape, self._folder, seeded="dummy" not in self.flags)
            )
            made.rename(self._model)
        if set(parts) & set(_STOCKS) and not self._stocks_model.exists():
            copy = shutil.copytree(self._model, self._folder / "copy", dirs_exist_ok=True)
            copy.rename(self._stocks_model)

    def set_page_cache(self) -> None:
        for model in {self._model, self._stocks_model}:
            set_page_cache(model, self._cached)

    def run(self, part: str) -> Iterator[dict[str, Any]]:
        """Yields what it has found so far, since the workload may be cut short."""
        if self._is_ending:
            return iter(())
        return self._make_bundle() if part == WARM else self._start(part)

    def end(self) -> None:
        self._is_ending = True
        for child in list(self._running):
            child.stop(patience_s=1)

    @contextmanager
    def _owning(self, child: Child) -> Iterator[None]:
        self._running.add(child)
        try:
            if self._is_ending:
                raise CcError("it was interrupted")
            yield
        finally:
            child.stop(_STOP_TIMEOUT_S)
            self._running.discard(child)

    def _make_bundle(self) -> Iterator[dict[str, Any]]:
        """With no emulation and dummy weights, as on an ordinary GPU."""
        command = [sys.executable, "-m", "vllm_cc", "warm", "--output", str(self.bundle)]
        command += ["--logs", str(self._folder), "--", str(self._model), *self.flags]
        began, log = time.monotonic(), self._folder / "warm-command.log"
        child = Child([*command, "--load-format", "dummy"], os.environ, log)
        with self._owning(child):
            if child.process.wait():
                raise CcError(f"`vllm-cc warm` failed:\n{child.last_words()}")
        found = {"seconds": time.monotonic() - began, "bytes": self.bundle.stat().st_size}
        yield found | {"digest": read_bundle(self.bundle).digest}

    def _start(self, name: str) -> Iterator[dict[str, Any]]:
        arm = Arm(STOCK if name in _STOCKS else CC_AWARE, self._profile)
        arguments = ["serve", str(self._model if arm.is_ours else self._stocks_model), *self.flags]
        arguments += ["--cc-cache", str(self.bundle)] * (name == BUNDLE)
        found: dict[str, Any] = (
            {"digest": read_bundle(self.bundle).digest} if name == BUNDLE else {}
        )
        environ = arm.environment() | caches.variables(self._caches_for(name))
        began, began_at, ledger = time.monotonic(), time.time(), self._folder / f"{name}.ledger"
        server = Server(
            lambda listen: arm.command(VLLM_MODULE, [*arguments, *listen], ledger),
            environ,
            self._folder / f"{name}.log",
        )
        with self._owning(server):
            server.wait_until_healthy(began + _START_TIMEOUT_S)
            ready_ns = time.time_ns()
            complete(server.url, [20, 21, 22], 1)
            found["first_token_s"] = time.monotonic() - began
            if name == STOCK_COLD:
                (self._stocks / "filled").touch()
            found["log_phases"] = phases_in(server.output(), began_at, ready_ns / 1e9)
            if arm.is_ours:
                timeline = [s for s in server.metrics() if s.name == "vllm_cc:startup_seconds"]
                found["phases"] = {sample.labels["phase"]: sample.value for sample in timeline}
            yield found
            # One at a time, since a batch's size can change its tokens.
            found["tokens"] = [complete(server.url, list(range(n, 2 * n)), 8) for n in (5, 40)]
            yield found
            if name == BUNDLE:
                found["compiled_after_ready"] = _compiled_by_workload(server, ready_ns)
                yield found

    def _caches_for(self, name: str) -> Path:
        if name == STOCK_WARM:
            if not (self._stocks / "filled").exists():
                raise CcError(f"{STOCK_WARM} needs the caches that {STOCK_COLD} leaves in --work")
            return self._stocks
        folder = self._stocks if name == STOCK_COLD else self._folder / name
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        return folder


def _compiled_by_workload(server: Server, ready_ns: int) -> list[str]:
    send_mixed(server.url, *((4, 16) if on_cpu_preview() else (128, 4000)))
    [folder] = re.findall(r"Starting from the bundle .*, in (\S+)", server.output())
    compiled = caches.compiled_since(Path(folder), ready_ns)
    return [path.name for each in compiled.values() for path in each]
