"""Carries one slice at a time, from start to end, on a stream of its own."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch

from vllm_cc.bridge.kv.layout import Layout
from vllm_cc.bridge.port import Port
from vllm_cc.bridge.tally import Tally

# Under a millisecond on the bridge, which is the longest that a step's own crossing waits.
SLICE_BYTES = 8 << 20
_MOST_BLOCKS = 512
# A slot begins with the numbers of its blocks, so that they cross with them.
_HEAD_BYTES = 8 * _MOST_BLOCKS
# A busy engine launches nearly all the time, so a restore that always yielded would be slower than
# computing the prefix again. This many of its slices may hold up each stretch of launches.
_SLICES_BEFORE_YIELDING = 3
# An engine that never stops launching still lets slices have about a fifth of the time, or a
# tenth for stores, which cross twice.
_LONGEST_YIELD_S = 0.004


class Blocks(NamedTuple):
    """Blocks of one cache group, and the row of the pool for each."""

    layout: Layout
    on_gpu: np.ndarray
    pool: np.ndarray
    rows: np.ndarray

    def sliced(self) -> list["Blocks"]:
        count = max(1, min(_MOST_BLOCKS, SLICE_BYTES // self.pool.shape[1]))
        return [
            self._replace(on_gpu=self.on_gpu[at : at + count], rows=self.rows[at : at + count])
            for at in range(0, len(self.rows), count)
        ]


class Channel:
    """The lanes take turns, or a step's crossing would queue behind a slice of each.

    Where a copy holds up launches too, each of a step's launches would wait for a slice. There the
    lanes also yield to the engine while it launches: stores at once, and restores, for which a
    request waits, after a few slices.
    """

    def __init__(self) -> None:
        self.turn = threading.Lock()
        self.counting = threading.Lock()
        self.uploads, self.downloads = Tally(), Tally()
        self.is_engine_idle = False
        self.copies_stall_launches = False
        self._idle_turns = itertools.cycle((self.turn, threading.Lock()))
        self._is_launching, self._change = False, threading.Condition()
        self._slices_left = 0

    @contextmanager
    def crossing(self, restores: bool = False) -> Iterator[None]:
        """With no step to hold up, a second slice queues, so that no wait for the GIL shows."""
        turn = next(self._idle_turns) if self.is_engine_idle else self.turn
        with turn:
            if self._is_launching:
                self._yield_to_launches(restores)
            yield

    @contextmanager
    def launching(self, is_launching: bool = True) -> Iterator[None]:
        """For the engine's thread, to say whether it launches during this block."""
        before = self._is_launching
        self._set_launching(is_launching and self.copies_stall_launches)
        try:
            yield
        finally:
            self._set_launching(before)

    def _yield_to_launches(self, restores: bool) -> None:
        def may_cross() -> bool:
            return not self._is_launching or (restores and self._slices_left > 0)

        with self._change:
            self._change.wait_for(may_cross, _LONGEST_YIELD_S)
            self._slices_left -= 1

    def _set_launching(self, is_launching: bool) -> None:
        if is_launching != self._is_launching:
            with self._change:
                self._is_launching, self._slices_left = is_launching, _SLICES_BEFORE_YIELDING
                self._change.notify_all()


class Lane:
    def __init__(self, port: Port, channel: Channel, row_bytes: int) -> None:
        self._port, self._channel = port, channel
        self._stream = port.new_stream()
        self._done = port.new_event()
        size = _HEAD_BYTES + max(SLICE_BYTES, row_bytes)
        self._near = port.pinned_bytes(size).numpy()
        self._far = port.device_bytes(size, self._stream)

    def restore(self, blocks: Blocks) -> None:
        near, far, numbers = self._views(blocks)
        # The rows have been checked, and any other mode copies twice.
        np.take(blocks.pool, blocks.rows, axis=0, out=near, mode="clip")
        self._upload(_HEAD_BYTES + near.nbytes, restores=True)
        with self._port.launching_on(self._stream):
            blocks.layout.unpack(numbers, far)
        self.settle()

    def store(self, blocks: Blocks) -> None:
        near, far, numbers = self._views(blocks)
        self._upload(numbers.nbytes, restores=False)
        with self._port.launching_on(self._stream):
            blocks.layout.pack(numbers, far)
        # A download would hold the channel while it waited for that kernel.
        self.settle()
        ends = near.ctypes.data, far.data_ptr()
        self._cross(self._port.copy_out, self._channel.downloads, ends, near.nbytes, restores=False)
        blocks.pool[blocks.rows] = near

    def settle(self) -> None:
        """Until nothing of this lane's is left to run on the GPU."""
        self._port.record(self._done, self._stream)
        self._port.sleep_until(self._done)

    def _views(self, blocks: Blocks) -> tuple[np.ndarray, torch.Tensor, torch.Tensor]:
        count, width = len(blocks.rows), blocks.pool.shape[1]
        self._near[: 8 * count].view(np.int64)[:] = blocks.on_gpu
        body = slice(_HEAD_BYTES, _HEAD_BYTES + count * width)
        numbers = self._far[: 8 * count].view(torch.int64)
        return self._near[body].reshape(count, width), self._far[body].view(count, width), numbers

    def _upload(self, size: int, restores: bool) -> None:
        ends = self._far.data_ptr(), self._near.ctypes.data
        self._cross(self._port.copy_in, self._channel.uploads, ends, size, restores)

    def _cross(
        self,
        copy: Callable[..., None],
        tally: Tally,
        ends: tuple[int, int],
        size: int,
        restores: bool,
    ) -> None:
        (target, source), most = ends, _HEAD_BYTES + SLICE_BYTES
        for at in range(0, size, most):
            with self._channel.crossing(restores):
                started, piece = perf_counter(), min(most, size - at)
                copy(target + at, source + at, piece, self._stream)
                self._port.finish(self._stream)
            with self._channel.counting:
                tally.add(1, piece, started)
