"""Puts `warm_ups` into vLLM's capture of whole graphs."""

import functools
import logging
import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from vllm.config import CUDAGraphMode
from vllm.platforms import current_platform

from vllm_cc.engine.bundle import caches, facts, seams
from vllm_cc.engine.bundle.options import WARM_UPS_VARIABLE
from vllm_cc.engine.bundle.warm_ups import Graph, Noting, Run, Sparing, WarmUps
from vllm_cc.engine.graphs.seams import CAPTURE_ALL
from vllm_cc.policy.settings import parse_bool, read_variable

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.cudagraph_utils import (
        BatchExecutionDescriptor,
        CreateForwardFn,
        CudaGraphManager,
    )
    from vllm.v1.worker.gpu_worker import Worker

logger = logging.getLogger("vllm.cc")

Forward = Callable[[CUDAGraphMode], None]


class CudaGauge:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def allocations(self) -> int:
        return int(torch.cuda.memory_stats()["allocation.all.allocated"])

    def nodes(self) -> int:
        from cuda.bindings import driver

        from vllm_cc.bridge.driver import call

        graph = call(driver.cuStreamGetCaptureInfo, torch.cuda.current_stream().cuda_stream)[2]
        return int(call(driver.cuGraphGetNodes, graph, 0)[1])

    def compiles(self, run: Run) -> bool:
        began_ns = time.time_ns()
        run()
        return bool(caches.compiled_since(self._folder, began_ns))


@dataclass
class _Pass:
    """A forward pass that knows its graph."""

    warm_ups: WarmUps
    graph: Graph
    forward: Forward
    prepare_anew: Callable[[], Forward]

    def __call__(self, mode: CUDAGraphMode) -> None:
        if mode == CUDAGraphMode.FULL:
            self.warm_ups.capture(self.graph, lambda: self.forward(mode))
        else:
            self.forward(mode)


def notes_for(worker: "Worker", folder: Path, is_warming: bool) -> WarmUps | None:
    """None where every graph keeps its warm-up."""
    config = worker.vllm_config
    # A warm-up holds collectives, so ranks that disagreed on one would hang.
    is_alone = config.parallel_config.world_size_across_dp == 1
    # On Blackwell, FlashInfer builds plans at first use that leave no file and no allocation.
    is_hopper = current_platform.is_cuda() and current_platform.is_device_capability(90)
    if not (is_alone and is_hopper and seams.FEWER_WARM_UPS.check()):
        return None
    # These change the graphs or their order, and are not in vLLM's key.
    cache = "fixed" if config.cache_config.kv_cache_memory_bytes else "measured"
    name = f"warm_ups_{cache}_cache_flashinfer_{facts.version_of(caches.FLASHINFER_PACKAGE)}.json"
    file, gauge = folder / caches.COMPILED_MODEL.folders[0] / name, CudaGauge(folder)
    if is_warming:
        return Noting(file, gauge)
    if read_variable(os.environ, WARM_UPS_VARIABLE, parse_bool):
        return None
    if not file.exists():
        logger.info("The bundle has no notes on graphs for this kind of KV cache and FlashInfer.")
        return None
    return Sparing(file, gauge)


def install(worker: "Worker", warm_ups: WarmUps) -> None:
    """Until the worker has started."""
    wrappers = ExitStack()
    wrappers.enter_context(CAPTURE_ALL.wrapped(functools.partial(_capture, warm_ups)))
    wrappers.enter_context(seams.WARM_UP.wrapped(_warm_up))
    finish_start: Callable[[], object] = getattr(worker, seams.FINISH_START.name)

    def capture_and_finish() -> object:
        with wrappers:
            times = finish_start()
        warm_ups.finish()
        return times

    setattr(worker, seams.FINISH_START.name, capture_and_finish)


def _capture(
    warm_ups: WarmUps,
    original: Callable[..., None],
    manager: "CudaGraphManager",
    create_forward_fn: "CreateForwardFn",
    *rest: object,
    **named: object,
) -> None:
    # Not the manager itself, which vLLM frees after a trial.
    this_capture = object()

    def prepare(batch: "BatchExecutionDescriptor") -> Forward:
        anew = functools.partial(create_forward_fn, batch)
        if batch.cg_mode != CUDAGraphMode.FULL:
            return anew()
        kind = this_capture, batch.uniform_token_count, batch.num_active_loras
        return _Pass(warm_ups, Graph(f"{type(manager).__name__} {batch}", kind), anew(), anew)

    original(manager, prepare, *rest, **named)


def _warm_up(original: Callable[..., None], manager: "CudaGraphManager", forward: Forward) -> None:
    if not isinstance(forward, _Pass):
        return original(manager, forward)
    forward.warm_ups.warm_up(
        forward.graph,
        functools.partial(original, manager, forward),
        lambda: functools.partial(original, manager, forward.prepare_anew()),
    )
