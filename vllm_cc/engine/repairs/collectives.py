"""Keeps a worker's collectives within what CC allows, where vLLM has no setting that would."""

import functools
from collections.abc import Callable

from vllm_cc.engine.repairs import seams
from vllm_cc.policy import collectives
from vllm_cc.policy.plan import Plan

Backend = tuple[str | None, bool]


def install(plan: Plan) -> None:
    """The modules are wrapped only when vLLM is about to import them, with its device open."""

    def repair_and_create(original: Callable[..., None], *args: object, **named: object) -> None:
        repair(plan)
        original(*args, **named)

    if seams.COMMUNICATOR.check():
        seams.NEW_COMMUNICATOR.wrap(repair_and_create)


def repair(plan: Plan) -> None:
    _skip_mnnvl()
    is_fusion_off = plan.collectives.get(collectives.FUSION) is False
    if is_fusion_off and plan.environ.get(collectives.FLASHINFER) == "0":
        _refuse_workspaces()
    if plan.lacks_peer_memory and plan.environ.get(collectives.SYMMETRIC_MEMORY) == "0":
        _exchange_by_nccl()


@functools.cache
def _skip_mnnvl() -> None:
    if seams.NO_MNNVL.check():
        seams.CHOOSE_ALL_REDUCE.wrap(_choose_trtllm)


def _choose_trtllm(original: Callable[..., Backend], *args: object, **named: object) -> Backend:
    """vLLM would size the workspace for mnnvl, which CC refuses, and then give it to trtllm.

    On eight Blackwell GPUs that takes 4 GiB of each. Its buffers are then 2^30 bytes apart, the
    kernel's 32-bit offset of the third wraps, and it clears memory that is not its own.
    """
    backend, may_fall_back = original(*args, **named)
    return ("trtllm", False) if may_fall_back else (backend, may_fall_back)


@functools.cache
def _refuse_workspaces() -> None:
    """Qwen3.5, DeepSeek V3.2 and others fuse their all-reduce whatever vLLM's settings say."""
    if seams.NO_WORKSPACE.check():
        seams.NEW_WORKSPACE.wrap(lambda *args, **named: None)


@functools.cache
def _exchange_by_nccl() -> None:
    """Sparse MLA's prefill and context parallelism map their peers' memory without a trial."""
    if seams.NO_DIRECT_EXCHANGE.check():
        unsupported = seams.EXCHANGE_TOPOLOGY.owner.SymmetricMemoryTopology.UNSUPPORTED
        seams.EXCHANGE_TOPOLOGY.wrap(lambda *args, **named: unsupported)
