"""Many small writes as one upload, and the kernel that puts each in its place.

    | target, start, length | target, start, length | ... | payload                |
      three int64 for each write                            words of four bytes

`target` is a device address. `start` and `length` count words, from the payload's beginning.
"""

from array import array
from collections.abc import Iterable

import torch
import triton
import triton.language as tl

WORD = 4


class Packet:
    """Its writes land in no set order, so they must not overlap."""

    def __init__(self) -> None:
        self._table: list[int] = []
        self._payload: list[bytes] = []
        self._words = 0

    def __len__(self) -> int:
        return len(self._table) // 3

    def add(self, payload: bytes, writes: Iterable[tuple[int, int, int]]) -> None:
        """Each write is a target, and the first and the end word of its part of `payload`."""
        for target, first, end in writes:
            self._table += (target, self._words + first, end - first)
        self._payload.append(payload)
        self._words += len(payload) // WORD

    def encode(self) -> bytes:
        return b"".join([array("q", self._table).tobytes(), *self._payload])


def scatter(packet_on_device: torch.Tensor, num_writes: int) -> None:
    _scatter_kernel[(num_writes,)](packet_on_device, BLOCK=1024)


@triton.jit
def _scatter_kernel(packet, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    table = packet.to(tl.pointer_type(tl.int64))
    payload = (table + 3 * tl.num_programs(0)).to(tl.pointer_type(tl.int32))
    entry = table + 3 * tl.program_id(0)
    target = tl.load(entry).to(tl.pointer_type(tl.int32))
    source = payload + tl.load(entry + 1)
    length = tl.load(entry + 2)
    done = length * 0
    while done < length:
        offsets = done + tl.arange(0, BLOCK)
        inside = offsets < length
        tl.store(target + offsets, tl.load(source + offsets, mask=inside), mask=inside)
        done += BLOCK
