"""What the pool needs of a GPU, and its form on the CPU preview."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch

from vllm_cc.errors import CcError


class DeviceError(CcError):
    """The driver refused. The weights themselves are fine, so another route may still work."""


class Run(NamedTuple):
    """Bytes of a slot, and where on the GPU they belong."""

    offset: int
    address: int
    size: int


class Lane(Protocol):
    """A slot on the host, one on the GPU and a stream. Only the thread that opened it uses it."""

    slot: torch.Tensor

    def carry(self, runs: Sequence[Run]) -> None:
        """Crosses once, and returns when every run has landed."""

    def read_back(self, address: int, size: int) -> bytes:
        """As the engine's own context sees it."""

    def close(self) -> None: ...


class Context(Protocol):
    def open_lane(self, slot_bytes: int) -> Lane: ...
    def destroy(self) -> None: ...


class Device(Protocol):
    # The engine's own context, which is never destroyed.
    primary: Context

    def create_context(self) -> Context: ...
    def free_bytes(self) -> int: ...
    def new_bytes(self, size: int) -> torch.Tensor: ...

    def holds(self, tensor: torch.Tensor) -> bool:
        """False also for host memory that is only mapped onto the GPU."""

    def finish(self) -> None:
        """Waits for all the work of the engine's own context."""


class HostLane:
    def __init__(self, slot_bytes: int) -> None:
        self.slot = torch.empty(slot_bytes, dtype=torch.uint8, device="cpu")
        self._far_slot = torch.empty_like(self.slot)

    def carry(self, runs: Sequence[Run]) -> None:
        far = self._far_slot.data_ptr()
        ctypes.memmove(far, self.slot.data_ptr(), runs[-1].offset + runs[-1].size)
        for run in runs:
            ctypes.memmove(run.address, far + run.offset, run.size)

    def read_back(self, address: int, size: int) -> bytes:
        return ctypes.string_at(address, size)

    def close(self) -> None:
        del self.slot, self._far_slot


class HostContext:
    def open_lane(self, slot_bytes: int) -> Lane:
        return HostLane(slot_bytes)

    def destroy(self) -> None:
        pass


class HostDevice:
    def __init__(self) -> None:
        self.primary: Context = HostContext()

    def create_context(self) -> Context:
        return HostContext()

    def free_bytes(self) -> int:
        """None to spare, since a context would add nothing here."""
        return 0

    def new_bytes(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu")

    def holds(self, tensor: torch.Tensor) -> bool:
        return bool(tensor.is_cpu)

    def finish(self) -> None:
        pass


def open_device(device: torch.device) -> Device:
    if device.type == "cpu":
        return HostDevice()
    if device.type != "cuda":
        raise DeviceError(f"the weights go to {device.type}, and not to an NVIDIA GPU")
    from vllm_cc.bridge.pool.cuda_device import CudaDevice

    torch.zeros(1, device=device)  # torch makes its context current on first use.
    return CudaDevice()
