"""Settles one runner's mixed graphs: chooses them, proves them, or gives them up."""

import functools
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger

from vllm_cc.engine.decode.seams import STOP_RUNNER
from vllm_cc.engine.graphs import lockstep, mixed, seams
from vllm_cc.engine.graphs.attention import survey
from vllm_cc.engine.graphs.collection import MixedGraphs
from vllm_cc.engine.graphs.eligibility import GRAPH_SWITCHES, Loaded, predict
from vllm_cc.engine.graphs.proof import disprove
from vllm_cc.engine.proving.models import takes_part_in_steps
from vllm_cc.engine.proving.ranks import any_ranks_fault, await_peers_failure
from vllm_cc.engine.proving.seams import CAPTURE
from vllm_cc.engine.runner import RunnerHooks, running_part
from vllm_cc.policy.plan import Decision
from vllm_cc.policy.switches import Switch

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.cudagraph_utils import BatchExecutionDescriptor as Graph
    from vllm.v1.worker.gpu.cudagraph_utils import CreateForwardFn, CudaGraphManager
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import BatchReqState

logger = init_logger("vllm.cc")

# In the order in which they are given up.
_OURS = (Switch.WIDE_GRAPHS, Switch.MIXED_GRAPHS)


class GraphChoice:
    _loaded: Loaded

    def __init__(self, hooks: RunnerHooks) -> None:
        self.hooks = hooks
        self.graphs: MixedGraphs | None = None
        self._replays = 0
        self._capture_missing: Callable[[], None] | None = None
        if (misfit := _wrap_seams()) is not None:
            mode = hooks.vllm_config.compilation_config.cudagraph_mode
            self._decide(Loaded(mode, misfits=dict.fromkeys(GRAPH_SWITCHES, misfit)))
        elif self._still_on():
            hooks.around(seams.GATHER_BATCH.name, self._gather_batch)
            hooks.around("prepare_inputs", self._prepare_inputs)
            hooks.around(CAPTURE.name, self._capture_model)
            hooks.around(STOP_RUNNER.name, self._shutdown)
            if lockstep.in_lockstep(hooks.vllm_config):
                hooks.around(seams.PLAN_DUMMY.name, self._plan_dummy)
            hooks.reporters.append(self._add_entries)

    def choose(self, original: Callable[..., None], manager: "CudaGraphManager") -> None:
        runner, self.graphs = self.hooks.runner, None
        attention, state = survey(runner), type(runner.model_state)
        misfits = {}
        if attention.flash and Switch.WIDE_GRAPHS in self.hooks.switches and not seams.WIDE.check():
            misfits[Switch.WIDE_GRAPHS] = str(seams.WIDE.misfit())
        own_part = state.__name__ if takes_part_in_steps(state) else None
        self._loaded = Loaded(manager.cudagraph_mode, attention, own_part, misfits)
        self._decide(self._loaded)
        if self._still_on():
            self.graphs = MixedGraphs(self.hooks, manager, attention, original)
        else:
            original(manager)

    def capture(self, run: Callable[["CreateForwardFn"], None], prepare: "CreateForwardFn") -> None:
        graphs = self.graphs
        assert graphs is not None
        while fault := self._attempt(lambda: graphs.try_widest(prepare)):
            self._give_up(fault)
        graphs.forget_captures()
        self._capture_missing = functools.partial(graphs.capture, run, prepare)
        self._capture_missing()

    def _capture_model(self, original: Callable[..., int], *, profile_only: bool = False) -> int:
        try:
            graph_bytes = original(profile_only=profile_only)
            if not profile_only:
                self.prove()
            return graph_bytes
        finally:
            self._capture_missing = None
            if profile_only:
                self.graphs = None  # vLLM now frees these graphs and their cache.

    def _shutdown(self, original: Callable[..., None]) -> None:
        """NCCL will not close while a graph that holds one of its collectives is alive."""
        self.graphs = None
        original()

    def prove(self) -> None:
        runner, graphs, started = self.hooks.runner, self.graphs, time.perf_counter()
        while graphs is not None and self._capture_missing is not None and self._still_on():
            is_wide = Switch.WIDE_GRAPHS in self.hooks.switches
            if not (fault := self._attempt(functools.partial(disprove, runner, graphs, is_wide))):
                which = "replays" + " without adapters" * (runner.lora_config is not None)
                passed = f"; {which} passed their proof ({time.perf_counter() - started:.1f} s)"
                for row in [row for row in self.hooks.decisions if row.setting in self._still_on()]:
                    self.hooks.decide(row._replace(reason=row.reason + passed))
                break
            self._give_up(fault)
            with seams.PAUSE_COLLECTOR.get()(), runner.maybe_setup_dummy_loras(runner.lora_config):
                self._capture_missing()
        self._replays = 0

    def _attempt(self, check: Callable[[], str | None]) -> str | None:
        try:
            fault = check()
        except Exception as error:
            # No request has come yet, so the message holds nobody's text.
            logger.warning("A trial of our mixed graphs raised.", exc_info=True)
            first_line = str(error).partition("\n")[0][:200]
            fault = f"a trial failed with {type(error).__name__}: {first_line}"
            await_peers_failure(self._still_on()[-1], fault)
        return any_ranks_fault(fault)

    def _give_up(self, fault: str) -> None:
        assert self.graphs is not None
        switch = self._still_on()[0]
        self.hooks.decide(Decision(switch.value, "off", fault))
        self.hooks.fallbacks.add(switch.value)
        self._decide(self._loaded)  # The other row names a size, which has now changed.
        self.graphs.lay_out()

    def _still_on(self) -> list[Switch]:
        return [switch for switch in _OURS if switch in self.hooks.switches]

    def _decide(self, loaded: Loaded) -> None:
        for row in predict(self.hooks.vllm_config, self.hooks.switches, loaded):
            self.hooks.decide(row)
            if row.reason.startswith(seams.MISFIT):
                self.hooks.fallbacks.add(row.setting)

    def _gather_batch(
        self,
        original: Callable[..., tuple["BatchReqState | None", int | None]],
        *args: object,
        **named: object,
    ) -> tuple["BatchReqState | None", int | None]:
        batch, query = original(*args, **named)
        if self.graphs is not None:
            self.graphs.begin_step(batch)
        return batch, query

    def _prepare_inputs(
        self,
        original: Callable[..., "InputBatch"],
        scheduler_output: object,
        batch_req_state: object,
        batch_desc: "Graph",
        *rest: object,
        **named: object,
    ) -> "InputBatch":
        if self.graphs is None or not self.graphs.whole or not mixed.is_whole_and_mixed(batch_desc):
            return original(scheduler_output, batch_req_state, batch_desc, *rest, **named)
        # First, so that its upload is in the step's packet.
        self.graphs.begin_graph(batch_desc)
        self._replays += 1
        input_batch = original(scheduler_output, batch_req_state, batch_desc, *rest, **named)
        mixed.match_capture(input_batch, batch_desc)
        return input_batch

    def _plan_dummy(
        self,
        original: Callable[..., object],
        input_batch: "InputBatch",
        *rest: object,
        **named: object,
    ) -> object:
        if self.graphs is not None:
            self.graphs.begin_idle_step(input_batch)
        return original(input_batch, *rest, **named)

    def _add_entries(self, report: dict[str, Any]) -> None:
        report["whole_mixed_steps"] = self._replays


@functools.cache
def _wrap_seams() -> str | None:
    """Returns the misfit, if there is one."""
    if seams.MIXED.check():
        seams.CHOOSE_GRAPHS.wrap(_choose_graphs)
        seams.CAPTURE_ALL.wrap(_capture_graphs)
        seams.DISPATCH.wrap(_dispatch)
    return seams.MIXED.misfit()


def _choose_graphs(original: Callable[..., None], manager: "CudaGraphManager") -> None:
    choice = running_part(GraphChoice)
    # A draft keeps stock's graphs: it plans its attention from lengths that we can't bound.
    if choice is None or not isinstance(manager, seams.TARGET_GRAPHS.get()):
        return original(manager)
    choice.choose(original, manager)


def _choice_for(manager: "CudaGraphManager") -> GraphChoice | None:
    choice = running_part(GraphChoice)
    return choice if choice and choice.graphs and choice.graphs.manager is manager else None


def _capture_graphs(
    original: Callable[..., None],
    manager: "CudaGraphManager",
    create_forward_fn: "CreateForwardFn",
    *rest: object,
    **named: object,
) -> None:
    if (choice := _choice_for(manager)) is None:
        return original(manager, create_forward_fn, *rest, **named)
    choice.capture(lambda ours: original(manager, ours, *rest, **named), create_forward_fn)


def _dispatch(
    original: Callable[..., "Graph"],
    manager: "CudaGraphManager",
    num_reqs: int,
    num_tokens: int,
    uniform_token_count: int | None,
    *rest: object,
    **named: object,
) -> "Graph":
    def stocks(tokens: int) -> "Graph":
        return original(manager, num_reqs, tokens, uniform_token_count, *rest, **named)

    if (choice := _choice_for(manager)) is None or choice.graphs is None:
        return stocks(num_tokens)
    return choice.graphs.dispatch(stocks, num_reqs, num_tokens, uniform_token_count is not None)
