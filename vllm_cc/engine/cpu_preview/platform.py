from typing import TYPE_CHECKING

import torch
from vllm.platforms.cpu import CpuPlatform

from vllm_cc.errors import CcError
from vllm_cc.policy.offload import OUR_SPEC

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_DEFAULT_KV_CACHE_BYTES = 1 << 30


class PreviewPlatform(CpuPlatform):
    # Ray places workers by this resource. Start it with --num-gpus, which it does not check.
    ray_device_key = "GPU"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32]

    @classmethod
    def import_kernels(cls) -> None:
        """The CUDA wheel has none for a CPU."""

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """Those are tile sizes for triton-cpu, and the interpreter is faster without them."""

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        from vllm.config import CompilationMode

        _refuse_what_needs_kernels(vllm_config)
        parallel, scheduler = vllm_config.parallel_config, vllm_config.scheduler_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "vllm_cc.engine.cpu_preview.worker.PreviewWorker"
        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        if vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = _DEFAULT_KV_CACHE_BYTES
        # vLLM's CPU platform overrides these two. The preview is to behave as a GPU would.
        overlap, executor = scheduler.async_scheduling, parallel.distributed_executor_backend
        super().check_and_update_config(vllm_config)
        scheduler.async_scheduling, parallel.distributed_executor_backend = overlap, executor


def refusal(what: str) -> CcError:
    return CcError(
        f"the CPU preview (VLLM_CC_CPU=1) can't run {what}. It runs unquantized text "
        "generation models in float32, such as HuggingFaceTB/SmolLM2-135M-Instruct."
    )


def _moves_kv_by_stock(config: "VllmConfig") -> bool:
    if (transfer := config.kv_transfer_config) is None:
        return config.cache_config.kv_offloading_size is not None
    return bool(transfer.kv_connector_extra_config.get("spec_name") != OUR_SPEC)


def _refuse_what_needs_kernels(config: "VllmConfig") -> None:
    model = config.model_config
    if model is None:
        return
    unsupported = {
        f"{model.dtype}".removeprefix("torch."): model.dtype != torch.float32,
        "a quantized model": model.quantization is not None,
        "a quantized KV cache": config.cache_config.cache_dtype != "auto",
        "latent attention": model.use_mla,
        "a state-space model": model.is_hybrid or model.is_attention_free,
        "a multimodal model": model.is_multimodal_model,
        "an encoder-decoder or diffusion model": model.is_encoder_decoder or model.is_diffusion,
        "speculative decoding": config.speculative_config is not None,
        "a pooling model": model.runner_type == "pooling",
        "LoRA": config.lora_config is not None,
        "KV offload without our route, or KV transfer": _moves_kv_by_stock(config),
    }
    for what, found in unsupported.items():
        if found:
            raise refusal(what)
