"""Has each worker apply the plan, and the engine confirm that all did."""

import functools
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from vllm.logger import init_logger

from vllm_cc import __version__
from vllm_cc.engine import loader
from vllm_cc.engine.flashinfer import repairs as flashinfer
from vllm_cc.engine.metrics import REPORT_METHOD
from vllm_cc.engine.offload import repairs as offload_repairs
from vllm_cc.engine.offload import setup as offload
from vllm_cc.engine.repairs import collectives, multicast
from vllm_cc.engine.runner import RunnerHooks
from vllm_cc.engine.seam import require
from vllm_cc.engine.startup import cache_key, preflight, roll_call, seams
from vllm_cc.engine.startup.config import PLAN_KEY, UNPLANNED_VARIABLE, apply_variables, plan_of
from vllm_cc.engine.timeline import worker as timeline
from vllm_cc.errors import CcError
from vllm_cc.host.cc import CcMode
from vllm_cc.host.preflight import read_at_start
from vllm_cc.policy import agreement
from vllm_cc.policy.plan import Decision, Plan, format_table
from vllm_cc.policy.switches import in_order

if TYPE_CHECKING:
    from vllm.v1.executor.abstract import Executor
    from vllm.v1.worker.worker_base import WorkerWrapperBase

logger = init_logger("vllm.cc")

# What each worker tells its peers about its host, at the roll call.
_ON_THE_CARD = ("mode", "confidential", "warnings")


def start_worker(original: Callable[..., None], wrapper: "WorkerWrapperBase") -> None:
    extra = wrapper.vllm_config.additional_config
    if isinstance(extra, dict) and PLAN_KEY in extra:
        # First, since another version's plan may not even parse.
        theirs = extra[PLAN_KEY].get("version")
        agreement.require_version(_name_of(wrapper), __version__, "the engine", theirs)
    loader.attach(wrapper)
    if (plan := plan_of(wrapper.vllm_config)) is not None:
        _start_planned(original, wrapper, plan)
    elif UNPLANNED_VARIABLE in os.environ:
        agreement.require_same_side(_name_of(wrapper), read_at_start().cc, CcMode.OFF)
        original(wrapper)
        # With --nnodes each host makes its own plan, and another's workers may be waiting.
        roll_call.answer({"version": __version__, "mode": CcMode.OFF.value, "warnings": []})
    else:
        original(wrapper)


def _start_planned(original: Callable[..., None], wrapper: "WorkerWrapperBase", plan: Plan) -> None:
    began, who, machine = time.time(), _name_of(wrapper), read_at_start()
    # Under a requirement each worker judges its own GPU, whatever the engine's host has.
    if not (plan.forced or plan.required):
        agreement.require_same_side(who, machine.cc, CcMode(plan.mode))
    host = preflight.await_worker_host(machine, wrapper, plan, who)
    offload.require_room(wrapper.vllm_config, len(machine.gpus or ()))
    offload_repairs.install(plan)
    apply_variables(plan)
    cache_key.install()
    _forget_stock_detection()
    seams.ROLL_CALL.check()
    # Imported late: it loads the model runner, which only a worker should.
    from vllm_cc.engine.startup import assembly

    assembly.install()
    multicast.steer_model(wrapper.vllm_config)
    if wrapper.vllm_config.parallel_config.tensor_parallel_size > 1:
        collectives.install(plan)
    original(wrapper)
    _meet_peers(plan, host)
    flashinfer.install(wrapper.vllm_config, plan)
    if (hooks := assembly.attach_worker(wrapper.worker)) is not None:
        timeline.attach(wrapper.worker, hooks, began)
        setattr(wrapper, REPORT_METHOD, functools.partial(_report, wrapper, host, hooks))


def _meet_peers(plan: Plan, host: dict[str, Any]) -> None:
    card = {"version": __version__, **{key: host[key] for key in _ON_THE_CARD}}
    cards = roll_call.call_roll(card)
    if plan.required:
        agreement.require_confidential_peers(cards)
    agreement.require_agreement(cards, plan.forced)
    if roll_call.is_first():
        for warning in dict.fromkeys(
            w for card in cards.values() if card for w in card["warnings"]
        ):
            logger.warning("%s", warning)
        for note in host["notes"]:
            logger.info("%s", note)


def _name_of(wrapper: "WorkerWrapperBase") -> str:
    engine = wrapper.vllm_config.parallel_config.data_parallel_index
    return f"the worker of rank {wrapper.global_rank}" + f" in engine {engine}" * bool(engine)


def start_executor(
    original: Callable[..., None], executor: "Executor", *args: object, **named: object
) -> None:
    original(executor, *args, **named)
    plan = plan_of(executor.vllm_config)
    if plan is None or _follows_another_node(executor):
        return
    offload_repairs.install(plan)  # For the scheduler, which is in this process.
    try:
        reports = executor.collective_rpc(_report_if_any(REPORT_METHOD))
        _confirm(plan, reports)
    except BaseException:
        executor.shutdown()
        raise
    if not executor.vllm_config.parallel_config.data_parallel_index:
        warm_up = executor.compile_or_warm_up_model
        executor.compile_or_warm_up_model = functools.partial(_log_plan, warm_up, executor, plan)


def _follows_another_node(executor: "Executor") -> bool:
    """With --nnodes, only the first node has a queue to the workers, and it asks those of all."""
    seams.CONFIRMATION.check()
    return isinstance(executor, seams.ASK_WORKERS.owner) and executor.rpc_broadcast_mq is None


def _log_plan(warm_up: Callable[[], object], executor: "Executor", plan: Plan) -> object:
    """After the warm-up, since the workers settle their graphs during it."""
    times = warm_up()
    reports = executor.collective_rpc(_report_if_any(REPORT_METHOD))
    rows = [Decision(*row) for report in reports for row in report["decisions"]]
    # One row for each choice. The reasons hold timings, so they differ between workers.
    found = {(row.setting, row.value): row for row in rows}.values()
    logger.info("vllm-cc %s plan:\n%s", __version__, format_table([*plan.decisions, *found]))
    return times


def _forget_stock_detection() -> None:
    """vLLM caches its answer, and may have asked before the plan set its variable."""
    from vllm.platforms import current_platform

    seams.NO_UVA.check()
    is_uva_available = seams.UVA_ANSWER.get()
    is_uva_available.cache_clear()
    if current_platform.is_cuda():
        require([seams.cc_answer()])
        seams.cc_answer().get().cache_clear()
        if is_uva_available():
            raise CcError("vLLM kept UVA on despite VLLM_CONFIDENTIAL_COMPUTE=1")


def _report(
    wrapper: "WorkerWrapperBase", host: dict[str, Any], hooks: RunnerHooks
) -> dict[str, Any]:
    return {
        "version": __version__,
        "engine": wrapper.vllm_config.parallel_config.data_parallel_index,
        "rank": wrapper.global_rank,
        "mode": host["mode"],
        "host": host,
        **hooks.report(),
    }


def _report_if_any(method: str) -> Callable[[object], object]:
    """A closure is pickled by value, so it also runs on a worker that lacks this package."""
    return lambda worker: getattr(worker, method, lambda: None)()


def _confirm(plan: Plan, reports: list[dict[str, Any] | None]) -> None:
    for rank, report in enumerate(reports):
        if report is None:
            raise agreement.absence_of(rank)
        who = f"the worker of rank {rank}"
        agreement.require_version(who, report["version"], "the engine", __version__)
        if report["planned"] != in_order(plan.switches):
            raise CcError(f"{who} applied another plan: {report['planned']}")
