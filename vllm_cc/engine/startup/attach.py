"""The wrappers that every vLLM process gets. Each passes straight through without a plan."""

import functools
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm import envs

from vllm_cc.bridge.pool.threads import set_up_torch_threads
from vllm_cc.engine import attest
from vllm_cc.engine.bundle import hooks as bundle
from vllm_cc.engine.bundle.head_start import SWITCH_VARIABLE
from vllm_cc.engine.bundle.options import WARM_UPS_VARIABLE, WARMING_VARIABLE
from vllm_cc.engine.offload import repairs as offload_repairs
from vllm_cc.engine.offload import stock_timing
from vllm_cc.engine.quiet import hooks as quiet
from vllm_cc.engine.repairs import crash_dump, frontend_shutdown, shutdown
from vllm_cc.engine.startup import config, config_file, flags, near_misses, seams, workers
from vllm_cc.engine.streaming import catch_up
from vllm_cc.engine.timeline import frontend as timeline
from vllm_cc.errors import CcError
from vllm_cc.policy.settings import CPU_PREVIEW_VARIABLE, VARIABLES, read_settings
from vllm_cc.policy.switches import Switch

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import VllmConfig
    from vllm.v1.executor.abstract import Executor
    from vllm.v1.worker.worker_base import WorkerWrapperBase


@functools.cache
def install() -> None:
    try:
        seams.ATTACHING.check()
    except CcError:
        # Someone who did not ask for us must still be able to use their vLLM.
        if read_settings({}, os.environ).aware or any(a.startswith("--cc-") for a in sys.argv):
            raise
        return
    seams.ADD_FLAGS.wrap(flags.add_flags)
    seams.READ_FLAGS.wrap(flags.read_flags)
    seams.LOAD_YAML.wrap(config_file.load_yaml)
    seams.MERGE_YAML.wrap(config_file.merge_yaml)
    seams.PARSE_ARGS.wrap(config_file.parse_args)
    seams.CREATE_CONFIG.wrap(_create_config)
    seams.START_WORKER.wrap(_start_worker)
    seams.START_EXECUTOR.wrap(_start_executor)
    attest.install(flags.CONFIG_KEY)
    # vLLM objects to a VLLM_ variable that it does not know. Only those in use are declared,
    # because each known one becomes part of the compile cache's key.
    of_bundles = WARMING_VARIABLE, SWITCH_VARIABLE, WARM_UPS_VARIABLE
    for name in (*VARIABLES.values(), CPU_PREVIEW_VARIABLE, *of_bundles):
        if name in os.environ:
            envs.environment_variables[name] = functools.partial(os.getenv, name)


def _create_config(
    original: Callable[..., "VllmConfig"], args: "EngineArgs", *rest: object, **named: object
) -> "VllmConfig":
    quiet.before_start()
    near_misses.check(args.additional_config, os.environ)
    make = functools.partial(config.create_config, original, args, *rest, **named)
    with timeline.making_config():
        # `vllm-cc plan` starts nothing, so it opens no bundle.
        vllm_config = make() if config.STARTUP.get(None) else bundle.create_config(make, args)
    if (plan := config.plan_of(vllm_config)) is not None:
        if Switch.CATCH_UP in plan.switches:
            catch_up.install()
        shutdown.install_in_parent()
        frontend_shutdown.install()
        # Imported late, since it loads more of vLLM than a plugin should.
        from vllm_cc.engine.admission import hooks as admission

        admission.install()
        quiet.install_in_frontend(args, vllm_config)
        timeline.install(args)
    return vllm_config


def _start_worker(original: Callable[..., None], wrapper: "WorkerWrapperBase") -> None:
    with bundle.starting_worker(wrapper):
        workers.start_worker(original, wrapper)
    vllm_config = wrapper.vllm_config
    if (plan := config.plan_of(vllm_config)) is not None:
        set_up_torch_threads()
        stock_timing.install(vllm_config)
        offload_repairs.guard_other_connectors(plan, wrapper)
        quiet.install_in_worker(wrapper)


def _start_executor(
    original: Callable[..., None],
    executor: "Executor",
    vllm_config: "VllmConfig",
    *args: object,
    **named: object,
) -> None:
    if config.plan_of(vllm_config) is not None:
        shutdown.install_in_engine()
        crash_dump.install()
        quiet.install_in_engine(vllm_config)
    workers.start_executor(original, executor, vllm_config, *args, **named)
