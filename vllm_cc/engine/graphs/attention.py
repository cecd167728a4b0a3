"""Finds which mixed steps a model's attention allows in one graph."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from vllm_cc.engine.graphs import seams

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.utils import AttentionGroup

# These keep no buffer that ends at vLLM's largest graph. Of other back ends we can't know.
_WIDE_BACKENDS = ("FlashAttentionBackend", "TritonAttentionBackend")
_GDN_HEAD = 128


@dataclass
class Attention:
    # Why no mixed step can be one graph.
    obstacle: str | None = None
    # Larger steps are captured in pieces.
    most_tokens: int | None = None
    # The builders whose plans for a batch we have to fix in shape.
    flash: list[AttentionMetadataBuilder] = field(default_factory=list)
    gdn: list[AttentionMetadataBuilder] = field(default_factory=list)
    latent: list[AttentionMetadataBuilder] = field(default_factory=list)

    def limit(self, tokens: int) -> None:
        self.most_tokens = min(tokens, self.most_tokens or tokens)


def survey(runner: "GPUModelRunner") -> Attention:
    found = Attention()
    for group in (group for groups in runner.attn_groups for group in groups):
        if group.metadata_builders and (obstacle := _add(found, runner, group)):
            return Attention(obstacle)
    return found


def _add(found: Attention, runner: "GPUModelRunner", group: "AttentionGroup") -> str | None:
    builder, config = group.metadata_builders[0], runner.vllm_config
    if _is_exactly(builder, seams.GDN_BUILDER.target):
        found.gdn.append(builder)
        return seams.changed(seams.GDN) or _against_gdn(runner, group)
    if _is_exactly(builder, seams.LATENT_BUILDER):
        # Longer queries take other kernels, whose number varies with the batch.
        found.latent.append(builder)
        found.limit(builder.reorder_batch_threshold)
        return seams.changed(seams.LATENT)
    support = builder.get_cudagraph_support(config, group.kv_cache_spec)
    # Some declare ALWAYS and mean any batch of decodes. Those still split prompts off, on the host.
    splits = builder.reorder_batch_threshold is not None or hasattr(builder, "decode_threshold")
    if support != AttentionCGSupport.ALWAYS or splits:
        return f"{group.backend.__name__} plans a mixed step on the host"
    if _is_exactly(builder, seams.FLASH_BUILDER.target):
        found.flash.append(builder)
    if group.backend.__name__ not in _WIDE_BACKENDS:
        found.limit(config.compilation_config.max_cudagraph_capture_size)
    return None


def _is_exactly(builder: object, name: str) -> bool:
    """By name: importing a back end that the model does not use can fail, or change its choices."""
    return f"{type(builder).__module__}:{type(builder).__qualname__}" == name


def _against_gdn(runner: "GPUModelRunner", group: "AttentionGroup") -> str | None:
    builder, core = group.metadata_builders[0], seams.GDN_CORE.get()
    if builder.gdn_prefill_backend != "triton":
        return (
            f"GDN's {builder.gdn_prefill_backend} kernel plans a prompt on the host; "
            "it needs --gdn-prefill-backend triton"
        )
    if runner.cache_config.use_replayssm:
        return "not checked with ReplaySSM"
    for name in group.layer_names:
        layer = runner.compilation_config.static_forward_context[name]
        if getattr(type(layer), seams.GDN_CORE.name, None) is not core:
            return f"{type(layer).__name__} has kernels of its own"
        if {layer.head_k_dim, layer.head_v_dim} != {_GDN_HEAD} or runner.dtype != torch.bfloat16:
            return f"GDN needs bfloat16 and heads of {_GDN_HEAD}"
    return None
