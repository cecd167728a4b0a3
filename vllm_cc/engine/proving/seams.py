"""What made-up requests need of vLLM. The features that make them list these."""

from vllm_cc.engine.seam import Feature, Seam

_WHY = "make up batches for a proof"
_RETIRED_BY = "a way to run made-up requests through the model runner"

STEP = Seam(
    "vllm.v1.core.sched.output:SchedulerOutput",
    "make up the steps that are recorded and proved",
    _RETIRED_BY,
    fields="make_empty num_scheduled_tokens total_num_scheduled_tokens finished_req_ids "
    "scheduled_spec_decode_tokens num_spec_tokens_to_schedule skip_drafts "
    "scheduled_encoder_inputs has_structured_output_requests",
)
CAPTURE = Seam(
    "vllm.v1.worker.gpu.model_runner:GPUModelRunner.capture_model",
    "run a proof once vLLM's graphs exist",
    _RETIRED_BY,
    "self profile_only",
)
BLOCKS_NEEDED = Seam(
    "vllm.v1.worker.gpu.warmup:_warmup_block_counter", _WHY, _RETIRED_BY, "model_runner"
)
BLOCKS_THERE = Seam(
    "vllm.v1.worker.extensible_kv_cache:num_committable_kv_blocks", _WHY, _RETIRED_BY, "runner"
)
COMMIT_BLOCKS = Seam(
    "vllm.v1.worker.extensible_kv_cache:ensure_kv_cache_blocks",
    _WHY,
    _RETIRED_BY,
    "runner num_blocks",
)

ALL = (STEP, CAPTURE, BLOCKS_NEEDED, BLOCKS_THERE, COMMIT_BLOCKS)
FEATURES: tuple[Feature, ...] = ()
