"""A Port on CUDA's driver API.

Under CC, stock vLLM wraps torch's copies, streams and events in Python for the whole process, and
makes them wait for its own downloads. The driver's calls have neither cost.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from cuda.bindings import driver

from vllm_cc.bridge.port import Event, Stream
from vllm_cc.errors import CcError

_SUCCESS = driver.CUresult.CUDA_SUCCESS
_NOT_READY = driver.CUresult.CUDA_ERROR_NOT_READY
# A waiter sleeps: polling would hold the driver's lock against the engine thread.
_EVENT_FLAGS = int(driver.CUevent_flags.CU_EVENT_BLOCKING_SYNC) | int(
    driver.CUevent_flags.CU_EVENT_DISABLE_TIMING
)
_CYCLES_PER_SECOND = 2e9


def _checked(result: tuple[Any, ...], action: str) -> Any:
    if result[0] != _SUCCESS:
        raise CcError(f"CUDA could not {action}: {result[0].name}")
    return result[-1]


class _OwnedEvent:
    def __init__(self) -> None:
        self._destroy = driver.cuEventDestroy  # The module may be gone by the time we are.
        self.handle = _checked(driver.cuEventCreate(_EVENT_FLAGS), "create an event")

    def __del__(self) -> None:
        if hasattr(self, "handle"):
            self._destroy(self.handle)


class CudaPort:
    def __init__(self, device: torch.device) -> None:
        self.device = torch.empty(0, device=device).device  # With its index filled in.
        torch.cuda.set_device(self.device)
        torch.zeros(1, device=self.device)  # torch makes its context current on first use.
        self._context = _checked(driver.cuCtxGetCurrent(), "find the current context")

    def enter_thread(self) -> None:
        torch.cuda.set_device(self.device)
        _checked(driver.cuCtxSetCurrent(self._context), "enter the context")

    def compute_stream(self) -> Stream:
        return torch._C._cuda_getCurrentRawStream(self.device.index)

    def new_stream(self) -> Stream:
        # torch's streams come from a shared pool, so one of those might not stay idle.
        flags = int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING)
        return int(_checked(driver.cuStreamCreate(flags), "create a stream"))

    def new_event(self) -> Event:
        return _OwnedEvent()

    def record(self, event: Event, stream: Stream) -> None:
        _checked(driver.cuEventRecord(event.handle, stream), "record an event")

    def order_after(self, stream: Stream, event: Event) -> None:
        _checked(driver.cuStreamWaitEvent(stream, event.handle, 0), "order two streams")

    def is_done(self, event: Event) -> bool:
        result = driver.cuEventQuery(event.handle)
        if result[0] == _NOT_READY:
            return False
        _checked(result, "query an event")
        return True

    def sleep_until(self, event: Event) -> None:
        _checked(driver.cuEventSynchronize(event.handle), "wait for an event")

    def finish(self, stream: Stream) -> None:
        _checked(driver.cuStreamSynchronize(stream), "wait for a stream")

    def copy_in(self, target: int, source: int, size: int, stream: Stream) -> None:
        _checked(driver.cuMemcpyHtoDAsync(target, source, size, stream), "upload")

    def copy_out(self, target: int, source: int, size: int, stream: Stream) -> None:
        _checked(driver.cuMemcpyDtoHAsync(target, source, size, stream), "download")

    def copy_on_device(self, target: int, source: int, size: int, stream: Stream) -> None:
        _checked(driver.cuMemcpyDtoDAsync(target, source, size, stream), "copy on the GPU")

    def pinned_bytes(self, size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)

    def device_bytes(self, size: int, stream: Stream) -> torch.Tensor:
        # torch reuses a freed block only on the stream that allocated it.
        with self.launching_on(stream):
            return torch.empty(size, dtype=torch.uint8, device=self.device)

    def launching_on(self, stream: Stream) -> AbstractContextManager[Any]:
        return torch.cuda.stream(torch.cuda.ExternalStream(stream, self.device))

    def occupy(self, seconds: float) -> None:
        torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))
