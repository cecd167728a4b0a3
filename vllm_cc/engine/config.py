"""Makes the plan while vLLM makes its config, and sends it to the workers inside that config."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm import envs
from vllm.config import CUDAGraphMode, KVTransferConfig
from vllm.logger import init_logger
from vllm.usage import usage_lib

from vllm_cc.engine import metrics
from vllm_cc.engine.flags import CONFIG_KEY
from vllm_cc.host.cc import CcMode, detect_cc
from vllm_cc.policy import settings
from vllm_cc.policy.plan import Plan, UserChoices, make_plan

logger = init_logger("vllm.cc")

PLAN_KEY = "vllm_cc_plan"


def plan_of(vllm_config: Any) -> Plan | None:
    extra = vllm_config.additional_config
    if isinstance(extra, dict) and PLAN_KEY in extra:
        return Plan.from_dict(extra[PLAN_KEY])
    return None


def create_config(original: Callable[..., Any], args: Any, *rest: Any, **named: Any) -> Any:
    # vLLM only warns when a platform plugin raises, and would then go on without the preview.
    settings.read_variable(os.environ, settings.CPU_PREVIEW_VARIABLE, settings.parse_bool)
    extra = args.additional_config
    given = extra.get(CONFIG_KEY, {}) if isinstance(extra, dict) else {}
    asked = settings.read_settings(given, os.environ)
    if not asked.aware and not given:
        return original(args, *rest, **named)

    changes = {"additional_config": {k: v for k, v in extra.items() if k != CONFIG_KEY}}
    cc = detect_cc() if asked.aware else None
    plan = make_plan(asked, cc, _user_choices(args)) if cc else None
    if plan is not None:
        apply_variables(plan)
        metrics.install()
        changes["additional_config"][PLAN_KEY] = plan.to_dict()
        changes |= _changed_arguments(args, plan)
    with _overridden(args, changes):
        vllm_config = original(args, *rest, **named)
    # Only now is vLLM's logging set up.
    if cc is not None and plan is None:
        logger.info_once("--cc-aware changes nothing on this host: %s.", cc.reason)
    elif cc is not None and cc.mode in (CcMode.UNKNOWN, CcMode.DEVTOOLS):
        logger.warning_once("CC mode is %s: %s. Applying the plan.", cc.mode.value, cc.reason)
    return vllm_config


def apply_variables(plan: Plan) -> None:
    os.environ.update(plan.environ)
    # An earlier engine in this process may have cached the old values.
    envs.disable_envs_cache()
    usage_lib._USAGE_STATS_ENABLED = None


def _user_choices(args: Any) -> UserChoices:
    graph_mode = args.compilation_config.cudagraph_mode
    transfer = _transfer_config(args)
    options = transfer.kv_connector_extra_config if transfer else {}
    if args.kv_offloading_size is None:
        offloads = transfer is not None and transfer.kv_connector == "OffloadingConnector"
    else:
        offloads = args.kv_offloading_backend == "native" and not envs.VLLM_USE_SIMPLE_KV_OFFLOAD
    return UserChoices(
        async_scheduling=args.async_scheduling,
        cudagraph_mode="NONE" if args.enforce_eager else getattr(graph_mode, "name", None),
        offload_spec=options.get("spec_name", "CPUOffloadingSpec") if offloads else None,
        store_threshold=options.get("store_threshold"),
        environ=os.environ,
    )


def _changed_arguments(args: Any, plan: Plan) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if plan.async_scheduling is not None:
        changes["async_scheduling"] = plan.async_scheduling
    if plan.cudagraph_mode is not None:
        compilation = changes["compilation_config"] = copy.deepcopy(args.compilation_config)
        compilation.cudagraph_mode = CUDAGraphMode[plan.cudagraph_mode]
    if plan.store_threshold is not None:
        transfer = copy.deepcopy(_transfer_config(args)) or KVTransferConfig()
        transfer.kv_connector_extra_config["store_threshold"] = plan.store_threshold
        changes["kv_transfer_config"] = transfer
    return changes


def _transfer_config(args: Any) -> Any:
    given = args.kv_transfer_config
    return KVTransferConfig(**given) if isinstance(given, dict) else given


@contextmanager
def _overridden(args: Any, changes: dict[str, Any]) -> Iterator[None]:
    """Restored afterwards, so that a second call does not take our choices for the user's."""
    before = {name: getattr(args, name) for name in changes}
    vars(args).update(changes)
    try:
        yield
    finally:
        vars(args).update(before)
