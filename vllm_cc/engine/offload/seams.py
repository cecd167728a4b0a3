"""Where KV offload's route and repairs attach to vLLM."""

from vllm_cc.engine.seam import Feature, Seam

_RUNNER = "vllm.v1.worker.gpu.model_runner:"
_OFFLOAD = "vllm.v1.kv_offload."
_PACKED_BLOCKS = "a CPU offloading worker that packs blocks, and registers no memory"

OVERWRITE_BLOCKS = Seam(
    _RUNNER + "GPUModelRunner.update_requests",
    "finish KV offload's stores of the blocks that it overwrites",
    "a flush of pending stores before new blocks are zeroed",
    "self scheduler_output",
    "new_block_ids_to_zero kv_cache_block_copies",
)

STORES_TO_FLUSH = Seam(
    "vllm.distributed.kv_transfer.kv_connector.v1.offloading.common:OffloadingConnectorMetadata",
    "see whether a step overwrites a block that is still being stored",
    OVERWRITE_BLOCKS.retired_by,
    fields="jobs_to_flush",
)
SEVERAL_CONNECTORS = Seam(
    "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector:MultiKVConnectorMetadata",
    "see such stores inside a MultiConnector too",
    OVERWRITE_BLOCKS.retired_by,
    fields="metadata",
)
EARLY_FLUSH = Feature(
    "finishing stores before an overwrite", (OVERWRITE_BLOCKS, STORES_TO_FLUSH, SEVERAL_CONNECTORS)
)

_HOST_CLOCK = "transfers that are timed by the host's clock"
STOCK_TRANSFER = Seam(
    _OFFLOAD + "cpu.gpu_worker:Transfer.__init__",
    "time a transfer on stock's route by the host's clock",
    _HOST_CLOCK,
    "self job_id stream start_event",
)
FINISHED_TRANSFERS = Seam(
    _OFFLOAD + "cpu.gpu_worker:SingleDirectionOffloadingHandler.get_finished",
    "give its pool the real events back",
    _HOST_CLOCK,
    "self",
    "start_event elapsed_time _event_pool",
)
HOST_TIMING = Feature(
    "timing stock's KV transfers by the host's clock",
    (STOCK_TRANSFER, FINISHED_TRANSFERS),
    without_it="a wrong event time may fail a transfer or end the server",
)

OFFLOAD_CONFIG = Seam(
    "vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector:build_offloading_config",
    "size the pool alike on every pipeline stage, and the tracker by the GPU's cache",
    "a CPU offloading spec that does both",
    "vllm_config kv_cache_config",
)
STAGE_SIZES = Seam(
    "vllm.v1.kv_cache_interface:KVCacheConfig",
    "find the pipeline stage with the largest blocks",
    OFFLOAD_CONFIG.retired_by,
    fields="pipeline_stages",
)
PIPELINED = Feature("KV offload with pipeline parallelism", (STAGE_SIZES,))

SAMPLE = Seam(
    _RUNNER + "GPUModelRunner.sample_tokens",
    "keep KV slices out of the way of its launches",
    "a driver whose copies hold up no launch",
    "self",
)
AWAIT_DEVICE = Seam(
    "vllm.v1.worker.worker_base:WorkerBase.synchronize_device",
    "end our transfers before a sleep unmaps the cache",
    _PACKED_BLOCKS,
    "self",
)
IN_OFFLOAD = (
    OFFLOAD_CONFIG,
    AWAIT_DEVICE,
    Seam(
        "vllm.config:CacheConfig",
        "tell whether a sliding window is offered more than once",
        "a connector that offers a window again on a hit in the GPU's cache",
        fields="prefix_cache_retention_interval",
    ),
    Seam(
        _OFFLOAD + "base:OffloadingWorker.submit_store",
        "our worker takes its place",
        _PACKED_BLOCKS,
        "self job_id device_ptrs dst_spec",
    ),
    Seam(
        _OFFLOAD + "base:OffloadingWorker.submit_load",
        "our worker takes its place",
        _PACKED_BLOCKS,
        "self job_id src_spec device_ptrs",
    ),
    Seam(
        _OFFLOAD + "pointer_utils:iter_pointer_groups",
        "match a job's blocks with its chunks",
        _PACKED_BLOCKS,
        "device_ptrs blocks_per_chunk",
    ),
    Seam(
        _OFFLOAD + "cpu.spec:CPUOffloadingSpec._uses_shared_region",
        "keep the pool out of /dev/shm",
        _PACKED_BLOCKS,
        "self",
    ),
    Seam(
        _OFFLOAD + "cpu.manager:CPUOffloadingManager.get_stats",
        "count skipped stores in bytes",
        "a counter of skipped bytes",
        "self",
        "stores_skipped_in_current_batch",
    ),
    Seam(
        _OFFLOAD + "cpu.manager:CPUOffloadingManager._record_accesses",
        "store a Mamba state or a sliding window when it is first seen",
        "a connector that offers a state again on a hit in the GPU's cache",
        "self keys counted",
        "counts",
    ),
)

ROUTE = Feature("kv-route", (*IN_OFFLOAD, SAMPLE), without_it="KV offload takes stock's route")

FEATURES = (EARLY_FLUSH, HOST_TIMING, ROUTE, PIPELINED)
