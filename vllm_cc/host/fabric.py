"""Checks the fabric and the NVLinks of the GPUs that a server would use."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from vllm_cc.host.cc import MultiGpuMode
from vllm_cc.host.findings import Finding, Level, name_gpus
from vllm_cc.host.machine import Fabric, FabricState, Gpu, Health, Machine

PARTITION_SIZES = (1, 2, 4, 8)
BRIDGE_COST = "Yin and Wang measured 10 MB/s that way, against 510 GB/s over NVLink"
_COMING_UP = (FabricState.NOT_STARTED, FabricState.IN_PROGRESS)


@dataclass(frozen=True)
class Partition:
    size: int
    # None where there is no fabric, or it is not up.
    valid: bool | None
    reason: str


def partition_of(machine: Machine) -> Partition:
    gpus = machine.gpus or ()
    fabrics = [gpu.fabric for gpu in gpus if gpu.fabric is not None]
    if not fabrics:
        return Partition(len(gpus), None, "no GPU reports an NVSwitch fabric")
    if len(gpus) not in PARTITION_SIZES:
        return Partition(len(gpus), False, "a partition has 1, 2, 4 or 8 GPUs")
    if len(fabrics) < len(gpus):
        outside = name_gpus(gpu for gpu in gpus if gpu.fabric is None)
        return Partition(len(gpus), False, f"the fabric leaves out {outside}")
    if any(fabric.state is not FabricState.COMPLETED for fabric in fabrics):
        return Partition(len(gpus), None, "not every GPU has joined the fabric")
    if len({(fabric.cluster, fabric.clique) for fabric in fabrics}) > 1:
        return Partition(len(gpus), False, "the GPUs are in different cliques")
    return Partition(len(gpus), True, f"all in clique {fabrics[0].clique}")


def check_fabric(machine: Machine, used: Sequence[Gpu]) -> Iterator[Finding]:
    alike: dict[Fabric, list[Gpu]] = {}
    for gpu in used:
        if gpu.fabric is not None:
            alike.setdefault(gpu.fabric, []).append(gpu)
    for fabric, gpus in alike.items():
        yield from _check_registration(fabric, gpus, alone=len(machine.gpus or ()) == 1)
    partition = partition_of(machine)
    if partition.valid is False:
        yield Finding(
            "partition",
            Level.WARNING,
            f"These {partition.size} GPUs are not a valid partition: {partition.reason}.",
            "Ask the host's operator for a partition of 1, 2, 4 or 8 GPUs. In a container, this "
            "may only mean that it was given part of one.",
        )


def _check_registration(fabric: Fabric, gpus: list[Gpu], alone: bool) -> Iterator[Finding]:
    where = f"The fabric of {name_gpus(gpus)}"
    faults = f" ({'; '.join(fabric.faults)})" if fabric.faults else ""
    # A GPU that was passed through by itself, with its links down, does not depend on a fabric.
    blocking = Level.WARNING if alone and not gpus[0].active_nvlinks else Level.ERROR
    reactivate = (
        "Read the Fabric Manager's log. Have the host's operator deactivate and activate the "
        "partition, then restart this VM."
    )
    if fabric.state in _COMING_UP:
        yield Finding(
            "fabric",
            blocking,
            f"{where} is not up: registration is {fabric.state}. CUDA can fail with error 802.",
            "Wait, and if it stays so, see that the Fabric Manager runs and matches the driver. "
            "Under Protected PCIe it runs in this VM, and for a partition, on the host.",
            transient=True,
        )
    elif fabric.state is FabricState.FAILED:
        yield Finding("fabric", blocking, f"{where} has failed{faults}.", reactivate)
    elif fabric.state is FabricState.UNKNOWN:
        cause = f"{where} can't be read{faults}."
        yield Finding("fabric", Level.WARNING, cause, "See Fabric in `nvidia-smi -q`.")
    elif fabric.health is Health.UNHEALTHY:
        level = Level.WARNING if alone else Level.ERROR
        yield Finding("fabric", level, f"{where} is unhealthy{faults}.", reactivate)
    elif fabric.health is Health.LIMITED:
        cause = f"{where} has limited capacity{faults}."
        remedy = "Expect slower collectives, and tell the host's operator."
        yield Finding("fabric", Level.WARNING, cause, remedy)


def check_traffic(machine: Machine, peers: Sequence[Gpu]) -> Iterator[Finding]:
    """`peers` are GPUs that exchange tensors at every step."""
    if len(peers) < 2:
        return
    links = {pair: _linked(*pair) for pair in combinations(peers, 2)}
    apart = [pair for pair, linked in links.items() if linked is False]
    counts = {gpu.active_nvlinks for gpu in peers if gpu.active_nvlinks}
    if len(counts) > 1:
        fewer = name_gpus(gpu for gpu in peers if (gpu.active_nvlinks or 0) < max(counts))
        cause = f"Fewer than {max(counts)} NVLinks are active on {fewer}."
        yield Finding("nvlink", Level.WARNING, cause, "See `nvidia-smi nvlink --status`.")
    if not machine.cc.serialized:
        return
    if apart:
        more = f", and {len(apart) - 1} more pair{'s' * (len(apart) > 2)}," * (len(apart) > 1)
        yield Finding(
            "bridge",
            Level.WARNING,
            f"GPUs {apart[0][0].index} and {apart[0][1].index}{more} have no NVLink between "
            f"them, so their traffic would cross the bridge. {BRIDGE_COST}.",
            "Run one server on each GPU, or get NVLink: Protected PCIe on Hopper, or an active "
            "fabric partition on Blackwell.",
        )
    elif None in links.values():
        yield Finding(
            "bridge",
            Level.WARNING,
            "NVML does not say whether NVLink joins these GPUs. If not, their traffic crosses "
            f"the bridge. {BRIDGE_COST}.",
            "See `nvidia-smi topo -m`.",
        )
    if True in links.values() and machine.cc.certain:
        yield from _check_encryption(machine.cc.multi_gpu)


def _check_encryption(mode: MultiGpuMode | None) -> Iterator[Finding]:
    if mode is MultiGpuMode.PROTECTED_PCIE:
        yield Finding(
            "nvlink-encryption",
            Level.NOTE,
            "Protected PCIe does not encrypt NVLink. It gives one VM every GPU and switch instead.",
            "Attest the switches as well as the GPUs.",
        )
    elif mode is not MultiGpuMode.NVLINK_ENCRYPTION:
        yield Finding(
            "nvlink-encryption",
            Level.WARNING,
            "NVLink is active, and the driver does not report that it is encrypted.",
            "Ask the host's operator for NVLink encryption (NVLE), or serve on one GPU.",
        )


def _linked(one: Gpu, other: Gpu) -> bool | None:
    if 0 in (one.active_nvlinks, other.active_nvlinks):
        return False
    if one.nvlink_peers is not None:
        return other.index in one.nvlink_peers
    if one.fabric and other.fabric and None not in (one.fabric.clique, other.fabric.clique):
        return (one.fabric.cluster, one.fabric.clique) == (
            other.fabric.cluster,
            other.fabric.clique,
        )
    return None
