"""Opens the bundle before vLLM makes its config, which already reads the model's facts."""

import atexit
import json
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from vllm import envs

from vllm_cc.engine.bundle import caches, facts, options, seams
from vllm_cc.engine.bundle.opening import OpenBundle
from vllm_cc.engine.startup.config import plan_of
from vllm_cc.engine.timeline import frontend as timeline
from vllm_cc.engine.timeline import phases
from vllm_cc.host.preflight import read_at_start

if TYPE_CHECKING:
    from vllm.config import VllmConfig

logger = logging.getLogger("vllm.cc")


def config_from_bundle(make: Callable[[], "VllmConfig"], asked: options.Options) -> "VllmConfig":
    with timeline.marks.during(phases.BUNDLE):
        bundle = open_here(asked.path, asked.pinned)
    vllm_config = make()
    bundle.keep_what_fits(facts.of_model(vllm_config.model_config))
    folder = str(bundle.folder.path)
    logger.info("Starting from the bundle %s (%s), in %s", bundle.path, bundle.digest, folder)
    if plan_of(vllm_config) is None:
        logger.warning(
            "A bundle is warmed with the plan on. Without CC, add --cc-mode on to use it."
        )
    note = {"folder": folder, "path": str(bundle.path), "digest": bundle.digest}
    vllm_config.additional_config = {**vllm_config.additional_config, options.WORKER_KEY: note}
    return vllm_config


def open_here(path: Path, pinned: str | None) -> OpenBundle:
    """For this process, and for those that it starts."""
    bundle = OpenBundle(path, pinned, facts.of_host(read_at_start()))
    atexit.register(bundle.folder.remove)
    os.environ.update(caches.variables(bundle.folder.path))
    envs.disable_envs_cache()
    return bundle


def config_for_warming(make: Callable[[], "VllmConfig"], folder: Path) -> "VllmConfig":
    with ExitStack() as stack:
        if seams.QUICK_FACTS.check():
            stack.enter_context(seams.INSPECT_APART.wrapped(_inspect_here))
        vllm_config = make()
    made_for = facts.of_host(read_at_start()) | facts.of_model(vllm_config.model_config)
    (folder / facts.FACTS_FILE).write_text(json.dumps(made_for))
    vllm_config.additional_config[options.WORKER_KEY] = {"folder": str(folder)}
    return vllm_config


def _inspect_here(apart: Callable[..., object], inspect: Callable[[], object]) -> object:
    """vLLM keeps a model's imports out of a process that may fork. This one spawns its engine."""
    if os.environ.get("VLLM_WORKER_MULTIPROC_METHOD") == "spawn":
        return inspect()
    return apart(inspect)
