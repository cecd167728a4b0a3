"""Replays a step that mixes prefill and decode as one CUDA graph.

Stock replays such a step piecewise, with several launches a layer, and under CC each launch costs
about twice as much. Its FULL mode avoids that, but gives up the graphs that are tuned for decode.
Here both kinds are captured whole.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm.config import CUDAGraphMode

from vllm_cc.engine.graphs.eligibility import predict
from vllm_cc.engine.runner import hooks_of
from vllm_cc.policy.switches import Switch

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor, CudaGraphManager
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

# Past this many requests FlashAttention 3 plans a batch another way, which is unchecked in our
# graphs. A mixed step with more gets no graph.
_MOST_ROWS = 992


class _FullForBoth:
    def decode_mode(self) -> CUDAGraphMode:
        return CUDAGraphMode.FULL

    mixed_mode = decode_mode

    def separate_routine(self) -> bool:
        return True


def obstacle(runner: "GPUModelRunner") -> str | None:
    """Why this engine keeps stock's mixed graphs."""
    decided = hooks.decisions if (hooks := hooks_of(runner)) else []
    rows = [*decided, *predict(runner.vllm_config, {Switch.MIXED_GRAPHS})]
    row = next(row for row in rows if row.setting == Switch.MIXED_GRAPHS)
    return row.reason if row.value == "off" else None


def may_be_whole(manager: "CudaGraphManager") -> bool:
    """False if vLLM has since narrowed its mode to what the attention can do. That stands."""
    return bool(manager.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE)


def choose_whole_graphs(original: Callable[..., None], manager: "CudaGraphManager") -> bool:
    if not may_be_whole(manager):
        original(manager)
        return False
    mode, rows = manager.cudagraph_mode, manager.max_num_reqs
    manager.cudagraph_mode, manager.max_num_reqs = _FullForBoth(), min(rows, _MOST_ROWS)
    try:
        original(manager)
    finally:
        manager.cudagraph_mode, manager.max_num_reqs = mode, rows
    return True


def is_whole_and_mixed(graph: "BatchExecutionDescriptor") -> bool:
    return bool(graph.cg_mode == CUDAGraphMode.FULL and graph.uniform_token_count is None)


def match_capture(input_batch: "InputBatch", graph: "BatchExecutionDescriptor") -> None:
    """FlashAttention plans its tiles from the longest query, so give it the captured bound."""
    if is_whole_and_mixed(graph):
        input_batch.max_query_len = graph.num_tokens
