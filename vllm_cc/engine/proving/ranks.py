"""Keeps the ranks that take a step together in agreement through a proof."""

from datetime import timedelta

import torch
from vllm.distributed import GroupCoordinator, get_dp_group, get_tp_group, get_world_group

from vllm_cc.errors import CcError
from vllm_cc.policy.switches import Switch

_PEERS_PATIENCE = timedelta(seconds=60)


def await_peers_failure(switch: Switch, fault: str) -> None:
    """A rank that left the proof alone has left the others waiting in one of its collectives."""
    group = _peers()
    if group.world_size > 1:
        try:
            torch.distributed.barrier(group.cpu_group, async_op=True).wait(_PEERS_PATIENCE)
        except RuntimeError as error:
            raise CcError(
                f"only some ranks failed the proof of {switch}: {fault}. "
                f"Serve without it, with --cc-variant no-{switch}."
            ) from error


def any_ranks_fault(own: str | None) -> str | None:
    group = _peers()
    faults = [own] * group.world_size
    if group.world_size > 1:
        # Gloo's threads are outside inference mode, and older torch refuses them its tensors.
        with torch.inference_mode(False):
            torch.distributed.all_gather_object(faults, own, group.cpu_group)
    return next(filter(None, faults), None)


def _peers() -> GroupCoordinator:
    """An engine has data-parallel peers only in lockstep."""
    return get_world_group() if get_dp_group().world_size > 1 else get_tp_group()
