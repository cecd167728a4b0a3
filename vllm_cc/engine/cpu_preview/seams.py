"""The names of vLLM's that the CPU preview replaces."""

from vllm_cc.engine.seam import Feature, Seam

_IN_THE_WHEEL = "CPU kernels in the CUDA wheel"
_NO_KERNEL = "do in plain torch what a missing kernel would"

PLAN_ATTENTION_ON_CPU = Seam(
    "vllm._cpu_ops:cpu_attn_get_scheduler_metadata", "skip a missing kernel", _IN_THE_WHEEL
)
STORE_KV = Seam("vllm._cpu_ops:cpu_attn_reshape_and_cache", _NO_KERNEL, _IN_THE_WHEEL)
ATTEND = Seam("vllm._cpu_ops:cpu_attention_with_kv_cache", _NO_KERNEL, _IN_THE_WHEEL)
EXPERTS = Seam(
    "vllm.model_executor.layers.fused_moe.experts.cpu_moe:CPUUnquantizedExperts",
    _NO_KERNEL,
    _IN_THE_WHEEL,
    fields="apply process_weights_after_loading",
)
COMMUNICATOR = Seam(
    "vllm.distributed.device_communicators.cpu_communicator:CpuCommunicator",
    "exchange rows between data-parallel engines that share their experts",
    "collectives of uneven sizes on the CPU",
    fields="all_gatherv reduce_scatterv",
)
SAMPLING_KERNEL = Seam(
    "vllm.v1.worker.gpu.sample.gumbel:_gumbel_sample_kernel",
    "run it fewer times, since Triton's interpreter is slow",
    _IN_THE_WHEEL,
)
TOP_K_BY_TRITON = Seam(
    "vllm.v1.sample.ops.topk_topp_sampler:HAS_TRITON",
    "take vLLM's torch version of a kernel that the interpreter can't run",
    _IN_THE_WHEEL,
)
BUFFERS_USE_UVA = Seam(
    "vllm.v1.worker.gpu.buffer_utils:is_uva_available",
    "keep host and device buffers apart on the CC path, as on a GPU",
    "a CPU platform that heeds VLLM_CONFIDENTIAL_COMPUTE",
)
_SETTINGS = {
    "CompilationConfig": "mode custom_ops",
    "KernelConfig": "enable_jit_warmup",
    "ParallelConfig": "worker_cls distributed_executor_backend",
    "CacheConfig": "kv_cache_memory_bytes",
    "SchedulerConfig": "async_scheduling",
}
SETTINGS = tuple(
    Seam(f"vllm.config:{name}", "set what a CPU can run", _IN_THE_WHEEL, fields=fields)
    for name, fields in _SETTINGS.items()
)

PREVIEW = Feature(
    "the CPU preview",
    (
        PLAN_ATTENTION_ON_CPU,
        STORE_KV,
        ATTEND,
        EXPERTS,
        COMMUNICATOR,
        SAMPLING_KERNEL,
        TOP_K_BY_TRITON,
        BUFFERS_USE_UVA,
        *SETTINGS,
    ),
)

FEATURES = (PREVIEW,)
