"""The exchanges between data-parallel engines with experts. Gloo has none of uneven sizes."""

from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


def gather_rows(
    group: "CpuCommunicator", own: list[torch.Tensor], dim: int, sizes: list[int]
) -> list[torch.Tensor]:
    """Each rank fills its own rows among zeros, so their sum has everyone's."""
    gathered = [tensor.new_zeros(sum(sizes), *tensor.shape[1:]) for tensor in own]
    for tensor, whole in zip(own, gathered, strict=True):
        whole.split(sizes, dim)[group.rank_in_group].copy_(tensor)
    return [group.all_reduce(whole) for whole in gathered]


def sum_and_scatter_rows(
    group: "CpuCommunicator", whole: torch.Tensor, dim: int, sizes: list[int]
) -> torch.Tensor:
    return group.all_reduce(whole.clone()).split(sizes, dim)[group.rank_in_group]
