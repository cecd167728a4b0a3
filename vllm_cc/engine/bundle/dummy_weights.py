"""Keeps a model that was compiled with dummy weights from serving real ones that it does not fit.

Loading can set a flag or a number that the forward pass reads. torch.compile makes those
constants of its code, and vLLM runs that code from its cache without looking at them again.
"""

import json
import logging
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import nn

from vllm_cc.engine.bundle import caches, facts

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker

logger = logging.getLogger("vllm.cc")

_MOST_NAMED = 3
# Larger numbers are addresses, which differ in every process.
_LARGEST_COUNT = 1 << 32
# The scales of an fp8 KV cache. Attention reads them inside an operation that is never compiled.
_NOT_IN_THE_CODE = "_scale_float"


def save(worker: "Worker", folder: Path) -> None:
    if worker.vllm_config.load_config.load_format == "dummy":
        file = _state_file(worker, folder)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(_compiled_state(worker)))


def compare(worker: "Worker", folder: Path) -> None:
    if not (file := _state_file(worker, folder)).exists():
        return
    if differing := facts.differing(json.loads(file.read_bytes()), _compiled_state(worker)):
        # Other ranks may be reading the bundle's, so this one is pointed away from it.
        os.environ["VLLM_CACHE_ROOT"] = str(folder / caches.COMPILED_MODEL.folders[0] / "again")
        logger.warning(
            "The bundle's compiled model is unused: it was made with dummy weights, and the loaded "
            "model differs in %s. Warm with the real weights.",
            ", ".join(differing[:_MOST_NAMED]) + " and more" * (len(differing) > _MOST_NAMED),
        )


def _state_file(worker: "Worker", folder: Path) -> Path:
    parallel = worker.vllm_config.parallel_config
    name = f"dummy_state_{parallel.rank}_{parallel.data_parallel_index}.json"
    return folder / caches.COMPILED_MODEL.folders[0] / name


def _compiled_state(worker: "Worker") -> dict[str, str]:
    """By name, what torch.compile may turn into constants, in the model and its draft."""
    models = {"model": worker.get_model(), "draft": worker.get_draft_model()}
    compiled = (
        (name, module)
        for role, model in models.items()
        for name, module in (model.named_modules(prefix=role) if model is not None else ())
        if vars(module).get("do_not_compile") is False
    )
    return dict(fact for name, module in compiled for fact in state_of(module, name))


def state_of(model: nn.Module, prefix: str) -> Iterator[tuple[str, str]]:
    for path, module in model.named_modules(prefix=prefix):
        for name, value in (vars(module) | module._parameters | module._buffers).items():
            if isinstance(value, torch.Tensor):
                yield f"{path}.{name}", f"{value.dtype} {list(value.shape)}"
            elif _is_constant(value) and not name.endswith(_NOT_IN_THE_CODE):
                yield f"{path}.{name}", repr(value)


def _is_constant(value: object) -> bool:
    if isinstance(value, int):
        return abs(value) < _LARGEST_COUNT
    return value is None or isinstance(value, float)
