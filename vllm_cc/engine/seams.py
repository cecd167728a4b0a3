"""Every name of vLLM's that we replace or lean on."""

from vllm_cc.engine.seam import Seam as Seam
from vllm_cc.engine.seam import require as require

_ARGS = "vllm.engine.arg_utils:EngineArgs."
_RUNNER = "vllm.v1.worker.gpu.model_runner:"
_BUFFERS = "vllm.v1.worker.gpu.buffer_utils:"
_STOCK_CC = "vllm.v1.conf_compute_utils:"
_METRICS = "vllm.entrypoints.serve.instrumentator.metrics:"
_FLAG_HOOK = "a hook for a plugin's flags and config"
_WORKER_HOOK = "a worker hook that runs before the model runner is built"
_PACKING = "packed, change-only uploads in buffer_utils"
_DEADLINE = "a deadline on downloads, and failures that are raised"
_METRICS_HOOK = "a stat logger plugin that can leave statistics off, and hear from workers"

ADD_FLAGS = Seam(_ARGS + "add_cli_args", "add our flags", _FLAG_HOOK, "parser")
READ_FLAGS = Seam(_ARGS + "from_cli_args", "read our flags", _FLAG_HOOK)
CREATE_CONFIG = Seam(_ARGS + "create_engine_config", "make the plan", _FLAG_HOOK, "self")
LOAD_YAML = Seam(
    "vllm.utils.argparse_utils:FlexibleArgumentParser.load_config_file",
    "keep `cc-aware: false` and `cc-mode: on`, which it would drop or mangle",
    "a YAML reader that knows the subcommand's flags",
    "self file_path",
)
MERGE_YAML = Seam(
    "vllm.utils.argparse_utils:FlexibleArgumentParser._pull_args_from_config",
    "keep `async-scheduling: false` when a plan is asked for",
    LOAD_YAML.retired_by,
    "self args",
)
START_EXECUTOR = Seam(
    "vllm.v1.executor.abstract:Executor.__init__",
    "confirm that every worker applied the plan",
    _WORKER_HOOK,
    "self vllm_config",
)
START_WORKER = Seam(
    "vllm.v1.worker.worker_base:WorkerWrapperBase.init_device",
    "apply the plan, leaving worker_cls and worker_extension_cls to the user",
    _WORKER_HOOK,
    "self",
)
ALWAYS = (ADD_FLAGS, READ_FLAGS, CREATE_CONFIG, LOAD_YAML, MERGE_YAML, START_EXECUTOR, START_WORKER)

METRICS_ROUTE = Seam(_METRICS + "attach_router", "ask workers at a scrape", _METRICS_HOOK, "app")
METRICS_REGISTRY = Seam(_METRICS + "get_prometheus_registry", "add our series", _METRICS_HOOK)
CALL_ENGINE = Seam(
    "vllm.v1.engine.core_client:AsyncMPClient._call_utility_async",
    "ask each data-parallel engine, not only the first",
    _METRICS_HOOK,
    "self method args engine",
)
IN_FRONTEND = (METRICS_ROUTE, METRICS_REGISTRY, CALL_ENGINE)

NEW_RUNNER = Seam(
    _RUNNER + "GPUModelRunner.__init__",
    "give the runner our decode path",
    _WORKER_HOOK,
    "self vllm_config device",
    "install_conf_compute_copy_patches",
)
EXECUTE = Seam(
    _RUNNER + "GPUModelRunner.execute_model",
    "hold a step's uploads",
    _PACKING,
    "self scheduler_output intermediate_tensors dummy_run",
    "add_requests prepare_inputs",
)
PREPARE_INPUTS = Seam(
    _RUNNER + "GPUModelRunner.prepare_inputs",
    "send them before a kernel reads one",
    _PACKING,
    "self scheduler_output batch_req_state batch_desc",
    "async_tensor_h2d",
)
UPLOAD_INDICES = Seam(
    _RUNNER + "async_tensor_h2d", "upload the batch's indices", _PACKING, "data device dtype out"
)
NEW_HOST_ARRAY = Seam(
    _BUFFERS + "UvaBackedTensor.__init__", "mirror it on the GPU", _PACKING, "self", "np gpu"
)
UPLOAD_HOST_ARRAY = Seam(
    _BUFFERS + "UvaBackedTensor.copy_to_uva", "upload what changed", _PACKING, "self n"
)
NEW_ROW_TENSOR = Seam(
    _BUFFERS + "StagedWriteTensor.__init__", "pack its writes", _PACKING, "self", "gpu"
)
WRITE_ROWS = Seam(
    _BUFFERS + "StagedWriteTensor.apply_write",
    "read its staged writes",
    _PACKING,
    "self",
    "_staged_write_indices _staged_write_starts _staged_write_cu_lens _staged_chunks "
    "clear_staged_writes",
)
WRITE_GROUPS = Seam(
    _BUFFERS + "FusedStagedWriter.apply", "pack each group's writes", _PACKING, "self tensors"
)
WAKE_UP = Seam(
    "vllm.v1.worker.gpu_worker:Worker.wake_up", "upload again what sleep lost", _PACKING, "self"
)
NEW_OUTPUT = Seam(
    "vllm.v1.worker.gpu.async_utils:AsyncOutput.__init__",
    "download the outputs together",
    "one packed download in AsyncOutput",
    "self model_runner_output sampler_output num_sampled_tokens main_stream copy_stream",
    "async_copy_to_np to_cpu_nonblocking copy_event",
)
READ_OUTPUT = Seam(
    "vllm.v1.worker.gpu.async_utils:AsyncOutput.get_output",
    "wait for that download",
    "one packed download in AsyncOutput",
    "self",
    "copy_event synchronize",
)
STOCK_STAGING = Seam(
    _RUNNER + "install_conf_compute_copy_patches",
    "leave it out of a variant",
    "nothing: only the variants need it",
)
_TIMING = "a torch.Event under CC whose elapsed_time works"
PLAIN_EVENT = Seam(_STOCK_CC + "_orig_event_cls", "time plain twins of stock's events", _TIMING)
EVENT_TARGET = Seam(_STOCK_CC + "_record_target", "record a twin on its stream", _TIMING, "stream")
STOCK_DRAIN = Seam(_STOCK_CC + "_d2h_executor", "put stock's downloads on our drain", _DEADLINE)
STOCK_DOWNLOAD = Seam(
    _STOCK_CC + "_d2h", "it submits to that executor", _DEADLINE, mentions="_d2h_executor submit"
)
CHOOSE_GRAPHS = Seam(
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager._init_candidates",
    "capture mixed batches whole, beside the decode graphs",
    "a cudagraph_mode that is FULL for both, as separate routines",
    "self",
    "cudagraph_mode decode_mode mixed_mode separate_routine",
)
TARGET_GRAPHS = Seam(
    "vllm.v1.worker.gpu.cudagraph_utils:ModelCudaGraphManager",
    "tell the target model's graphs from a draft's",
    CHOOSE_GRAPHS.retired_by,
)
OVERWRITE_BLOCKS = Seam(
    _RUNNER + "GPUModelRunner.update_requests",
    "finish KV offload's stores of the blocks that it overwrites",
    "a flush of pending stores before new blocks are zeroed",
    "self scheduler_output",
    "new_block_ids_to_zero kv_cache_block_copies",
)
STOP_RUNNER = Seam(_RUNNER + "GPUModelRunner.shutdown", "stop the drain", _DEADLINE, "self")
IN_WORKER = (
    NEW_RUNNER,
    EXECUTE,
    PREPARE_INPUTS,
    UPLOAD_INDICES,
    NEW_HOST_ARRAY,
    UPLOAD_HOST_ARRAY,
    NEW_ROW_TENSOR,
    WRITE_ROWS,
    WRITE_GROUPS,
    WAKE_UP,
    NEW_OUTPUT,
    READ_OUTPUT,
    STOCK_STAGING,
    PLAIN_EVENT,
    EVENT_TARGET,
    STOCK_DRAIN,
    STOCK_DOWNLOAD,
    CHOOSE_GRAPHS,
    TARGET_GRAPHS,
    OVERWRITE_BLOCKS,
    STOP_RUNNER,
)

# Only once the model has imported it: its module reads the engine's config while it is imported.
PLAN_ATTENTION = Seam(
    "vllm.v1.attention.backends.flash_attn:FlashAttentionMetadataBuilder.build",
    "fix the number of splits in graphs that are wider than vLLM's",
    "wider mixed graphs by default, with no more scratch memory",
    "self common_prefix_len common_attn_metadata",
    "max_cudagraph_size max_num_splits num_actual_tokens",
)

WATCH_ACTORS = Seam(
    "vllm.v1.engine.utils:CoreEngineActorManager.monitor_engine_liveness",
    "stop the server when an engine under Ray has raised",
    "a monitor that catches RayTaskError as well as RayActorError",
    "self",
    "failed_proc_name",
)
SERVE_HTTP = Seam(
    "vllm.entrypoints.launchers.api_server.entry:serve_http",
    "exit with an error when the engine has died, and wait for no request after it has gone",
    "an exit status other than 0 after the engine's death, and a bounded wait for connections",
    "app",
)
FAIL_REQUESTS = Seam(
    "vllm.v1.engine.output_processor:OutputProcessor.propagate_error",
    "end the requests that came while the engine was leaving",
    "an AsyncLLM.shutdown that ends them",
    "self e",
)
WATCH_SERVERS = Seam(
    "vllm.entrypoints.cli.serve:wait_for_completion_or_failure",
    "stop the engines before several API servers, and put off SIGKILL",
    "API servers that honour --shutdown-timeout",
    "api_server_manager engine_manager coordinator",
)
_SOFT_STOP = "time to tear down after --shutdown-timeout, and an engine that heeds SIGTERM at once"
STOP_ENGINES = Seam("vllm.v1.engine.utils:shutdown", "put off SIGKILL", _SOFT_STOP, "procs timeout")
HEED_SHUTDOWN = Seam(
    "vllm.v1.engine.core:EngineCoreProc._handle_shutdown",
    "abort the requests that outlast --shutdown-timeout",
    _SOFT_STOP,
    "self",
    "shutdown_state shutdown_timeout RUNNING REQUESTED",
)
DUMP_STEP = Seam(
    "vllm.v1.engine.core:dump_engine_exception",
    "keep requests out of the log when a step fails",
    "a dump with no stop strings, schemas or draft tokens",
    "config scheduler_output",
)
IN_SERVER = (
    WATCH_ACTORS,
    SERVE_HTTP,
    FAIL_REQUESTS,
    WATCH_SERVERS,
    STOP_ENGINES,
    HEED_SHUTDOWN,
    DUMP_STEP,
)

MEETING_STORE = Seam(
    "torch.distributed.distributed_c10d:_get_default_store",
    "have the workers compare notes before they load weights",
    "a call from the engine to its workers between init_device and load_model",
)
WITH_PEERS = (MEETING_STORE,)

KIMI_TOPOLOGY = Seam(
    "vllm.models.kimi_k3.nvidia.latent_moe_runner:get_symmetric_memory_topology",
    "keep Kimi K3 off a fused kernel that needs multicast",
    "a check for multicast before that kernel is chosen",
    "group",
)
IN_MODELS = (KIMI_TOPOLOGY, PLAN_ATTENTION)

_POOL = "a context pool in the default loader"
_BEFORE_PROFILING = "a loader hook that runs before memory profiling"
FIND_WEIGHTS = Seam(
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader._prepare_weights",
    "check the shards that it finds",
    _POOL,
    "self model_name_or_path subfolder revision fall_back_to_pt allow_patterns_overrides",
)
PROFILE_MEMORY = Seam(
    "vllm.v1.worker.gpu_worker:Worker.determine_available_memory",
    "be rid of the pool's contexts before it measures",
    _BEFORE_PROFILING,
    "self",
    "profile_run",
)
PROFILE_RUN = Seam(
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.profile_run",
    "let the teardown go on during that forward pass",
    _BEFORE_PROFILING,
    "self",
)
CAPTURE_GRAPHS = Seam(
    "vllm.v1.worker.worker_base:WorkerBase.compile_or_warm_up_model",
    "likewise for a model with no KV cache, which is not profiled",
    _BEFORE_PROFILING,
    "self",
)
IN_LOADER = (FIND_WEIGHTS, PROFILE_MEMORY, PROFILE_RUN, CAPTURE_GRAPHS)

_OFFLOAD = "vllm.v1.kv_offload."
_PACKED_BLOCKS = "a CPU offloading worker that packs blocks, and registers no memory"
OFFLOAD_CONFIG = Seam(
    "vllm.distributed.kv_transfer.kv_connector.v1.offloading_connector:build_offloading_config",
    "size the pool alike on every pipeline stage, and the tracker by the GPU's cache",
    "a CPU offloading spec that does both",
    "vllm_config kv_cache_config",
)
IN_OFFLOAD = (
    OFFLOAD_CONFIG,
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
        "store a Mamba state when it is first seen",
        "a connector that offers a state again on a hit in the GPU's cache",
        "self keys counted",
        "counts",
    ),
)

SEAMS = (
    ALWAYS + IN_FRONTEND + IN_WORKER + IN_SERVER + WITH_PEERS + IN_MODELS + IN_LOADER + IN_OFFLOAD
)
