"""Makes attention plan a replay as it planned the capture, whatever the batch."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING

import torch

from vllm_cc.engine.decode.path import DecodePath
from vllm_cc.engine.graphs import seams, wide
from vllm_cc.engine.graphs.attention import Attention
from vllm_cc.engine.graphs.gdn import NO_ROWS, PaddedGdn, rows_of
from vllm_cc.engine.graphs.gdn_plan import Rows, Shape
from vllm_cc.engine.runner import RunnerHooks

if TYPE_CHECKING:
    from vllm.v1.attention.backend import CommonAttentionMetadata
    from vllm.v1.attention.backends.flash_attn import FlashAttentionMetadataBuilder
    from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor
    from vllm.v1.worker.gpu.model_runner import BatchReqState


class FixedPlans:
    def __init__(
        self, hooks: RunnerHooks, attention: Attention, widest: "BatchExecutionDescriptor"
    ) -> None:
        self._runner = hooks.runner
        self._shapes: dict[BatchExecutionDescriptor, Shape] = {}
        # The graph that the step or the capture in hand is for. None if it is not one of ours.
        self._graph: BatchExecutionDescriptor | None = None
        self._gdn = None
        for builder in attention.flash:
            hooks.around(seams.PLAN_ATTENTION.name, self._fixing_splits(builder), of=builder)
        for builder in attention.latent:
            hooks.around(seams.LATENT_PLAN.name, self._plan_latent, of=builder)
        if attention.gdn:
            path = hooks.find(DecodePath)
            assert path is not None and path.uploader is not None
            self._gdn = PaddedGdn(hooks, path.uploader, attention.gdn, self._shape_of(widest))

    def rows(self, batch: "BatchReqState") -> Rows:
        return NO_ROWS if self._gdn is None else rows_of(self._runner, batch)

    def hold(self, graph: "BatchExecutionDescriptor", rows: Rows) -> bool:
        return self._gdn is None or self._shape_of(graph).holds(rows)

    def begin(self, graph: "BatchExecutionDescriptor", rows: Rows = NO_ROWS) -> None:
        self._graph = graph
        if self._gdn is not None:
            self._gdn.begin(self._shape_of(graph), rows)

    def end(self) -> None:
        self._graph = None
        if self._gdn is not None:
            self._gdn.end()

    def _shape_of(self, graph: "BatchExecutionDescriptor") -> Shape:
        if graph not in self._shapes:
            query = self._runner.decode_query_len
            self._shapes[graph] = Shape(graph.num_tokens, graph.num_reqs, query)
        return self._shapes[graph]

    def _fixing_splits(self, builder: "FlashAttentionMetadataBuilder") -> Callable[..., object]:
        def build(
            original: Callable[..., object],
            common_prefix_len: int,
            common_attn_metadata: "CommonAttentionMetadata",
            *rest: object,
            **named: object,
        ) -> object:
            tokens = self._graph.num_tokens if self._graph else 0
            with wide.fixed_splits(builder, tokens, widest=tokens) if tokens else nullcontext():
                return original(common_prefix_len, common_attn_metadata, *rest, **named)

        return build

    def _plan_latent(self, original: Callable[..., object], **named: object) -> object:
        """It reads the host's copy of the queries' starts only to find the longest query."""
        if self._graph is not None:
            named["query_start_loc_cpu"] = torch.tensor([0, self._graph.num_tokens], device="cpu")
        return original(**named)
