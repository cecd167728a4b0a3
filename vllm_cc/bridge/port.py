"""The few device operations that crossing needs, and their form on the CPU preview."""

import ctypes
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch

Stream = int
Event = Any


class Port(Protocol):
    """Copies take raw addresses, so the caller keeps both ends alive until the copy is done."""

    device: torch.device

    def enter_thread(self) -> None: ...
    def compute_stream(self) -> Stream: ...
    def new_stream(self) -> Stream: ...
    def new_event(self) -> Event: ...
    def record(self, event: Event, stream: Stream) -> None: ...
    def order_after(self, stream: Stream, event: Event) -> None: ...
    def is_done(self, event: Event) -> bool: ...
    def sleep_until(self, event: Event) -> None: ...
    def finish(self, stream: Stream) -> None: ...
    def copy_in(self, target: int, source: int, size: int, stream: Stream) -> None: ...
    def copy_out(self, target: int, source: int, size: int, stream: Stream) -> None: ...
    def copy_on_device(self, target: int, source: int, size: int, stream: Stream) -> None: ...
    def pinned_bytes(self, size: int) -> torch.Tensor: ...

    def device_bytes(self, size: int, stream: Stream) -> torch.Tensor:
        """Memory that `stream` may write at once, whatever other streams have queued."""

    def launching_on(self, stream: Stream) -> AbstractContextManager[Any]:
        """Within it, this thread's torch calls go to that stream."""

    def occupy(self, seconds: float) -> None:
        """Keep the compute stream busy for about this long."""


class HostPort:
    """A "device" in host memory, on which every operation is done when it returns."""

    device = torch.device("cpu")

    def enter_thread(self) -> None:
        pass

    def compute_stream(self) -> Stream:
        return 0

    def new_stream(self) -> Stream:
        return 1

    def new_event(self) -> Event:
        return object()

    def record(self, event: Event, stream: Stream) -> None:
        pass

    def order_after(self, stream: Stream, event: Event) -> None:
        pass

    def is_done(self, event: Event) -> bool:
        return True

    def sleep_until(self, event: Event) -> None:
        pass

    def finish(self, stream: Stream) -> None:
        pass

    def copy_in(self, target: int, source: int, size: int, stream: Stream) -> None:
        ctypes.memmove(target, source, size)

    copy_out = copy_on_device = copy_in

    def pinned_bytes(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def device_bytes(self, size: int, stream: Stream) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8)

    def launching_on(self, stream: Stream) -> AbstractContextManager[Any]:
        return nullcontext()

    def occupy(self, seconds: float) -> None:
        pass


def open_port(device: torch.device) -> Port:
    if device.type == "cpu":
        return HostPort()
    from vllm_cc.bridge.cuda_port import CudaPort

    return CudaPort(device)
