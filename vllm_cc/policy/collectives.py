"""How several GPUs exchange tensors under each CC mode.

One of vLLM's fast paths is turned off only where there is evidence that it fails in that mode.
The user's word wins either way. The evidence:

- With NVLink encryption, Tinfoil measured custom all-reduce 17% to 55% faster than NCCL on four
  confidential B300s (docs/optimization-plan.md in tinfoilsh/confidential-inkling-2-small), and
  FlashInfer has an all-reduce for CC (flashinfer-ai/flashinfer, pull request 3993).
- In other modes, or an unknown one, a worker can't map its peers' memory. NVIDIA's R570 release
  notes support no CUDA IPC under Protected PCIe.
- Symmetric-memory all-reduce needs multicast, which the driver refuses in every CC mode
  (sgl-project/sglang, pull request 30364).
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from vllm_cc.host.cc import CcState, MultiGpuMode
from vllm_cc.policy.settings import as_text, parse_bool, read_variable

CUSTOM_ALL_REDUCE = "custom all-reduce"
SYMMETRIC_MEMORY = "VLLM_ALLREDUCE_USE_SYMM_MEM"
FLASHINFER = "VLLM_ALLREDUCE_USE_FLASHINFER"
FUSION = "fuse_allreduce_rms"
ALL_TO_ALL = "all2all_backend"
PLAIN_ALL_TO_ALL = "allgather_reducescatter"
PIPELINE_TRANSPORT = "VLLM_PP_TRANSPORT"

# Why each path that maps its peers' memory is left alone under NVLink encryption.
_WORKS_ENCRYPTED = {
    CUSTOM_ALL_REDUCE: "Tinfoil measured it 17% to 55% faster than NCCL on confidential B300s",
    FLASHINFER: "under CC it takes a workspace that needs no multicast",
    FUSION: "it runs on FlashInfer's all-reduce",
}
_NO_KNOWN_FAILURE = "no failure is known under NVLink encryption"
_CC_IS_OFF = "the driver reports CC off"


@dataclass(frozen=True)
class Parallelism:
    """The layout, and the user's own choices. None where they made none."""

    tensor_parallel_size: int = 1
    expert_parallel: bool = False
    custom_all_reduce: bool | None = None
    fuse_all_reduce: bool | None = None
    all_to_all: str | None = None
    pipeline_parallel_size: int = 1


class Choice(NamedTuple):
    setting: str
    # None leaves it to vLLM.
    value: bool | str | None
    # None where the choice is the user's.
    reason: str | None


def peer_memory_obstacle(cc: CcState) -> str | None:
    """Why one worker may be unable to map another's GPU memory."""
    if cc.multi_gpu is MultiGpuMode.PROTECTED_PCIE:
        return "NVIDIA does not support CUDA IPC under Protected PCIe"
    if cc.multi_gpu is None:
        return "the workers' multi-GPU mode is unknown, and may be Protected PCIe"
    if cc.multi_gpu is MultiGpuMode.NONE and cc.serialized:
        return "NVIDIA supports no peer access under CC without a multi-GPU mode"
    return None


def choose_collectives(
    cc: CcState, user: Parallelism, environ: Mapping[str, str]
) -> Iterator[Choice]:
    obstacle = peer_memory_obstacle(cc)

    def choose(setting: str, chosen: bool | str | None, by_nccl: bool | str = False) -> Choice:
        if chosen is not None:
            return Choice(setting, chosen, None)
        if obstacle is not None:
            return Choice(setting, by_nccl, f"it maps peers' memory: {obstacle}")
        why = _WORKS_ENCRYPTED.get(setting, _NO_KNOWN_FAILURE) if cc.serialized else _CC_IS_OFF
        return Choice(setting, None, why)

    def variable(name: str, plan_turns_it_off: bool) -> bool | None:
        # An earlier plan in this process may have set the 0, and then it is not the user's.
        value = read_variable(environ, name, parse_bool)
        return value or None if plan_turns_it_off else value

    if user.tensor_parallel_size > 1:
        yield choose(CUSTOM_ALL_REDUCE, user.custom_all_reduce)
        lacks_multicast = cc.serialized or obstacle is not None
        symmetric = variable(SYMMETRIC_MEMORY, lacks_multicast)
        if symmetric is None and lacks_multicast:
            yield Choice(SYMMETRIC_MEMORY, False, "it needs multicast, which CC refuses")
        else:
            yield choose(SYMMETRIC_MEMORY, symmetric)
        yield choose(FLASHINFER, variable(FLASHINFER, obstacle is not None))
        yield choose(FUSION, user.fuse_all_reduce)
    if user.expert_parallel:
        yield choose(ALL_TO_ALL, user.all_to_all, PLAIN_ALL_TO_ALL)
    if user.pipeline_parallel_size > 1:
        transport = as_text(environ.get(PIPELINE_TRANSPORT, ""))
        shows_no_choice = transport in ("", "auto") or (transport == "nccl" and obstacle)
        yield choose(PIPELINE_TRANSPORT, None if shows_no_choice else transport, "nccl")
