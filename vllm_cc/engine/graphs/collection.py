"""One graph manager's mixed graphs: which are captured, and which a step takes."""

import dataclasses
import sys
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from vllm.config import CUDAGraphMode

from vllm_cc.engine.graphs import lockstep, media, mixed, trials, wide
from vllm_cc.engine.graphs.attention import Attention
from vllm_cc.engine.graphs.fixing import FixedPlans
from vllm_cc.engine.graphs.gdn import NO_ROWS
from vllm_cc.engine.runner import RunnerHooks
from vllm_cc.policy.switches import Switch

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor as Graph
    from vllm.v1.worker.gpu.cudagraph_utils import CreateForwardFn, CudaGraphManager
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import BatchReqState

# Where some steps fit no whole graph, such as those with an image or with very many prompts, a few
# of vLLM's own graphs are kept for them. Up to this size, padding costs less than launches do.
_KEPT_PIECES, _CHEAP_TOKENS = 4, 512
# More tokens than any graph has.
NO_GRAPH = sys.maxsize


class MixedGraphs:
    def __init__(
        self,
        hooks: RunnerHooks,
        manager: "CudaGraphManager",
        attention: Attention,
        choose_stocks: Callable[["CudaGraphManager"], None],
    ) -> None:
        self.manager = manager
        self.own_sizes = sorted(wide.own_sizes(hooks.vllm_config))
        # In order of size.
        self.whole: list[Graph] = []
        self._hooks, self._attention, self._choose_stocks = hooks, attention, choose_stocks
        self._for_media = media.fullest_graph_for_media(hooks.runner, manager.use_breakable_cg)
        self._in_lockstep = lockstep.in_lockstep(hooks.vllm_config)
        self._captured: set[Graph] = set()
        self._fewest_tokens = 0
        self._batch: BatchReqState | None = None
        # In lockstep, the whole graph that the step in hand was last given.
        self._given: Graph | None = None
        self.lay_out()
        self._plans = FixedPlans(hooks, attention, self.whole[-1]) if self.whole else None

    def lay_out(self) -> None:
        """Sets what the manager will capture, by the switches that are still on."""
        manager, (whole, pieces) = self.manager, self._sizes()
        with self._choosing(whole):
            mixed.choose_whole_graphs(self._choose_stocks, manager)
        full = manager._capture_descs.get(CUDAGraphMode.FULL, [])
        with self._choosing(pieces):
            self._choose_stocks(manager)
        # The manager captures our graphs, but only `dispatch` below hands them out.
        manager._capture_descs |= {CUDAGraphMode.FULL: full} if full else {}
        self.whole = [graph for graph in reversed(full) if mixed.is_whole_and_mixed(graph)]

    def _sizes(self) -> tuple[list[int], list[int]]:
        """Those to capture whole, and those to capture in pieces."""
        config, switches, own = self._hooks.vllm_config, self._hooks.switches, self.own_sizes
        wider = wide.sizes_for(config) if Switch.WIDE_GRAPHS in switches else []
        if Switch.MIXED_GRAPHS not in switches:
            return [], [*own, *wide.thinned(wider)]
        most = self._attention.most_tokens or max([0, *own, *wider])
        whole = [size for size in (*own, *wider) if size <= most]
        pieces = [*(n for n in own if n > most), *wide.thinned([n for n in wider if n > most])]
        if wide.reaches_far(config) and wider:
            whole = wide.thinned(whole)
        needs_pieces = self._for_media == CUDAGraphMode.PIECEWISE or self._attention.gdn
        if own and needs_pieces and not self._in_lockstep:
            pieces = sorted({*pieces, *_few_of(own)})
        return whole, pieces

    @contextmanager
    def _choosing(self, sizes: list[int]) -> Iterator[None]:
        manager = self.manager
        manager._candidates, manager._decode_descs, manager._capture_descs = {}, {}, {}
        with wide.offering(manager.vllm_config, sizes):
            yield

    def try_widest(self, prepare: "CreateForwardFn") -> str | None:
        """Runs the widest of each kind uncaptured: torch cannot go on after a failed capture."""
        config, is_wide = self._hooks.vllm_config, Switch.WIDE_GRAPHS in self._hooks.switches
        pieces = self.manager._capture_descs.get(CUDAGraphMode.PIECEWISE, [])
        whole = _widest_of(self.whole)
        tried = [*whole, *_widest_of(pieces) * is_wide]
        with torch.inference_mode(), self._preparing(prepare) as ours:
            for graph in tried:
                ours(graph)(CUDAGraphMode.NONE)  # The first run may tune kernels, which waits.
            for graph in whole:
                trials.run_without_waiting(ours(graph))
            if is_wide and config.cache_config.kv_cache_memory_bytes:
                widest = max(tried, key=lambda graph: (graph.num_tokens, graph.num_active_loras))
                fullest = config.scheduler_config.max_num_batched_tokens / widest.num_tokens
                return trials.lack_of_memory(ours(widest), fullest)
        return None

    def capture(self, run: Callable[["CreateForwardFn"], None], prepare: "CreateForwardFn") -> None:
        """Captures the graphs that are missing, and frees those that are no longer wanted."""
        manager, wanted = self.manager, self.manager._capture_descs
        manager._capture_descs = {
            mode: [graph for graph in graphs if graph not in self._captured]
            for mode, graphs in wanted.items()
        }
        try:
            with self._preparing(prepare) as ours:
                run(ours)
        finally:
            manager._capture_descs = wanted
        self._captured = {graph for graphs in wanted.values() for graph in graphs}
        for graph in manager.graphs.keys() - self._captured:
            del manager.graphs[graph]

    def forget_captures(self) -> None:
        self._captured = set()

    @contextmanager
    def _preparing(self, prepare: "CreateForwardFn") -> Iterator["CreateForwardFn"]:
        def ours(graph: "Graph") -> Callable[[CUDAGraphMode], None]:
            self.begin_step(None)
            self.begin_graph(graph)
            return prepare(graph)

        try:
            yield ours
        finally:
            self.begin_step(None)

    def begin_step(self, batch: "BatchReqState | None") -> None:
        """None for a dummy run, which takes a whole mixed graph only in lockstep."""
        self._batch, self._given = batch, None
        if self._plans is not None:
            self._plans.end()

    def begin_graph(self, graph: "Graph") -> None:
        if self._plans is None or not mixed.is_whole_and_mixed(graph):
            return
        if self._batch is None:
            self._plans.begin(graph)
        else:
            self._plans.begin(graph, self._plans.rows(self._batch))

    def begin_idle_step(self, dummy: "InputBatch") -> None:
        # The sizes differ if another engine has since ruled out all graphs for this step.
        if (graph := self._given) is not None and graph.num_tokens == dummy.num_tokens:
            self.begin_graph(graph)
            mixed.match_capture(dummy, graph)

    @contextmanager
    def padding_to(self, tokens: int) -> Iterator[None]:
        """Mixed steps take a graph of at least that size, or else none."""
        self._fewest_tokens = tokens
        try:
            yield
        finally:
            self._fewest_tokens = 0

    def dispatch(
        self, stocks: Callable[[int], "Graph"], requests: int, tokens: int, is_uniform: bool
    ) -> "Graph":
        """`stocks` gives vLLM's own choice for this batch, had it that many tokens."""
        found, fullest = stocks(tokens), self._fullest_graph()
        if fullest == CUDAGraphMode.NONE or (
            self._in_lockstep and not self._keeps_step(found, requests, tokens, is_uniform)
        ):
            return dataclasses.replace(stocks(NO_GRAPH), num_tokens=tokens)
        if found.uniform_token_count is not None:
            return found
        padded, loras = max(tokens, self._fewest_tokens), found.num_active_loras
        if self._in_lockstep:
            graph = self._given = self._whole_for_every_engine(tokens, loras)
        else:
            may_be_whole = fullest == CUDAGraphMode.FULL
            graph = self._whole_for(requests, padded, loras) if may_be_whole else None
        if graph is not None:
            return graph
        if padded > tokens and (found := stocks(padded)).cg_mode == CUDAGraphMode.NONE:
            return dataclasses.replace(found, num_tokens=tokens)
        return found

    def _fullest_graph(self) -> CUDAGraphMode:
        """The kind that the step in hand may take."""
        if self._for_media == CUDAGraphMode.FULL or self._batch is None:
            return CUDAGraphMode.FULL
        has_media = media.has_media(self._hooks.runner, self._batch)
        return self._for_media if has_media else CUDAGraphMode.FULL

    def _whole_for(self, requests: int, tokens: int, loras: int) -> "Graph | None":
        batch, plans = self._batch, self._plans
        if batch is None or plans is None:
            return None
        rows, first = plans.rows(batch), bisect_left(self.whole, tokens, key=lambda g: g.num_tokens)
        for graph in self.whole[first:]:
            fits = graph.num_reqs >= requests and graph.num_active_loras == loras
            if fits and graph in self.manager.graphs and plans.hold(graph, rows):
                return graph
        return None

    def _whole_for_every_engine(self, tokens: int, loras: int) -> "Graph | None":
        """Its size follows from the tokens alone. GDN keeps a graph's last token spare."""
        least = max(tokens + bool(self._attention.gdn), self._fewest_tokens)
        larger = self.whole[bisect_left(self.whole, least, key=lambda graph: graph.num_tokens) :]
        graph = next((graph for graph in larger if graph.num_active_loras == loras), None)
        return graph if graph in self.manager.graphs else None

    def _keeps_step(self, stocks: "Graph", requests: int, tokens: int, is_uniform: bool) -> bool:
        """Whether this batch can take whichever graph the fullest engine's batch calls for."""
        has_drafts = self._hooks.vllm_config.speculative_config is not None
        if is_uniform and stocks.uniform_token_count is None and has_drafts:
            return False  # A draft model asserts that padding leaves an idle batch as uniform.
        graph = self._whole_for_every_engine(tokens, stocks.num_active_loras)
        if graph is None or self._plans is None:
            return True
        # What fits this graph fits every larger one.
        rows = NO_ROWS if self._batch is None else self._plans.rows(self._batch)
        has_rows = graph.num_reqs >= requests and self._plans.hold(graph, rows)
        return has_rows and self._fullest_graph() == CUDAGraphMode.FULL


def _few_of(sizes: list[int]) -> set[int]:
    cheap = min(sizes[-1], _CHEAP_TOKENS)
    shares = (cheap * (1 + n) // _KEPT_PIECES for n in range(_KEPT_PIECES))
    larger = wide.thinned([size for size in sizes if size > cheap])
    return {*(sizes[bisect_left(sizes, size)] for size in shares), *larger}


def _widest_of(graphs: list["Graph"]) -> list["Graph"]:
    """With LoRA there are several, for different numbers of adapters."""
    tokens = max((graph.num_tokens for graph in graphs), default=0)
    return [graph for graph in graphs if graph.num_tokens == tokens]
