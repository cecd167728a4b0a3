"""Where whole steps attach to vLLM, and what their recording relies on."""

from vllm_cc.engine.graphs.seams import DISPATCH as DISPATCH
from vllm_cc.engine.graphs.seams import GATHER_BATCH as GATHER_BATCH
from vllm_cc.engine.proving import seams as proving
from vllm_cc.engine.seam import Feature, Seam

_GPU = "vllm.v1.worker.gpu."
_RUNNER = _GPU + "model_runner:GPUModelRunner."
_WHOLE = "a model runner that captures a decode step from its inputs to its drafts"

BATCH = Seam(
    _GPU + "model_runner:BatchReqState",
    "tell a steady step",
    _WHOLE,
    fields="req_ids idx_mapping_np has_prefill is_prefilling_np num_draft_tokens_np",
)
SAMPLE = Seam(
    _RUNNER + "sample_tokens",
    "record it, and repeat what it tells the connector and the drafts' handler",
    _WHOLE,
    "self grammar_output",
    "kv_connector transfer_results_taker post_forward kv_connector_output finalize_step "
    "set_draft_tokens execute_model_state",
)
SHORTEN = Seam(
    _RUNNER + "update_max_model_len", "forget tapes that hold the old length", _WHOLE, "self"
)
REPLAY_GRAPH = Seam(
    _GPU + "cudagraph_utils:CudaGraphManager.run_fullgraph",
    "put vLLM's graphs on the tape",
    _WHOLE,
    "self desc",
    "graphs replay",
)
DIRTY_ROWS = Seam(
    _GPU + "block_table:BlockTables.get_dummy_block_tables",
    "clear the rows that a larger batch left",
    _WHOLE,
    "self num_reqs",
    "_num_dirty_rows zero_",
)
FUSED_SAMPLER = Seam(
    _GPU + "sample.sampler:flashinfer_sample",
    "call it at each replay, since it takes its random state from the host",
    _WHOLE,
    "logits k p",
)
COLLECTIVES = Seam(
    "vllm.distributed.parallel_state:GroupCoordinator",
    "call collectives at each replay, so that ranks need not record alike",
    _WHOLE,
    fields="device_communicator",
)
DRAFTER = Seam(
    _GPU + "spec_decode.autoregressive.speculator:AutoRegressiveSpeculator",
    "its kind keeps its state on the GPU",
    _WHOLE,
)

WHOLE_STEPS = Feature(
    "whole-steps",
    (
        GATHER_BATCH,
        BATCH,
        SAMPLE,
        SHORTEN,
        REPLAY_GRAPH,
        DISPATCH,
        DIRTY_ROWS,
        FUSED_SAMPLER,
        COLLECTIVES,
        DRAFTER,
        *proving.ALL,
    ),
    without_it="only the forward pass is a graph",
)

# Only `make fit` and the tests check it, since importing FlashInfer's back end takes seconds.
NATIVE_DECODE = Seam(
    "vllm.v1.attention.backends.flashinfer:FlashInferMetadataBuilder.build",
    "tell when FlashInfer plans each decode on the host",
    _WHOLE,
    mentions="use_trtllm_decode_attention",
)
REMEDY = Feature("the remedy for FlashInfer's decode", (NATIVE_DECODE,), "its proof fails")

FEATURES = (WHOLE_STEPS, REMEDY)
