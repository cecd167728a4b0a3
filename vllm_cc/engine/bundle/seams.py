"""Where a bundle attaches to vLLM and FlashInfer."""

from vllm_cc.engine.graphs.seams import CAPTURE_ALL
from vllm_cc.engine.seam import Feature, Seam

FINISH_START = Seam(
    "vllm.v1.worker.worker_base:WorkerBase.compile_or_warm_up_model",
    "load the tuning before the graphs are captured, and count what was compiled",
    "a cache format of vLLM's own",
    "self",
)
IN_WORKER = Feature("a bundle's tuning", (FINISH_START,), "FlashInfer chooses untuned kernels")

_CHECK, _GUARDS = (
    "compare real weights' model with dummy ones'",
    "guards on a cached compiled model",
)
LOAD_WEIGHTS = Seam("vllm.v1.worker.worker_base:WorkerBase.load_model", _CHECK, _GUARDS, "self")
MODELS = Seam(
    "vllm.v1.worker.gpu_worker:Worker", _CHECK, _GUARDS, fields="get_model get_draft_model"
)
DUMMY_WEIGHTS = Feature(
    "a check of a bundle's dummy weights", (LOAD_WEIGHTS, MODELS), "warm with the real ones"
)

_CACHE = "vllm.model_executor.warmup.flashinfer_autotune_cache:"
_REPLAY = "a setting that loads FlashInfer's tuning, and tunes nothing"
USES_STORE = Seam(_CACHE + "use_flashinfer_autotune_v2", "see which form it has", _REPLAY, "runner")
TUNING_FILE = Seam(
    _CACHE + "resolve_rank_flashinfer_autotune_file", "find a rank's file", _REPLAY, "runner"
)
ATTACH_STORE = Seam("flashinfer:autotune_v2", "load one rank's tuning", _REPLAY, "mode")
TUNER = Seam(
    "flashinfer.autotuner:AutoTuner", "load a rank's file", _REPLAY, fields="get load_configs"
)
TUNING = Feature(
    IN_WORKER.name, (USES_STORE, TUNING_FILE, ATTACH_STORE, TUNER), IN_WORKER.without_it
)

INSPECT_APART = Seam(
    "vllm.model_executor.models.registry:_run_in_subprocess",
    "spare `vllm-cc warm` a round of imports for each model",
    "model facts that come with vLLM",
    "fn",
)
QUICK_FACTS = Feature("reading a model's facts in place", (INSPECT_APART,), "warming takes longer")

WARM_UP = Seam(
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager._warmup_for_capture",
    "leave out the run before a capture, where it does nothing lasting",
    "CUDA graphs that can be saved",
    "self forward_fn",
)
FEWER_WARM_UPS = Feature(
    "a bundle's notes on graphs", (FINISH_START, CAPTURE_ALL, WARM_UP), "capture takes longer"
)

FEATURES = (IN_WORKER, DUMMY_WEIGHTS, TUNING, QUICK_FACTS, FEWER_WARM_UPS)
