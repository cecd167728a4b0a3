"""The sizes of our mixed graphs, which go on past vLLM's largest.

A long prompt, or one beside hundreds of running requests, takes a step past that graph, and stock
then launches every kernel by itself.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder

_WIDENING = 2
_MOST_GRAPHS = 16
_ALIGNMENT = 8
# A vLLM with our patch for wider graphs has the fewest already.
_FEWEST_TOKENS, _MOST_TOKENS = 1024, 4096
# A layer's work for a token is near 30 * hidden_size^2 operations in most models, and the host's
# work for a layer does not depend on its size. So the GPU limits a step once tokens *
# hidden_size^2 / ranks passes a constant. Experts and recurrent layers cost the host more.
_HOST_BOUND_WORK = {"plain": 8.4e9, "intricate": 2.1e10}
_LEAST_GROWTH, _LEAST_GAP = 1.1, 16


def own_sizes(vllm_config: "VllmConfig") -> list[int]:
    return vllm_config.compilation_config.prefill_cudagraph_capture_token_sizes or []


def wider_sizes(vllm_config: "VllmConfig", widening: int = _WIDENING) -> list[int]:
    """In tokens, up to `widening` times vLLM's largest."""
    largest = max(own_sizes(vllm_config), default=0)
    scheduler = vllm_config.scheduler_config
    fullest_step = min(
        scheduler.max_num_batched_tokens,
        scheduler.max_num_seqs * vllm_config.model_config.max_model_len,
    )
    stride = _ALIGNMENT * max(1, -(-largest // (_MOST_GRAPHS * _ALIGNMENT)))
    return [n for n in range(0, min(widening * largest, fullest_step) + 1, stride) if n > largest]


def sizes_for(vllm_config: "VllmConfig") -> list[int]:
    """Up to the size at which the GPU, and no longer the host, limits a step of this model."""
    return wider_sizes(vllm_config, _widening_for(vllm_config))


def reaches_far(vllm_config: "VllmConfig") -> bool:
    """Then there must be fewer small graphs, or all would take too long to capture."""
    return len(sizes_for(vllm_config)) > len(wider_sizes(vllm_config))


def _widening_for(vllm_config: "VllmConfig") -> int:
    model, ranks = vllm_config.model_config, vllm_config.parallel_config.tensor_parallel_size
    work = _HOST_BOUND_WORK["intricate" if model.is_moe or model.is_hybrid else "plain"]
    tokens = min(_MOST_TOKENS, max(_FEWEST_TOKENS, work * ranks / model.get_hidden_size() ** 2))
    largest, widening = max(own_sizes(vllm_config), default=_MOST_TOKENS), 1
    while 2 * widening * largest <= tokens:
        widening *= 2
    return widening


def thinned(sizes: list[int]) -> list[int]:
    """The largest, and those below it that are about a tenth apart."""
    kept = sizes[-1:]
    for size in reversed(sizes):
        if size * _LEAST_GROWTH <= kept[-1] and size + _LEAST_GAP <= kept[-1]:
            kept.append(size)
    return kept[::-1]


@contextmanager
def offering(vllm_config: "VllmConfig", sizes: list[int]) -> Iterator[None]:
    """To one graph manager only, since a draft model's reads the same config."""
    compilation = vllm_config.compilation_config
    own = compilation.prefill_cudagraph_capture_token_sizes
    compilation.prefill_cudagraph_capture_token_sizes = sizes
    try:
        yield
    finally:
        compilation.prefill_cudagraph_capture_token_sizes = own


def offering_wider_sizes(vllm_config: "VllmConfig") -> AbstractContextManager[None]:
    """For programs written against version 0.1."""
    return offering(vllm_config, [*own_sizes(vllm_config), *wider_sizes(vllm_config)])


@contextmanager
def fixed_splits(
    builder: "FlashAttentionMetadataBuilder", tokens: int, widest: int | None = None
) -> Iterator[None]:
    """Past vLLM's largest graph FlashAttention picks its splits by the batch, which no graph can.

    Half as many splits for twice the tokens need no more scratch memory than vLLM's graphs.
    """
    largest, splits = builder.max_cudagraph_size, builder.max_num_splits
    if largest and splits and largest < tokens <= (widest or _WIDENING * largest):
        fewer = max(1, splits // -(-tokens // largest))
        builder.max_cudagraph_size, builder.max_num_splits = tokens, fewer
    try:
        yield
    finally:
        builder.max_cudagraph_size, builder.max_num_splits = largest, splits
