"""Where the pool's loader attaches to vLLM."""

from vllm_cc.engine.seam import Feature, Seam

_POOL = "a context pool in the default loader"
_BEFORE_PROFILING = "a loader hook that runs before memory profiling"

FIND_WEIGHTS = Seam(
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader._prepare_weights",
    "check the shards that it finds",
    _POOL,
    "self model_name_or_path subfolder revision fall_back_to_pt allow_patterns_overrides",
)
READ_WEIGHTS = Seam(
    "vllm.model_executor.model_loader.default_loader:DefaultModelLoader._get_weights_iterator",
    "take a tensor from the file that the index names",
    "a loader that follows the index for each tensor",
    "self source",
    "_prepare_weights",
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
    "be rid of them too in a model with no KV cache, which is not profiled",
    _BEFORE_PROFILING,
    "self",
)
IN_LOADER = (FIND_WEIGHTS, READ_WEIGHTS, PROFILE_MEMORY, PROFILE_RUN, CAPTURE_GRAPHS)
LOAD_SETTINGS = Seam(
    "vllm.config.load:LoadConfig",
    "choose our loader, and give stock's only the options that it knows",
    "a parallel loader of vLLM's own",
    fields="load_format model_loader_extra_config use_tqdm_on_load",
)

LOADER = Feature("the cc_pool loader", (*IN_LOADER, LOAD_SETTINGS))

# Only `make fit` and the tests check it.
MARK_QUANTIZING = Seam(
    "vllm.model_executor.layers.quantization.online.loading:_load_quantized",
    "tell a layer that is quantized as it loads",
    _POOL,
    mentions="quantizes_on_load",
)
ONLINE = Feature("leaving online quantization to stock", (MARK_QUANTIZING,), "it loads slowly")

FEATURES = (LOADER, ONLINE)
