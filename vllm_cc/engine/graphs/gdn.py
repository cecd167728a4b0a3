"""Gives GDN's layers metadata at fixed addresses, so that a graph can hold their prompts too.

vLLM's layers and kernels run as they do for any step with drafts and prompts. Only the metadata is
ours: the host's part crosses in the step's packet, and a few launches add what only the GPU knows.
"""

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import numpy as np
import torch

from vllm_cc.bridge.packet import WORD
from vllm_cc.bridge.uploads import Uploader
from vllm_cc.engine.graphs import seams
from vllm_cc.engine.graphs.gdn_plan import Rows, Shape, plan
from vllm_cc.engine.runner import RunnerHooks

if TYPE_CHECKING:
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.attention.backends.gdn_attn import (
        GDNAttentionMetadata,
        GDNAttentionMetadataBuilder,
    )
    from vllm.v1.worker.gpu.model_runner import BatchReqState, GPUModelRunner

NO_ROWS = Rows(np.zeros(0, np.int32), np.zeros(0, np.int32), np.zeros(0, bool))


def rows_of(runner: "GPUModelRunner", batch: "BatchReqState") -> Rows:
    """As vLLM has it, a prompt's last token alone is a decode, since drafts may follow it."""
    prefills, tokens = batch.is_prefilling_np, batch.num_scheduled_tokens
    if batch.prefill_runs_as_decode_np is not None:
        prefills = prefills & ~batch.prefill_runs_as_decode_np
    computed = runner.req_states.num_computed_tokens_np[batch.idx_mapping_np]
    return Rows(tokens, computed, ~prefills & (tokens <= runner.decode_query_len))


class _Group:
    """One KV cache group's blocks for the step's rows."""

    def __init__(self, builder: "GDNAttentionMetadataBuilder", widest: Shape) -> None:
        self.builder = builder
        new = functools.partial(torch.zeros, dtype=torch.int32, device=builder.device)
        self.states = new(widest.decodes + widest.prompts, widest.query)
        self.checkpoints = new(widest.prompts)


class PaddedGdn:
    def __init__(
        self,
        hooks: RunnerHooks,
        uploader: Uploader,
        builders: Iterable["GDNAttentionMetadataBuilder"],
        widest: Shape,
    ) -> None:
        self._uploader, self._config = uploader, hooks.vllm_config
        self._groups = [_Group(builder, widest) for builder in builders]
        self._builder = first = self._groups[0].builder
        self._plan = torch.zeros(widest.layout.itemsize, dtype=torch.uint8, device=first.device)
        self._accepted = torch.ones(widest.decodes, dtype=torch.int32, device=first.device)
        self._views: dict[Shape, dict[str, torch.Tensor]] = {}
        # None while a step takes vLLM's own metadata.
        self._shape: Shape | None = None
        self._has_checkpoint = False
        for group in self._groups:
            for seam, wrapper in (
                (seams.GDN_BUILD, self._build),
                (seams.GDN_BUILD_FOR_CAPTURE, self._build_for_capture),
                (seams.GDN_REGROUP, self._regroup),
            ):
                hooks.around(seam.name, functools.partial(wrapper, group), of=group.builder)

    def begin(self, shape: Shape, rows: Rows) -> None:
        made = plan(shape, rows)
        self._shape, self._has_checkpoint = shape, self._add_checkpoints(made, rows)
        write = self._plan.data_ptr(), 0, made.nbytes // WORD
        self._uploader.write([self._plan], made.tobytes(), [write])

    def end(self) -> None:
        self._shape = None

    def _add_checkpoints(self, made: np.ndarray, rows: Rows) -> bool:
        """The states inside a prompt that the scheduler counts on for its prefix cache."""
        cache, prompts = self._config.cache_config, ~rows.decodes
        if not (self._makes_checkpoints() and prompts.any()):
            return False
        offsets, columns = seams.GDN_CHECKPOINTS.get()(
            (rows.computed + rows.tokens)[prompts].tolist(),
            rows.tokens[prompts].tolist(),
            cache.hash_block_size,
            self._builder.kv_cache_spec.block_size,
            self._builder.checkpoint_alignment,
            cache.cache_hit_alignment_tokens,
            self._config.num_hash_lookahead_tokens,
        )
        made["checkpoint_offsets"][: len(offsets)] = offsets
        made["checkpoint_columns"][: len(columns)] = np.maximum(columns, 0)
        return any(offsets)

    def _makes_checkpoints(self) -> bool:
        has_prefix_cache = self._config.cache_config.enable_prefix_caching
        return has_prefix_cache and self._builder.checkpoint_alignment is not None

    def _build(
        self,
        group: _Group,
        original: Callable[..., "GDNAttentionMetadata"],
        common_prefix_len: int,
        batch: "CommonAttentionMetadata",
        num_accepted_tokens: torch.Tensor | None = None,
        *rest: object,
        **named: object,
    ) -> "GDNAttentionMetadata":
        if (shape := self._shape) is None:
            return original(common_prefix_len, batch, num_accepted_tokens, *rest, **named)
        if num_accepted_tokens is not None:
            rows = self._views_of(shape)["rows"][: shape.decodes]
            torch.index_select(num_accepted_tokens, 0, rows, out=self._accepted[: shape.decodes])
        return self._metadata(group, shape, batch.block_table_tensor)

    def _build_for_capture(
        self,
        group: _Group,
        original: Callable[..., "GDNAttentionMetadata"],
        batch: "CommonAttentionMetadata",
    ) -> "GDNAttentionMetadata":
        if self._shape is None:
            return original(batch)
        return self._metadata(group, self._shape, batch.block_table_tensor)

    def _regroup(
        self,
        group: _Group,
        original: Callable[..., "GDNAttentionMetadata"],
        metadata: "GDNAttentionMetadata",
        block_table: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> "GDNAttentionMetadata":
        if self._shape is None:
            return original(metadata, block_table, slot_mapping)
        return self._metadata(group, self._shape, block_table)

    def _metadata(
        self, group: _Group, shape: Shape, block_table: torch.Tensor
    ) -> "GDNAttentionMetadata":
        given, decodes, prompts = self._views_of(shape), shape.decodes, shape.prompts
        blocks = block_table
        if self._config.cache_config.enable_prefix_caching:
            blocks = group.builder.mamba_aligned_state_indices
        states = group.states[: decodes + prompts]
        torch.index_select(blocks[:, : shape.query], 0, given["rows"], out=states)
        # A row of padding stores its final state too, so it gets block 0, which nobody owns.
        states *= given["is_real"][:, None]
        checkpoints = group.checkpoints[:prompts]
        if self._has_checkpoint:
            checkpoints.copy_(block_table[given["rows"][decodes:], given["checkpoint_columns"]])
        checkpoint = seams.GDN_CHECKPOINT.get()(given["checkpoint_offsets"], checkpoints)
        return seams.GDN_METADATA.get()(
            num_prefills=prompts,
            num_prefill_tokens=shape.tokens,
            num_decodes=0,
            num_decode_tokens=0,
            num_spec_decodes=decodes,
            num_spec_decode_tokens=len(given["decode_tokens"]),
            num_actual_tokens=shape.tokens,
            checkpoint=checkpoint if self._makes_checkpoints() else None,
            # The layer asks only whether there is one.
            spec_sequence_masks=given["is_real"],
            spec_token_indx=given["decode_tokens"],
            spec_query_start_loc=given["decode_starts"],
            spec_state_indices_tensor=states[:decodes],
            num_accepted_tokens=self._accepted[:decodes],
            non_spec_token_indx=given["prompt_tokens"],
            non_spec_query_start_loc=given["prompt_starts"],
            non_spec_state_indices_tensor=states[decodes:, 0],
            has_initial_state=given["has_state"],
            prefill_query_start_loc=given["prompt_starts"],
            prefill_state_indices=states[decodes:, 0],
            prefill_has_initial_state=given["has_state"],
            chunk_indices=given["chunks"],
            chunk_offsets=given["chunk_starts"],
        )

    def _views_of(self, shape: Shape) -> dict[str, torch.Tensor]:
        if shape not in self._views:
            self._views[shape] = {
                name: self._plan[offset : offset + kind.itemsize]
                .view(getattr(torch, kind.base.name))
                .view(kind.shape)
                for name, (kind, offset, *_) in (shape.layout.fields or {}).items()
            }
        return self._views[shape]
