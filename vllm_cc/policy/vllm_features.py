"""vLLM's features that need something that CC takes away."""

from collections.abc import Mapping

from vllm_cc.policy.engine_config import EngineConfig
from vllm_cc.policy.needs import Feature, Need, Outcome
from vllm_cc.policy.offload import OUR_SPEC
from vllm_cc.policy.settings import parse_bool, read_variable


def _has_connector(config: EngineConfig, name: str) -> bool:
    return config.kv_transfer_config is not None and config.kv_transfer_config.has_connector(name)


def _offloads_by_stock(config: EngineConfig, environ: Mapping[str, str]) -> bool:
    transfer = config.kv_transfer_config
    return (
        transfer is not None
        and transfer.has_connector("OffloadingConnector")
        and transfer.kv_connector_extra_config.get("spec_name") != OUR_SPEC
    )


def _is_set(environ: Mapping[str, str], name: str) -> bool:
    return bool(read_variable(environ, name, parse_bool))


def _has_peers(config: EngineConfig) -> bool:
    return config.parallel_config.tensor_parallel_size > 1


def _prefetches(config: EngineConfig) -> bool:
    offload = config.offload_config
    return offload.offload_backend != "uva" and offload.prefetch.offload_group_size > 0


def _maps_engram_tables(config: EngineConfig, environ: Mapping[str, str]) -> bool:
    engram = config.engram_config
    if engram is None or engram.disk_offload or not engram.cpu_offload:
        return False
    # Qwen4Exp stages its rows by itself, unless replicas share the table.
    return bool(engram.dp_shared_memory) or "Qwen4Exp" not in config.model_config.architecture


def _reads_peers_engram_tables(config: EngineConfig, environ: Mapping[str, str]) -> bool:
    engram, parallel = config.engram_config, config.parallel_config
    is_on_gpu = engram is not None and not engram.cpu_offload
    is_split = parallel.data_parallel_size > 1 and not parallel.enable_elastic_ep
    is_deepseek = config.model_config.architecture.startswith("DeepseekV41")
    return is_on_gpu and is_split and is_deepseek and not _has_peers(config)


def _forces_mnnvl(config: EngineConfig, environ: Mapping[str, str]) -> bool:
    fuses = config.compilation_config.pass_config.fuse_allreduce_rms
    wanted = fuses or _is_set(environ, "VLLM_ALLREDUCE_USE_FLASHINFER")
    forced = environ.get("VLLM_FLASHINFER_ALLREDUCE_BACKEND") == "mnnvl"
    return _has_peers(config) and bool(wanted) and forced


FEATURES = (
    Feature(
        "The model runner's inputs",
        Need.UVA,
        Outcome.REPAIRED,
        "They are mirrored on the GPU, and only what changed is uploaded.",
        "v1/worker/gpu/buffer_utils.py utils/torch_utils.py utils/platform_utils.py",
    ),
    Feature(
        "--cpu-offload-gb",
        Need.UVA,
        Outcome.FALLS_BACK,
        "The offloaded weights cross the bridge at every step, at about a fifth of the usual "
        "rate. Quantize the model, or use more GPUs.",
        "model_executor/offloader/uva.py model_executor/model_loader/utils.py",
        lambda config, _: config.offload_config.uva.cpu_offload_gb and not _prefetches(config),
    ),
    Feature(
        "Engram tables in host memory",
        Need.UVA,
        Outcome.REFUSED,
        """Keep them on the GPU with --engram-config '{"cpu_offload": false}'. With data """
        "parallelism under Protected PCIe, also pass --tensor-parallel-size 2 or more.",
        "models/deepseek_v41/common/engram.py models/hy_v4_flash/common/engram.py "
        "models/qwen4_exp/",
        _maps_engram_tables,
    ),
    Feature(
        "Engram tables split over data-parallel GPUs",
        Need.PEER_MEMORY,
        Outcome.REFUSED,
        "Pass --tensor-parallel-size 2 or more, and their rows travel by NCCL.",
        "models/deepseek_v41/common/engram.py",
        _reads_peers_engram_tables,
    ),
    Feature(
        "Engram peer groups",
        Need.HOST_REGISTRATION,
        Outcome.REFUSED,
        "Drop peer_group_size, and shard the tables with --tensor-parallel-size.",
        "distributed/engram_pool/",
        lambda config, _: config.engram_config and config.engram_config.peer_group_size,
    ),
    Feature(
        "--offload-group-size",
        Need.IS_PINNED,
        Outcome.REFUSED,
        "It asserts that its weights are pinned, which they never read as. Use --cpu-offload-gb.",
        "model_executor/offloader/prefetch.py",
        lambda config, _: _prefetches(config),
    ),
    Feature(
        "SimpleCPUOffloadConnector",
        Need.HOST_REGISTRATION,
        Outcome.REFUSED,
        "Use --kv-offloading-size, without VLLM_USE_SIMPLE_KV_OFFLOAD.",
        "utils/host_memory.py v1/simple_kv_offload/",
        lambda config, _: _has_connector(config, "SimpleCPUOffloadConnector"),
    ),
    Feature(
        "HiSparse",
        Need.HOST_REGISTRATION,
        Outcome.REFUSED,
        "Drop hisparse_config and HiSparseConnector, and use --kv-offloading-size.",
        "v1/hisparse/",
        lambda config, _: (
            config.attention_config.hisparse_config or _has_connector(config, "HiSparseConnector")
        ),
    ),
    Feature(
        "--kv-offloading-size",
        Need.HOST_REGISTRATION,
        Outcome.REPAIRED,
        "Its blocks cross in packed slices, through memory that is allocated as pinned.",
        "v1/kv_offload/cpu/",
    ),
    Feature(
        "Other specs of the offloading connector",
        Need.HOST_REGISTRATION,
        Outcome.FALLS_BACK,
        "Their blocks cross page by page, on the engine thread. Tiers on disk or on the network "
        "take users' KV data out of the guest, and may outlive the server.",
        "v1/kv_offload/cpu/",
        _offloads_by_stock,
    ),
    Feature(
        "--enable-sleep-mode",
        Need.HOST_REGISTRATION,
        Outcome.FALLS_BACK,
        "Level 1 keeps the weights in pageable memory, and they cross the bridge both ways, so "
        "sleeping and waking are slow.",
        "device_allocator/cumem.py",
        lambda config, _: config.model_config.enable_sleep_mode,
    ),
    Feature(
        "Encoder cache offload, shared multimodal tensors and sparse_disk weight updates",
        Need.HOST_REGISTRATION,
        Outcome.FALLS_BACK,
        "They copy from memory that is not registered.",
        "distributed/ec_transfer/ distributed/device_communicators/shm_tensor_arena.py "
        "distributed/weight_transfer/sparse_disk_engine.py",
    ),
    Feature(
        "--load-format ipc_cache",
        Need.HOST_REGISTRATION,
        Outcome.WARNED,
        "It fails if the cache holds weights in pinned host memory. Then use the default format.",
        "model_executor/model_loader/weight_cache/",
        lambda config, _: config.load_config.load_format == "ipc_cache",
    ),
    Feature(
        "sharded_rdt weight updates",
        Need.HOST_REGISTRATION,
        Outcome.WARNED,
        "They fail with staging_device=host. Keep it at gpu.",
        "distributed/weight_transfer/sharded_rdt_engine.py",
        lambda config, _: (
            config.weight_transfer_config and config.weight_transfer_config.backend == "sharded_rdt"
        ),
    ),
    Feature(
        "Timing in KV and encoder cache offload, EPLB and iteration logs",
        Need.EVENT_TIMING,
        Outcome.REPAIRED,
        "elapsed_time no longer raises. The times are only reported, and may be wrong.",
        "v1/kv_offload/cpu/ distributed/ec_transfer/ distributed/eplb/ "
        "v1/worker/iteration_timing.py",
    ),
    Feature(
        "Adaptive verification",
        Need.EVENT_TIMING,
        Outcome.REFUSED,
        "It would steer by times that may be wrong. Drop enable_adaptive_verification, and set "
        "num_speculative_tokens.",
        "v1/worker/gpu/async_utils.py",
        lambda config, _: (
            config.speculative_config and config.speculative_config.enable_adaptive_verification
        ),
    ),
    Feature(
        "Custom, symmetric-memory and FlashInfer all-reduce",
        Need.MULTICAST,
        Outcome.REPAIRED,
        "The plan turns symmetric memory off. The others do without multicast.",
        "distributed/device_communicators/custom_all_reduce.py "
        "distributed/device_communicators/symm_mem.py "
        "distributed/device_communicators/flashinfer_all_reduce.py",
    ),
    Feature(
        "All-reduce and pipeline transport by CUDA IPC",
        Need.PEER_MEMORY,
        Outcome.REPAIRED,
        "The plan leaves them to NCCL.",
        "distributed/device_communicators/custom_all_reduce.py distributed/pp_transport/",
    ),
    Feature(
        "Models' fused all-reduces, and the exchanges of sparse MLA and context parallelism",
        Need.PEER_MEMORY,
        Outcome.REPAIRED,
        "They heed none of vLLM's settings, so they are sent down their paths for NCCL.",
        "model_executor/layers/fused_allreduce_gemma_rms_norm.py v1/attention/ops/cp_common.py",
    ),
    Feature(
        "Uploads and multimodal inputs",
        Need.IS_PINNED,
        Outcome.FALLS_BACK,
        "What is pinned already is copied once more on the host.",
        "utils/torch_utils.py utils/flashinfer.py utils/gpu_sync_debug.py multimodal/inputs.py",
    ),
    Feature(
        "VLLM_FLASHINFER_ALLREDUCE_BACKEND=mnnvl",
        Need.MULTICAST,
        Outcome.REFUSED,
        "Unset it, or set it to trtllm.",
        "distributed/device_communicators/flashinfer_all_reduce.py",
        _forces_mnnvl,
    ),
    Feature(
        "--monokernel with tensor parallelism",
        Need.MULTICAST,
        Outcome.REFUSED,
        "Drop it, or decode_backend=latency_specialized, for the ordinary decode.",
        "models/*/specialized_decode/",
        lambda config, _: config.kernel_config.monokernel and _has_peers(config),
    ),
    Feature(
        "GLM-5.3-Flash's specialized decode",
        Need.MULTICAST,
        Outcome.REPAIRED,
        "It is on by default and fails to load, so decode_backend is set to stock.",
        "models/glm5next/nvidia/specialized_decode/",
    ),
    Feature(
        "Kimi K3's fused MoE tail",
        Need.MULTICAST,
        Outcome.REPAIRED,
        "It never asks whether there is multicast, so it is sent down its unfused path.",
        "models/kimi_k3/nvidia/ops/cute_dsl/latent_moe_tail/",
    ),
    Feature(
        "Other models' fused collectives, and direct context-parallel gathers",
        Need.MULTICAST,
        Outcome.FALLS_BACK,
        "They find no multicast, and use the ordinary collectives.",
        "models/beam/ models/inkling2/ models/muse_spark/ models/deepseek_v41/nvidia/ops/ "
        "models/minimax_m3/nvidia/ops/ models/common/ops/gemm_rs_ar.py "
        "model_executor/kernels/linear/cute_dsl/gemm_rs_ar.py v1/attention/ops/",
    ),
)
