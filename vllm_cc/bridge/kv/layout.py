"""Where a block's pages lie on the GPU, and how they are packed and unpacked there."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Layout:
    def __init__(self, layers: Sequence[torch.Tensor]) -> None:
        """Each layer is bytes, of shape [blocks, page]."""
        # Kept, since the families' views own no memory.
        self._layers, self._first = layers, layers[0]
        self.block_bytes = sum(layer.shape[1] for layer in layers)
        sizes = [n for t in layers for n in (t.shape[1], t.stride(0), t.data_ptr())]
        self._word = _WORDS[math.gcd(8, *sizes)]
        # One kernel serves each family, and usually all layers are one.
        self._families = [self._as_one(family) for family in _evenly_spaced(layers)]

    def blocks_at(self, addresses: np.ndarray) -> np.ndarray:
        """The blocks whose pages in the first layer start at these addresses."""
        offsets = addresses.astype(np.int64) - self._first.data_ptr()
        blocks, rest = np.divmod(offsets, self._first.stride(0))
        if rest.any() or (blocks < 0).any() or (blocks >= len(self._first)).any():
            raise ValueError("an address is not that of a block in the KV cache")
        return blocks

    def pack(self, blocks: torch.Tensor, rows: torch.Tensor) -> None:
        for family, part in self._parts(rows):
            torch.index_select(family, 0, blocks, out=part)

    def unpack(self, blocks: torch.Tensor, rows: torch.Tensor) -> None:
        for family, part in self._parts(rows):
            family.index_copy_(0, blocks, part)

    def _parts(self, rows: torch.Tensor) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        words, start = rows.view(self._word), 0
        for family in self._families:
            _, layers, page = family.shape
            yield family, words[:, start : start + layers * page].unflatten(1, (layers, page))
            start += layers * page

    def _as_one(self, family: list[torch.Tensor]) -> torch.Tensor:
        first, word = family[0], self._word.itemsize
        gap = family[1].data_ptr() - first.data_ptr() if len(family) > 1 else first.shape[1]
        # By address: vLLM's extensible cache gives each layer a storage of its own.
        span = gap * (len(family) - 1) + first.stride(0) * (len(first) - 1) + first.shape[1]
        return torch.empty(0, dtype=self._word, device=first.device).set_(
            torch._C._construct_storage_from_data_pointer(first.data_ptr(), first.device, span),
            0,
            (len(first), len(family), first.shape[1] // word),
            (first.stride(0) // word, gap // word, 1),
        )


def _evenly_spaced(layers: Sequence[torch.Tensor]) -> list[list[torch.Tensor]]:
    def kind(layer: torch.Tensor) -> tuple[int, ...]:
        return *layer.shape, layer.stride(0)

    families: list[list[torch.Tensor]] = []
    for layer in sorted(layers, key=lambda layer: (kind(layer), layer.data_ptr())):
        family = families[-1] if families else []
        starts = [member.data_ptr() for member in (*family[-2:], layer)]
        gaps = set(np.diff(starts).tolist())
        if family and kind(family[0]) == kind(layer) and len(gaps) == 1 and 0 not in gaps:
            family.append(layer)
        else:
            families.append([layer])
    return families
