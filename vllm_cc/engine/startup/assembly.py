"""Gives each model runner that has a plan its hooks, and has the features register on them."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from vllm_cc.engine.decode import hooks as decode
from vllm_cc.engine.decode import seams
from vllm_cc.engine.decode.path import DecodePath
from vllm_cc.engine.decode.step import Step
from vllm_cc.engine.graphs.choice import GraphChoice
from vllm_cc.engine.offload.seams import AWAIT_DEVICE
from vllm_cc.engine.offload.step import OffloadStep
from vllm_cc.engine.runner import RunnerHooks, hooks_of, running
from vllm_cc.engine.startup.config import plan_of
from vllm_cc.engine.steady.steps import SteadySteps
from vllm_cc.policy.switches import Switch

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner
    from vllm.v1.worker.worker_base import WorkerBase

# Through these a worker reaches the code that we wrap for the whole process.
_RUNNER_ENTRIES = ("initialize_kv_cache", "profile_run", "capture_model", "sample_tokens", "pool")
_WORKER_ENTRIES = ("compile_or_warm_up_model", "extend_kv_cache", "wake_up")


@functools.cache
def install() -> None:
    decode.wrap_seams()
    seams.NEW_RUNNER.wrap(_new_runner)


def attach_worker(worker: "WorkerBase") -> RunnerHooks | None:
    """Once it has built its runner. None if that is not a runner that we know."""
    if (hooks := hooks_of(worker.model_runner)) is not None:
        for method in _WORKER_ENTRIES:
            hooks.around(method, of=worker)
        if (steady := hooks.find(SteadySteps)) is not None:
            hooks.around("determine_available_memory", steady.set_memory_aside, of=worker)
        if (offload := hooks.find(OffloadStep)) is not None and Switch.KV_ROUTE in hooks.switches:
            hooks.around(AWAIT_DEVICE.name, offload.end_transfers_first, of=worker)
    return hooks


def _new_runner(
    original: Callable[..., None],
    runner: "GPUModelRunner",
    vllm_config: "VllmConfig",
    device: torch.device,
    *rest: object,
    **named: object,
) -> None:
    if (plan := plan_of(vllm_config)) is None:
        with running(None):
            return original(runner, vllm_config, device, *rest, **named)
    path = DecodePath(plan, vllm_config, device)
    hooks = path.hooks
    with running(hooks):
        original(runner, vllm_config, device, *rest, **named)
    hooks.bind(runner)
    for method in _RUNNER_ENTRIES:
        hooks.around(method)
    hooks.add(GraphChoice(hooks))
    # Before Step, so that a replay runs while Step still holds the uploads.
    if Switch.WHOLE_STEPS in hooks.switches:
        hooks.add(SteadySteps(hooks, path))
    Step(runner, path)
    if plan.offload:
        hooks.add(OffloadStep(hooks))
