"""Copies that are under way in a pool, and the waits that keep them in order with other work."""

import logging
from collections import deque
from collections.abc import Callable
from concurrent.futures import wait

import torch

from vllm_cc.bridge.pool.batches import Batch, Span, split
from vllm_cc.bridge.pool.device import DeviceError
from vllm_cc.bridge.pool.pool import Pool

logger = logging.getLogger("vllm.cc")


class BulkUploads:
    """For one thread. A batch that the driver refuses is copied by torch instead."""

    def __init__(self, pool: Pool, on_landed: Callable[[int], object]) -> None:
        self.has_given_up = False
        self._pool = pool
        self._on_landed = on_landed
        self._open = Batch(pool.size.slot_bytes)
        self._in_flight: deque[Batch] = deque()
        self._engine_may_be_busy = True

    def add(self, target: torch.Tensor, source: torch.Tensor) -> None:
        for part, source_part in split(target, source, self._pool.size.slot_bytes):
            # A part with gaps is written as its batch retires, so after all earlier ones anyway.
            if part.is_contiguous():
                self.wait_for(Span.of(part))
            if not self._open.has_room_for(part.nbytes):
                self._send()
            landing = part
            if not part.is_contiguous():
                landing = self._pool.device.new_bytes(part.nbytes).view(part.dtype).view(part.shape)
                # A kernel may have yet to read what torch last kept there.
                self.note_engine_work()
            self._open.add(part, source_part, landing)

    def note_engine_work(self) -> None:
        """It may be queued on the GPU, and a lane's stream is in no order with it."""
        self._engine_may_be_busy = True

    def wait_for(self, span: Span) -> None:
        """Until no copy reads or writes this memory."""
        if self._open.writes(span) or self._open.reads(span):
            self._send()
        while any(batch.writes(span) or batch.reads(span) for batch in self._in_flight):
            self._retire_oldest()

    def finish(self) -> None:
        self._send()
        while self._in_flight:
            self._retire_oldest()
        self._pool.device.finish()

    def abandon(self) -> None:
        """Lanes that have begun write to the targets, which must outlive that."""
        wait([batch.landed for batch in self._in_flight if not batch.landed.cancel()])
        self._in_flight.clear()
        self._open = Batch(0)

    def _send(self) -> None:
        if not self._open.pieces:
            return
        most = self._pool.size.batches_in_flight
        while self._in_flight and (
            len(self._in_flight) >= most or self._in_flight[0].landed.done()
        ):
            self._retire_oldest()
        if self._engine_may_be_busy:
            self._pool.device.finish()
            self._engine_may_be_busy = False
        self._in_flight.append(self._open)
        self._pool.submit(self._open)
        self._open = Batch(self._pool.size.slot_bytes)

    def _retire_oldest(self) -> None:
        # One that fails stays in line, so that the error can't be caught once and forgotten.
        batch = self._in_flight[0]
        try:
            batch.landed.result()
        except DeviceError as error:
            if not self.has_given_up:
                logger.warning("cc_pool leaves the rest to the stock loader: %s", error)
            self.has_given_up = self._engine_may_be_busy = True
            for piece in batch.pieces:
                piece.landing.copy_(piece.source)
        for target, landing in batch.detours:
            target.copy_(landing)
            self.note_engine_work()
        self._in_flight.popleft()
        self._on_landed(batch.size)
