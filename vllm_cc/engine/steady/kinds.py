"""Tells which steps launch the same kernels with the same arguments, and so can share a tape.

They have as many requests and drafts, and take the same branches of the sampler.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from vllm import SamplingParams

from vllm_cc.engine.graphs.media import has_media

if TYPE_CHECKING:
    from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput
    from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner

_MOST_LOGPROBS = 20
_NEEDS_HOST = 1
# The sampler reads these from the GPU, and branches on them only as `_branches` says.
_ON_GPU = (
    "temperature top_p top_k min_p seed logprobs presence_penalty frequency_penalty "
    "repetition_penalty"
)
# The runner never reads these while it decodes.
_ELSEWHERE = (
    "n stop stop_token_ids ignore_eos max_tokens flat_logprobs detokenize skip_special_tokens "
    "spaces_between_special_tokens include_stop_str_in_output output_kind stream_interval "
    "skip_clone output_text_buffer_length skip_reading_prefix_cache repetition_detection "
    "watermarking _watermarking_skipped _eos_token_id _all_stop_token_ids _stop_token_ids_set "
    "_detokenize_logprobs"
)


class Kind(NamedTuple):
    requests: int
    # Tokens of each request: one, and its drafts.
    query: int
    next_drafts: int
    # A bit for each of the sampler's branches that some request takes.
    branches: int
    logprobs: int


class Kinds:
    def __init__(self, runner: "GPUModelRunner") -> None:
        self._runner = runner
        self._of_row = np.full(runner.max_num_reqs, _NEEDS_HOST, np.int32)
        self._had_media = False
        # Any other option takes the ordinary path, so one that vLLM adds later does too.
        known, plain = {*_ON_GPU.split(), *_ELSEWHERE.split()}, SamplingParams()
        self._defaults = {n: getattr(plain, n) for n in plain.__struct_fields__ if n not in known}

    def note(self, added: Iterable["NewRequestData"]) -> None:
        """Once the runner has given them their rows."""
        for request in added:
            row = self._runner.req_states.req_id_to_index[request.req_id]
            branches = (self._needs_host(request), *self._branches(row))
            self._of_row[row] = sum(bool(taken) << bit for bit, taken in enumerate(branches))

    def of(self, step: "SchedulerOutput", batch: "BatchReqState", query: int | None) -> Kind | None:
        """None unless the step is steady. `query` is None if the requests' lengths differ."""
        # A model may clear an image's features in its next step's Python, which no tape holds.
        follows_media = self._had_media
        self._had_media = batch.has_prefill and has_media(self._runner, batch)
        if query is None or batch.has_prefill or step.scheduled_encoder_inputs or follows_media:
            return None
        rows, drafts = batch.idx_mapping_np, batch.num_draft_tokens_np
        if query != 1 if drafts is None else (drafts != query - 1).any():
            return None
        branches = int(np.bitwise_or.reduce(self._of_row[rows]))
        if branches & _NEEDS_HOST or step.has_structured_output_requests:
            return None
        logprobs = self._runner.sampler.sampling_states.max_num_logprobs(rows)
        next_drafts = 0 if step.skip_drafts else step.num_spec_tokens_to_schedule
        kind = Kind(len(rows), query, next_drafts, branches, logprobs)
        return kind if logprobs <= _MOST_LOGPROBS else None

    def _needs_host(self, request: "NewRequestData") -> bool:
        # Such a model's attention is told on the host, in each step, where the images are.
        if request.mm_features and self._runner.model_config.is_mm_prefix_lm:
            return True
        options = request.sampling_params
        return options is None or any(
            _is_set(getattr(options, name), default) for name, default in self._defaults.items()
        )

    def _branches(self, row: int) -> tuple[object, ...]:
        """The sampler takes each if it holds for any request of the batch."""
        sampler = self._runner.sampler
        states = sampler.sampling_states
        temperature = states.temperature.np[row]
        has_top_k, has_top_p = states.top_k.np[row] != states.vocab_size, states.top_p.np[row] != 1
        # A greedy or seeded request keeps the batch from FlashInfer's sampler.
        rules_out_fused = sampler.use_flashinfer and (temperature == 0 or states.seeds_set[row])
        return (
            sampler.needs_logits_processing[row],
            sampler.may_mask_logits[row],
            sampler.penalties_state.use_penalty[row],
            temperature not in (0, 1),
            states.min_p.np[row] != 0,
            has_top_k,
            has_top_p,
            has_top_p and not has_top_k,
            rules_out_fused,
        )


def _is_set(value: object, default: object) -> bool:
    """Only plain values are compared. An array, for one, can't say whether it is equal."""
    if isinstance(value, list | dict):
        return bool(value)
    return value is not None and not (isinstance(value, int | float | str) and value == default)
