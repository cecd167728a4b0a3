# First: importing it replaces torch's streams and events, which the modules below capture.
from vllm.v1.worker.cpu_worker import CPUWorker  # isort: skip

import os
from typing import TYPE_CHECKING

import torch
import triton
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

from vllm_cc.engine.cpu_preview import collectives, kernels, seams
from vllm_cc.engine.cpu_preview.platform import refusal
from vllm_cc.errors import CcError

if TYPE_CHECKING:
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl

logger = init_logger("vllm.cc")


class PreviewWorker(CPUWorker):
    def __init__(self, *args: object, **named: object) -> None:
        logger.warning_once(
            "This is the CPU preview (VLLM_CC_CPU=1): no GPU is used, and it is slow."
        )
        _supply_kernels()
        # Being set at all lets data-parallel workers share a NUMA node. The 0 simulates nothing.
        os.environ.setdefault("VLLM_CPU_SIM_MULTI_NUMA", "0")
        super().__init__(*args, **named)

    def load_model(self, *args: object, **named: object) -> None:
        super().load_model(*args, **named)
        for layer in self.model_runner.get_model().modules():
            if isinstance(layer, AttentionLayerBase):
                _refuse_unusual_attention(layer.impl)
        # A layer that needs some other kernel should fail now, and not at the first request.
        try:
            self.model_runner._dummy_run(1, skip_attn=True, is_profile=True)
        except (AttributeError, NotImplementedError) as error:
            raise refusal(f"this model ({error})") from error


def _supply_kernels() -> None:
    if isinstance(triton.language.zeros, triton.JITFunction):
        raise CcError(
            "Triton was imported before the CPU preview could turn its interpreter on. "
            "Set TRITON_INTERPRET=1 beside VLLM_CC_CPU=1, or import vllm first."
        )
    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    seams.PREVIEW.check()
    seams.PLAN_ATTENTION_ON_CPU.set(lambda **_: None)
    seams.STORE_KV.set(kernels.store_kv)
    seams.ATTEND.set(kernels.paged_attention)
    seams.EXPERTS.get().process_weights_after_loading = lambda experts, layer: None
    seams.EXPERTS.get().apply = kernels.run_experts
    seams.COMMUNICATOR.get().all_gatherv = collectives.gather_rows
    seams.COMMUNICATOR.get().reduce_scatterv = collectives.sum_and_scatter_rows
    if not isinstance(sampler := seams.SAMPLING_KERNEL.get(), kernels.WholeRowSampler):
        seams.SAMPLING_KERNEL.set(kernels.WholeRowSampler(sampler))
    seams.TOP_K_BY_TRITON.set(False)
    seams.BUFFERS_USE_UVA.set(lambda: envs.VLLM_CONFIDENTIAL_COMPUTE != "1")


def _refuse_unusual_attention(attention: "CPUAttentionBackendImpl") -> None:
    unusual = {
        "ALiBi": attention.alibi_slopes is not None,
        "attention sinks": attention.sinks is not None,
        "soft-capped attention": bool(attention.logits_soft_cap),
        "attention that is not causal": attention.attn_type != "decoder",
    }
    for what, found in unusual.items():
        if found:
            raise refusal(f"a model with {what}")
