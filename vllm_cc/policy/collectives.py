"""How several GPUs exchange tensors under each CC mode.

Operators' reports disagree, and none of the fast paths is known to be right in every mode. So
each mode takes NCCL, for a reason of its own, and the user's word brings a fast path back.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from vllm_cc.host.cc import CcState, MultiGpuMode
from vllm_cc.policy.settings import parse_bool, read_variable

CUSTOM_ALL_REDUCE = "custom all-reduce"
SYMMETRIC_MEMORY = "VLLM_ALLREDUCE_USE_SYMM_MEM"
FLASHINFER = "VLLM_ALLREDUCE_USE_FLASHINFER"
FUSION = "fuse_allreduce_rms"
ALL_TO_ALL = "all2all_backend"
PLAIN_ALL_TO_ALL = "allgather_reducescatter"

_PEER_MEMORY = {
    MultiGpuMode.PROTECTED_PCIE: "it maps peers' memory by IPC, unproven under Protected PCIe",
    MultiGpuMode.NVLINK_ENCRYPTION: "operators disagree on it under NVLink encryption",
}
_NO_PEER_MEMORY = "no multi-GPU CC mode is reported, so peers' memory may be out of reach"


@dataclass(frozen=True)
class Parallelism:
    """The layout, and the user's own choices. None where they made none."""

    tensor_parallel_size: int = 1
    expert_parallel: bool = False
    custom_all_reduce: bool | None = None
    fuse_all_reduce: bool | None = None
    all_to_all: str | None = None


class Choice(NamedTuple):
    setting: str
    value: bool | str
    # None where the choice is the user's.
    reason: str | None


def choose_collectives(
    cc: CcState, user: Parallelism, environ: Mapping[str, str]
) -> Iterator[Choice]:
    if user.tensor_parallel_size > 1:
        peer_memory = _PEER_MEMORY.get(cc.multi_gpu or MultiGpuMode.NONE, _NO_PEER_MEMORY)
        for setting, chosen, reason in (
            (CUSTOM_ALL_REDUCE, user.custom_all_reduce, peer_memory),
            (SYMMETRIC_MEMORY, _turned_on(environ, SYMMETRIC_MEMORY), "CC has no multicast"),
            (FLASHINFER, _turned_on(environ, FLASHINFER), "its first choice needs multicast"),
            (FUSION, user.fuse_all_reduce, "it runs on FlashInfer's all-reduce"),
        ):
            yield Choice(setting, bool(chosen), reason if chosen is None else None)
    if user.expert_parallel:
        reason = "on Blackwell, vLLM's own choice maps peers' memory, unproven under CC"
        yield Choice(
            ALL_TO_ALL, user.all_to_all or PLAIN_ALL_TO_ALL, None if user.all_to_all else reason
        )


def _turned_on(environ: Mapping[str, str], name: str) -> bool | None:
    # A 0 may be from an earlier plan in this process, so only a 1 counts as the user's.
    return read_variable(environ, name, parse_bool) or None
