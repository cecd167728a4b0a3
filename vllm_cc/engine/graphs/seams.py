"""Where our choice of CUDA graphs attaches to vLLM."""

from vllm_cc.engine.proving import seams as proving
from vllm_cc.engine.seam import Feature, Seam

MISFIT = "this vLLM has changed"
_RUNNER = "vllm.v1.worker.gpu.model_runner:GPUModelRunner."

CHOOSE_GRAPHS = Seam(
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager._init_candidates",
    "capture mixed batches whole, beside the decode graphs",
    "a cudagraph_mode that is FULL for both, as separate routines",
    "self",
    "cudagraph_mode decode_mode mixed_mode separate_routine max_num_reqs "
    "prefill_cudagraph_capture_token_sizes _candidates _decode_descs _capture_descs",
)
CAPTURE_ALL = Seam(
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.capture",
    "try a graph before it is captured, and capture stock's after a failed proof",
    CHOOSE_GRAPHS.retired_by,
    "self create_forward_fn",
    "_capture_descs graphs",
)
PAUSE_COLLECTOR = Seam(
    "vllm.utils.gc_utils:freeze_gc_for_cudagraph_capture",
    "capture stock's graphs after a failed proof as safely as vLLM does",
    CHOOSE_GRAPHS.retired_by,
)
DISPATCH = Seam(
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager.dispatch",
    "give a step the smallest of our graphs that holds it, and record only whole graphs on a tape",
    CHOOSE_GRAPHS.retired_by,
    "self num_reqs num_tokens uniform_token_count",
)
GATHER_BATCH = Seam(
    _RUNNER + "gather_batch_req_state",
    "see a step's requests, once the runner has done its bookkeeping",
    CHOOSE_GRAPHS.retired_by,
    "self scheduler_output dummy_run",
)
PLAN_DUMMY = Seam(
    _RUNNER + "prepare_dummy_attn",
    "plan an idle engine's step for the graph that its busy peers take",
    CHOOSE_GRAPHS.retired_by,
    "self input_batch",
)
IDLE_STEP = Seam(
    _RUNNER + "_dummy_run",
    "prove our graphs while a data-parallel engine is idle",
    CHOOSE_GRAPHS.retired_by,
    "self num_tokens",
    "set_disabled",
)
BATCH_ROWS = Seam(
    "vllm.v1.worker.gpu.model_runner:BatchReqState",
    "tell prompts from decodes",
    CHOOSE_GRAPHS.retired_by,
    fields="req_ids idx_mapping_np num_scheduled_tokens is_prefilling_np prefill_runs_as_decode_np",
)
SAMPLE_STATES = Seam(
    _RUNNER + "sample",
    "read the hidden states that the proof compares",
    CHOOSE_GRAPHS.retired_by,
    "self hidden_states input_batch",
)
TARGET_GRAPHS = Seam(
    "vllm.v1.worker.gpu.cudagraph_utils:ModelCudaGraphManager",
    "tell the target model's graphs from a draft's",
    CHOOSE_GRAPHS.retired_by,
)

LONGEST_QUERY = Seam(
    "vllm.v1.worker.gpu.input_batch:InputBatch",
    "plan a replay's attention as it was planned at capture",
    CHOOSE_GRAPHS.retired_by,
    fields="max_query_len",
)
ANY_BUILDER = Seam(
    "vllm.v1.attention.backend:AttentionMetadataBuilder",
    "ask which batches a back end allows in a graph",
    CHOOSE_GRAPHS.retired_by,
    fields="get_cudagraph_support reorder_batch_threshold",
)
BREAKABLE_BY_DEFAULT = Seam(
    "vllm.config:VllmConfig._uses_breakable_cudagraph_by_default",
    "tell the models that were written for graphs of their whole forward pass",
    "models declaring whether their forward pass keeps state on the host",
    "self",
)

_STOCKS = "stock's graphs are used"
MIXED = Feature(
    "our graphs",
    (
        *(CHOOSE_GRAPHS, CAPTURE_ALL, DISPATCH, GATHER_BATCH, BATCH_ROWS, SAMPLE_STATES),
        *(TARGET_GRAPHS, LONGEST_QUERY, ANY_BUILDER, PAUSE_COLLECTOR, BREAKABLE_BY_DEFAULT),
        *(PLAN_DUMMY, IDLE_STEP, *proving.ALL),
    ),
    _STOCKS,
)

_SETTINGS = {
    "VllmConfig": "speculative_config lora_config kv_transfer_config ec_transfer_config "
    "aux_output_config offload_config watermark_config observability_config",
    "ModelConfig": "is_moe is_mm_prefix_lm is_hybrid is_diffusion is_encoder_decoder use_mla "
    "enforce_eager logits_processors enable_prompt_embeds enable_trace_replay return_sampling_mask "
    "rswa_window hf_text_config quantization",
    "ParallelConfig": "data_parallel_size pipeline_parallel_size use_ubatching "
    "decode_context_parallel_size prefill_context_parallel_size enable_eplb "
    "enable_batch_sharded_sampling distributed_executor_backend data_parallel_rank "
    "all2all_backend enable_elastic_ep enable_fault_tolerance",
    "SpeculativeConfig": "method uses_dynamic_speculative_decoding enable_adaptive_verification",
    "CompilationConfig": "cudagraph_mode prefill_cudagraph_capture_token_sizes",
    "KernelConfig": "monokernel",
    "AttentionConfig": "backend",
    "CacheConfig": "kv_sharing_fast_prefill kv_cache_memory_bytes cache_dtype",
    "ObservabilityConfig": "cudagraph_metrics",
}
ELIGIBILITY = Feature(
    "our graphs",
    tuple(
        Seam(
            f"vllm.config:{name}",
            "tell whether these settings allow our graphs",
            CHOOSE_GRAPHS.retired_by,
            fields=fields,
        )
        for name, fields in _SETTINGS.items()
    ),
    _STOCKS,
)

# The rest are checked only once the model has imported them: a back end's module reads the
# engine's config while it is imported.
FLASH_BUILDER = Seam(
    "vllm.v1.attention.backends.flash_attn:FlashAttentionMetadataBuilder",
    "tell FlashAttention from its subclasses",
    CHOOSE_GRAPHS.retired_by,
)
PLAN_ATTENTION = Seam(
    "vllm.v1.attention.backends.flash_attn:FlashAttentionMetadataBuilder.build",
    "fix the number of splits in graphs that are wider than vLLM's",
    "wider mixed graphs by default, with no more scratch memory",
    "self common_prefix_len common_attn_metadata",
    "max_cudagraph_size max_num_splits num_actual_tokens",
)
WIDE = Feature("wide-graphs", (FLASH_BUILDER, PLAN_ATTENTION), "graphs keep vLLM's sizes")

# Only a name, since its module can't be imported without a GPU.
LATENT_BUILDER = "vllm.v1.attention.backends.mla.flashattn_mla:FlashAttnMLAMetadataBuilder"
LATENT_PLAN = Seam(
    "vllm.model_executor.layers.attention.mla_attention:MLACommonMetadataBuilder._build_decode",
    "plan for the longest query that the graph can have",
    "FLASH_ATTN_MLA declaring its graphs good for any batch of short queries",
    "self block_table_tensor seq_lens_device max_seq_len query_start_loc_cpu",
)
LATENT = Feature("mixed graphs for MLA", (LATENT_PLAN,), _STOCKS)

_GDN = "vllm.v1.attention.backends.gdn_attn:GDNAttentionMetadata"
_MAMBA = "vllm.model_executor.layers.mamba."
_PAD, _GDN_WHOLE = "give GDN metadata of a fixed shape", "GDN padding its own metadata for prompts"
GDN_BUILDER = Seam(_GDN + "Builder", _PAD, _GDN_WHOLE)
GDN_BUILD = Seam(
    _GDN + "Builder.build",
    _PAD,
    _GDN_WHOLE,
    "self common_prefix_len common_attn_metadata num_accepted_tokens",
    "gdn_prefill_backend checkpoint_builder use_replayssm",
)
GDN_BUILD_FOR_CAPTURE = Seam(
    _GDN + "Builder.build_for_cudagraph_capture",
    _PAD,
    _GDN_WHOLE,
    "self common_attn_metadata",
    "decode_cudagraph_max_bs",
)
GDN_REGROUP = Seam(
    _GDN + "Builder.update_block_table",
    _PAD,
    _GDN_WHOLE,
    "self metadata blk_table slot_mapping",
    "mamba_aligned_state_indices",
)
GDN_METADATA = Seam(
    _GDN, _PAD, _GDN_WHOLE, fields="spec_token_indx non_spec_token_indx chunk_indices checkpoint"
)
GDN_CORE = Seam(
    _MAMBA + "gdn.qwen_gdn_linear_attn:QwenGatedDeltaNetAttention._forward_core",
    "the padding is made for these kernels",
    _GDN_WHOLE,
    "self mixed_qkv b a core_attn_out",
    "index_select index_copy_ gdn_prefill_conv causal_conv1d_update scatter_states "
    "fused_sigmoid_gating_delta_rule_update _forward_triton_prefill_with_checkpoints",
)
GDN_CHECKPOINTS = Seam(
    _MAMBA + "checkpoint:compute_mamba_prefill_checkpoints",
    "store the states that the scheduler's prefix cache counts on",
    _GDN_WHOLE,
    "seq_lens query_lens hash_block_size mamba_block_size checkpoint_alignment "
    "cache_hit_alignment_tokens num_hash_lookahead_tokens",
)
GDN_CHECKPOINT = Seam(
    _MAMBA + "checkpoint:MambaPrefillCheckpointMetadata",
    GDN_CHECKPOINTS.reason,
    _GDN_WHOLE,
    "checkpoint_offsets state_indices",
)
GDN = Feature(
    "mixed graphs for GDN",
    (
        *(GDN_BUILDER, GDN_BUILD, GDN_BUILD_FOR_CAPTURE, GDN_REGROUP, GDN_METADATA, GDN_CORE),
        *(GDN_CHECKPOINTS, GDN_CHECKPOINT),
    ),
    _STOCKS,
)

# Only `make fit` and the tests check these. A worker asks the objects that it has for the names.
SIGNS = Feature(
    "the signs of what a whole graph would get wrong",
    (
        Seam(
            "vllm.model_executor.models.qwen3_vl:"
            "Qwen3VLForConditionalGeneration._get_deepstack_input_embeds",
            "tell a model with DeepStack",
            BREAKABLE_BY_DEFAULT.retired_by,
            mentions="deepstack_num_level",
        ),
        Seam(
            "vllm.v1.attention.backends.mla.indexer:DeepseekV32IndexerMetadataBuilder.build",
            "tell a builder that splits prompts off by a threshold of its own",
            CHOOSE_GRAPHS.retired_by,
            mentions="decode_threshold",
        ),
    ),
    _STOCKS,
)

FEATURES = (MIXED, ELIGIBILITY, WIDE, LATENT, GDN, SIGNS)


def changed(feature: Feature) -> str | None:
    """A reason for the plan, if one of the feature's seams has moved."""
    return (misfit := feature.misfit()) and f"{MISFIT} {misfit}"
