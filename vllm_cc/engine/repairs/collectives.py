"""Keeps a worker's collectives within what CC allows, where vLLM has no setting that would."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from vllm_cc.engine.repairs import seams
from vllm_cc.policy import collectives
from vllm_cc.policy.plan import Plan

Backend = tuple[str | None, bool]


@dataclass
class _Allowed:
    """By the newest plan, since vLLM keeps one set of collectives for the whole process."""

    workspaces: bool = True
    direct_exchanges: bool = True


_allowed = _Allowed()


def install(plan: Plan) -> None:
    fuses = plan.collectives.get(collectives.FUSION) is not False
    _allowed.workspaces = fuses or plan.environ.get(collectives.FLASHINFER) != "0"
    has_symmetric_memory = plan.environ.get(collectives.SYMMETRIC_MEMORY) != "0"
    _allowed.direct_exchanges = has_symmetric_memory or not plan.lacks_peer_memory
    _wrap_communicator()


@functools.cache
def _wrap_communicator() -> None:
    if seams.COMMUNICATOR.check():
        seams.NEW_COMMUNICATOR.wrap(_new_communicator)


def _new_communicator(original: Callable[..., None], *args: object, **named: object) -> None:
    """The rest is wrapped only now, when vLLM is about to import it with its device open."""
    _wrap_choices()
    original(*args, **named)


@functools.cache
def _wrap_choices() -> None:
    if seams.NO_MNNVL.check():
        seams.CHOOSE_ALL_REDUCE.wrap(_choose_trtllm)
    if seams.NO_WORKSPACE.check():
        seams.NEW_WORKSPACE.wrap(_create_workspace)
    if seams.NO_DIRECT_EXCHANGE.check():
        seams.EXCHANGE_TOPOLOGY.wrap(_find_topology)


def _choose_trtllm(original: Callable[..., Backend], *args: object, **named: object) -> Backend:
    """vLLM would size the workspace for mnnvl, which CC refuses, and then give it to trtllm.

    On eight Blackwell GPUs that takes 4 GiB of each. Its buffers are then 2^30 bytes apart, the
    kernel's 32-bit offset of the third wraps, and it clears memory that is not its own.
    """
    backend, may_fall_back = original(*args, **named)
    return ("trtllm", False) if may_fall_back else (backend, may_fall_back)


def _create_workspace(original: Callable[..., object], *args: object, **named: object) -> object:
    """Qwen3.5, DeepSeek V3.2 and others fuse their all-reduce whatever vLLM's settings say."""
    return original(*args, **named) if _allowed.workspaces else None


def _find_topology(original: Callable[..., object], *args: object, **named: object) -> object:
    """Sparse MLA's prefill and context parallelism map their peers' memory without a trial."""
    if _allowed.direct_exchanges:
        return original(*args, **named)
    return seams.EXCHANGE_TOPOLOGY.owner.SymmetricMemoryTopology.UNSUPPORTED
