"""Where `catch-up` attaches to the API server's handling of the engine's outputs."""

from vllm_cc.engine.seam import Feature, Seam

_SELF_PACED = "an output handler that batches by its backlog, and lets new requests in"

NEXT_OUTPUTS = Seam(
    "vllm.v1.engine.core_client:AsyncMPClient.get_output_async",
    "give new requests their turns before the next batch of outputs",
    _SELF_PACED,
    "self",
    "outputs_queue",
)
SLICE_SIZE = Seam(
    "vllm.v1.engine.async_llm:AsyncLLM._run_output_handler",
    "keep it from waking the streams in the middle of a backlog",
    _SELF_PACED,
    "self",
    "VLLM_V1_OUTPUT_PROC_CHUNK_SIZE",
)
# What the client of a vLLM with our patch for this has.
SIGN_OF_PATCH = "has_output_backlog"
CATCH_UP = Feature("catch-up", (NEXT_OUTPUTS, SLICE_SIZE), "first tokens may be slow under load")

TOKEN_TEXTS = Seam(
    "vllm.v1.engine.logprobs:convert_ids_list_to_tokens",
    "remember the text of each token in the logprobs",
    "a cache of single tokens' texts",
    "tokenizer token_ids",
)
REMEMBERED_TEXTS = Feature(
    "its cache of tokens' texts", (TOKEN_TEXTS,), "logprobs cost the API server more"
)

FEATURES = (CATCH_UP, REMEMBERED_TEXTS)
