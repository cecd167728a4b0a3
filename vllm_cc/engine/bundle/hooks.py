"""What every start runs. Without a bundle it passes through, and imports no more."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_cc.engine.bundle import head_start, options
from vllm_cc.engine.startup.flags import CONFIG_KEY
from vllm_cc.policy.settings import read_settings

if TYPE_CHECKING:
    from vllm import EngineArgs
    from vllm.config import VllmConfig
    from vllm.v1.worker.worker_base import WorkerWrapperBase


def create_config(make: Callable[[], "VllmConfig"], args: "EngineArgs") -> "VllmConfig":
    vllm_config = _config(make, args)
    extra = vllm_config.additional_config
    has_bundle = isinstance(extra, dict) and options.WORKER_KEY in extra
    spawns = os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") == "spawn"
    parallel = vllm_config.parallel_config
    # With several API servers the engine must import again, for their folder of metrics. With
    # several engines, the first process to be spawned is their coordinator.
    is_one_pair = args._api_process_count == parallel.data_parallel_size == 1
    if not (has_bundle and spawns and is_one_pair) or parallel.data_parallel_backend == "ray":
        head_start.dismiss()
    return vllm_config


def _config(make: Callable[[], "VllmConfig"], args: "EngineArgs") -> "VllmConfig":
    extra = args.additional_config
    given = extra.get(CONFIG_KEY, {}) if isinstance(extra, dict) else {}
    # One of several API servers has its parent's variables, and starts no engine.
    is_further_server = args._api_process_count > 1 and args._api_process_rank >= 0
    if is_further_server or not read_settings(given, os.environ).aware:
        return make()
    if warming := os.environ.get(options.WARMING_VARIABLE):
        from vllm_cc.engine.bundle.frontend import config_for_warming

        return config_for_warming(make, Path(warming))
    if asked := options.read_options(given, os.environ):
        from vllm_cc.engine.bundle import read_ahead
        from vllm_cc.engine.bundle.frontend import config_from_bundle

        if args.load_format.lower() != "dummy":
            read_ahead.start(args.model)
        return config_from_bundle(make, asked)
    return make()


def starting_worker(wrapper: "WorkerWrapperBase") -> AbstractContextManager[None]:
    extra = wrapper.vllm_config.additional_config
    if not isinstance(extra, dict) or options.WORKER_KEY not in extra:
        return nullcontext()
    from vllm_cc.engine.bundle.worker import starting

    return starting(wrapper, extra[options.WORKER_KEY])
