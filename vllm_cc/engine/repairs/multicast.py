"""Keeps a model off multicast where it would not ask whether there is any."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_cc.engine.repairs import seams

if TYPE_CHECKING:
    from vllm.config import VllmConfig

_DECODE = "decode_backend"


def steer_model(vllm_config: "VllmConfig") -> None:
    has_peers = vllm_config.parallel_config.tensor_parallel_size > 1
    architecture, extra = vllm_config.model_config.architecture, vllm_config.additional_config
    if has_peers and architecture.startswith("KimiK3"):
        _unfuse_kimi_tail()
    # Other models take their specialized decode only when asked, and then the plan refuses it.
    if has_peers and architecture.startswith("Glm5Next") and extra.get(_DECODE, "auto") == "auto":
        extra[_DECODE] = "stock"


@functools.cache
def _unfuse_kimi_tail() -> None:
    seams.NO_MULTICAST.check()
    seams.KIMI_TOPOLOGY.wrap(_no_topology)


def _no_topology(original: Callable[..., object], group: object) -> object:
    return seams.KIMI_TOPOLOGY.owner.SymmetricMemoryTopology.UNSUPPORTED
