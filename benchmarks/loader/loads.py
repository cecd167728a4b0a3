"""Times loads, each in a new process that is forked once vLLM has been imported.

Usage: python -m benchmarks.loader.loads JOBS.json ANSWERS.jsonl
"""

import importlib
import json
import multiprocessing
import sys
import threading
import time
from pathlib import Path
from typing import Any

from vllm import EngineArgs  # isort: skip

import psutil
import torch
from transformers import MODEL_MAPPING
from vllm.model_executor.model_loader import get_model_cls, get_model_loader
from vllm.utils.network_utils import get_distributed_init_method, get_open_port
from vllm.v1.worker.worker_base import WorkerWrapperBase

from benchmarks.loader.checkpoint import set_page_cache
from vllm_cc.engine.loader import teardown

# Every start imports these before it loads, and they take longer than a load.
_EARLY_MODULES = ("vllm.v1.worker.gpu_worker", "vllm.v1.worker.gpu.model_runner")


class _PeakMemory:
    """Without mapped files, whose pages are only the page cache's."""

    def __init__(self) -> None:
        self._before = self._peak = self._now()
        threading.Thread(target=self._watch, daemon=True).start()

    def growth_mib(self) -> float:
        return (self._peak - self._before) / 2**20

    def _watch(self) -> None:
        while True:
            self._peak = max(self._peak, self._now())
            time.sleep(0.02)

    def _now(self) -> int:
        rows = map(str.split, Path("/proc/self/status").read_text().splitlines())
        own = [int(row[1]) << 10 for row in rows if row[0] in ("RssAnon:", "RssShmem:")]
        return sum(own) if own else int(psutil.Process().memory_info().rss)


def _load(config: Any) -> dict[str, float]:
    meeting = get_distributed_init_method("127.0.0.1", get_open_port())
    place = {"local_rank": 0, "rank": 0, "distributed_init_method": meeting}
    worker = WorkerWrapperBase(rpc_rank=0)
    worker.init_worker([{"vllm_config": config, "is_driver_worker": True, **place}])
    worker.init_device()
    loader, spent = type(get_model_loader(config.load_config)), dict[str, float]()
    for owner, name in (
        *((loader, name) for name in ("create_model", "load_weights", "load_model")),
        (teardown, "wait_for_teardown"),
    ):
        setattr(owner, name, _timed(getattr(owner, name), spent, f"{name}_s"))
    memory = _PeakMemory()
    worker.load_model()
    found, pools = {"peak_host_mib": memory.growth_mib()}, list(teardown.retired)
    if pools:
        found["contexts"] = len(pools[0].contexts_used)
        if pools[0].size.contexts > 1:
            # As in a real start. With one context, the whole teardown is counted instead.
            worker.determine_available_memory()
        teardown.wait_for_teardown()
    total_s = spent["load_model_s"] + spent.get("wait_for_teardown_s", 0)
    return found | spent | {"total_s": total_s}


def _timed(function: Any, spent: dict[str, float], name: str) -> Any:
    def timed(*args: Any, **named: Any) -> Any:
        started = time.perf_counter()
        result = function(*args, **named)
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        spent[name] = spent.get(name, 0) + time.perf_counter() - started
        return result

    return timed


def _answer(job: dict[str, Any], config: Any, answers: Path) -> None:
    try:
        answer: dict[str, Any] = _load(config)
    except Exception as error:
        answer = {"failure": f"{type(error).__name__}: {error}"[:300]}
    with answers.open("a") as file:
        print(json.dumps(job["label"] | answer), file=file)


def _import_model(config: Any) -> None:
    get_model_cls(config.model_config)
    MODEL_MAPPING[type(config.model_config.hf_config)]  # The look-up imports it.


def main(jobs: Path, answers: Path) -> None:
    for module in _EARLY_MODULES:
        importlib.import_module(module)
    last, described = None, json.loads(jobs.read_text())
    largest = max((job["label"]["bytes"] for job in described), default=0)
    for job in described:
        config = EngineArgs(**job["arguments"]).create_engine_config()
        if job["label"]["bytes"] < largest:
            # The time of these imports varies by more than a small load takes.
            _import_model(config)
        model, cached = Path(job["arguments"]["model"]), job["label"]["cached"]
        # Any load leaves its checkpoint cached if it found it so.
        if last != (model, True) or not cached:
            set_page_cache(model, cached)
        last = model, cached
        process = multiprocessing.get_context("fork").Process(
            target=_answer, args=(job, config, answers)
        )
        process.start()
        process.join()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
