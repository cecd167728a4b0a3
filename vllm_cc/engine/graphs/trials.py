"""Checks on a forward pass that is about to be captured."""

import warnings
from collections.abc import Callable

import torch
from vllm.config import CUDAGraphMode

Forward = Callable[[CUDAGraphMode], None]

# For the graphs themselves, and for sampling.
_SPARE_BYTES = 1 << 30


def run_without_waiting(forward: Forward) -> None:
    """Raises if it waits for the GPU, which no graph can."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            forward(CUDAGraphMode.NONE)
        finally:
            torch.cuda.set_sync_debug_mode(before)


def lack_of_memory(forward: Forward, fullest: float) -> str | None:
    """Given the cache's size, vLLM counts no memory. A graph keeps its activations for good.

    The fullest step, which has no graph, has `fullest` times as many tokens, and must still fit.
    """
    memory = torch.accelerator
    memory.reset_peak_memory_stats()
    forward(CUDAGraphMode.NONE)
    activations = memory.max_memory_allocated() - memory.memory_allocated()
    free = memory.get_memory_info()[0] + memory.memory_reserved() - memory.memory_allocated()
    if (lack := activations * (1 + fullest) + _SPARE_BYTES - free) <= 0:
        return None
    return f"they need --kv-cache-memory-bytes to leave {lack / 2**30:.1f} GiB more"
