"""Has each worker apply the plan, and the engine confirm that all did."""

import functools
from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger

from vllm_cc import __version__
from vllm_cc.engine import seams
from vllm_cc.engine.config import apply_variables, plan_of
from vllm_cc.engine.metrics import REPORT_METHOD
from vllm_cc.errors import CcError
from vllm_cc.host.cc import CcState, detect_cc
from vllm_cc.policy.plan import Decision, Plan, format_table
from vllm_cc.policy.switches import in_order

logger = init_logger("vllm.cc")


def start_worker(original: Callable[..., None], wrapper: Any) -> None:
    plan = plan_of(wrapper.vllm_config)
    if plan is None:
        return original(wrapper)
    apply_variables(plan)
    _forget_stock_detection()
    seams.require(seams.IN_WORKER)
    # Imported late: it loads the model runner, which only a worker should.
    from vllm_cc.engine import decode

    cc = detect_cc()
    decode.install()
    original(wrapper)
    path = decode.path_of(getattr(wrapper.worker, "model_runner", None))
    if path is not None:
        setattr(wrapper, REPORT_METHOD, functools.partial(_report, wrapper, cc, path))


def start_executor(original: Callable[..., None], executor: Any, *args: Any, **named: Any) -> None:
    original(executor, *args, **named)
    plan = plan_of(executor.vllm_config)
    # With --nnodes, only the first node has a queue to the workers, and it asks those of all.
    if plan is None or getattr(executor, "rpc_broadcast_mq", True) is None:
        return
    try:
        reports = executor.collective_rpc(_report_if_any(REPORT_METHOD))
        _confirm(plan, reports)
    except BaseException:
        executor.shutdown()
        raise
    if not executor.vllm_config.parallel_config.data_parallel_index:
        found = dict.fromkeys(Decision(*row) for report in reports for row in report["decisions"])
        logger.info("vllm-cc %s plan:\n%s", __version__, format_table([*plan.decisions, *found]))


def _forget_stock_detection() -> None:
    """vLLM caches its answer, and may have asked before the plan set its variable."""
    from vllm.platforms import current_platform
    from vllm.utils.platform_utils import is_uva_available

    is_uva_available.cache_clear()
    if current_platform.is_cuda():
        from vllm.platforms import cuda

        getattr(cuda._detect_confidential_compute, "cache_clear", lambda: None)()
        if is_uva_available():
            raise CcError("vLLM kept UVA on despite VLLM_CONFIDENTIAL_COMPUTE=1")


def _report(wrapper: Any, cc: CcState, path: Any) -> dict[str, Any]:
    return {
        "version": __version__,
        "engine": wrapper.vllm_config.parallel_config.data_parallel_index,
        "rank": wrapper.global_rank,
        "mode": cc.mode.value,
        **path.report(),
    }


def _report_if_any(method: str) -> Callable[[Any], Any]:
    """A closure is pickled by value, so it also runs on a worker that lacks this package."""
    return lambda worker: getattr(worker, method, lambda: None)()


def _confirm(plan: Plan, reports: list[dict[str, Any] | None]) -> None:
    for rank, report in enumerate(reports):
        if report is None:
            raise CcError(
                f"the worker of rank {rank} did not apply the plan. It needs vllm-cc installed "
                "and not excluded by VLLM_PLUGINS, and vLLM's own GPU model runner."
            )
        if report["version"] != __version__:
            raise CcError(
                f"the worker of rank {rank} has vllm-cc {report['version']}, "
                f"and the engine has {__version__}"
            )
        if report["planned"] != in_order(plan.switches):
            raise CcError(f"the worker of rank {rank} applied another plan: {report['planned']}")
