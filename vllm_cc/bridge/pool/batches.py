"""Cuts copies into pieces that fit a slot, and gathers the pieces that cross together."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future
from typing import NamedTuple

import numpy as np
import torch

from vllm_cc.bridge.pool.device import Run
from vllm_cc.bridge.pool.pages import read_ahead

_ALIGNMENT = 16
_MOST_PIECES = 1024
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Span(NamedTuple):
    """From a tensor's first byte to its last, gaps included."""

    storage: int
    start: int
    end: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Span":
        last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        start = tensor.data_ptr()
        size = (last + 1) * tensor.element_size() if tensor.numel() else 0
        return cls(tensor.untyped_storage().data_ptr(), start, start + size)


class Piece(NamedTuple):
    offset: int
    source: torch.Tensor
    # Contiguous. It stands in for a target that is not.
    landing: torch.Tensor


def can_stage(dtype: torch.dtype) -> bool:
    return dtype.itemsize in _INTEGERS and not dtype.is_complex


def split(
    target: torch.Tensor, source: torch.Tensor, limit: int
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Parts of two tensors of one shape, each with at most `limit` bytes of the target."""
    if target.nbytes <= limit:
        yield target, source
    elif rows := limit // (target.nbytes // len(target)):
        yield from zip(target.split(rows), source.split(rows), strict=True)
    else:
        for row in range(len(target)):
            yield from split(target[row], source[row], limit)


class Batch:
    def __init__(self, capacity: int) -> None:
        self.pieces: list[Piece] = []
        # Targets with gaps, each with its landing.
        self.detours: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.size = 0
        self.landed: Future[None] = Future()
        self._capacity = capacity
        self._end = 0
        self._landings: list[torch.Tensor] = []
        self._reads: dict[int, list[Span]] = defaultdict(list)
        self._writes: dict[int, list[Span]] = defaultdict(list)

    def has_room_for(self, size: int) -> bool:
        return self._end + size <= self._capacity and len(self.pieces) < _MOST_PIECES

    def add(self, target: torch.Tensor, source: torch.Tensor, landing: torch.Tensor) -> None:
        self.pieces.append(Piece(self._end, source, landing))
        self._landings.append(landing)
        if landing is not target:
            self.detours.append((target, landing))
        self.size += landing.nbytes
        self._end += -(-landing.nbytes // _ALIGNMENT) * _ALIGNMENT
        for spans, span in ((self._reads, Span.of(source)), (self._writes, Span.of(target))):
            spans[span.storage].append(span)

    def reads(self, span: Span) -> bool:
        return _overlaps(span, self._reads)

    def writes(self, span: Span) -> bool:
        return _overlaps(span, self._writes)

    def fill(self, slot: torch.Tensor) -> list[Run]:
        runs: list[Run] = []
        last_storage = None
        for offset, source, landing in self.pieces:
            _stage(slot[offset : offset + landing.nbytes], source, landing.dtype)
            run, storage = Run(offset, landing.data_ptr(), landing.nbytes), Span.of(landing).storage
            # Two allocations can be neighbours, and the driver refuses a copy that spans them.
            if storage == last_storage and _is_continued_by(runs[-1], run):
                runs[-1] = runs[-1]._replace(size=runs[-1].size + run.size)
            else:
                runs.append(run)
            last_storage = storage
        return runs

    def forget_sources(self) -> None:
        """Unmapping a shard is slow, so a lane does it. GPU memory is freed by the engine."""
        self.pieces = []


def _overlaps(span: Span, spans: dict[int, list[Span]]) -> bool:
    return any(s.start < span.end and span.start < s.end for s in spans.get(span.storage, ()))


def _is_continued_by(run: Run, later: Run) -> bool:
    return (run.offset + run.size, run.address + run.size) == (later.offset, later.address)


def _stage(room: torch.Tensor, source: torch.Tensor, dtype: torch.dtype) -> None:
    read_ahead(*Span.of(source)[1:])
    if source.dtype == dtype:
        # numpy stays on this thread, where torch would start a team of threads for each lane.
        integers = _INTEGERS[dtype.itemsize]
        np.copyto(room.view(integers).view(source.shape).numpy(), source.view(integers).numpy())
    else:
        # torch's own upload converts on the host too, so the bits are the same.
        room.view(dtype).view(source.shape).copy_(source)
