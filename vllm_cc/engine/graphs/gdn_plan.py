"""A mixed step as GDN's kernels read it, padded to shapes that depend only on the graph's size.

The kernels take their bounds from these arrays, so padding costs them little: a row of padding has
no tokens, a chunk of padding lies past its sequence's end, and a token of padding is gathered from,
and scattered to, the graph's last token, which no request may use.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

CHUNK = 64
# Triton compiles a kernel again for an address that is aligned otherwise.
_ALIGNMENT = 16
# A row of padding for a prompt moves a whole recurrent state several times, so there are few.
_FEWEST_PROMPTS, _TOKENS_PER_PROMPT = 4, 256


class Rows(NamedTuple):
    """One entry for each request, in the batch's order."""

    tokens: np.ndarray
    computed: np.ndarray
    decodes: np.ndarray


@dataclass(frozen=True)
class Shape:
    tokens: int
    # The most requests in the batch, and the tokens of one that decodes.
    rows: int
    query: int

    @property
    def decodes(self) -> int:
        return min(self.rows, -(-self.tokens // self.query))

    @property
    def prompts(self) -> int:
        return min(self.rows, _FEWEST_PROMPTS + self.tokens // _TOKENS_PER_PROMPT)

    def holds(self, rows: Rows) -> bool:
        decodes = int(rows.decodes.sum())
        has_rows = decodes <= self.decodes and len(rows.tokens) - decodes <= self.prompts
        return has_rows and int(rows.tokens.sum()) < self.tokens

    @cached_property
    def layout(self) -> np.dtype:
        """The types are those of vLLM's own metadata, by which Triton finds its tuning."""
        decodes, prompts = self.decodes, self.prompts
        arrays = {
            "decode_tokens": ("i8", min(self.tokens, decodes * self.query)),
            "prompt_tokens": ("i8", self.tokens),
            "decode_starts": ("i4", decodes + 1),
            "prompt_starts": ("i4", prompts + 1),
            # Places in the batch: the decodes', and then the prompts'.
            "rows": ("i8", decodes + prompts),
            "is_real": ("i4", decodes + prompts),
            "has_state": ("?", prompts),
            "chunks": ("i4", self.tokens // CHUNK + prompts, 2),
            "chunk_starts": ("i8", prompts + 1),
            "checkpoint_offsets": ("i4", prompts),
            "checkpoint_columns": ("i8", prompts),
        }
        formats = [np.dtype((kind, tuple(shape))) for kind, *shape in arrays.values()]
        ends = np.cumsum([0, *(-(-each.itemsize // _ALIGNMENT) * _ALIGNMENT for each in formats)])
        fields = {"names": list(arrays), "formats": formats, "offsets": ends[:-1].tolist()}
        return np.dtype(fields | {"itemsize": int(ends[-1])})  # type: ignore[call-overload]


def plan(shape: Shape, rows: Rows) -> np.ndarray:
    """One record of `shape.layout`, with no checkpoints."""
    made = np.zeros((), shape.layout)
    decodes, prompts = np.flatnonzero(rows.decodes), np.flatnonzero(~rows.decodes)
    of_decodes, spare = np.repeat(rows.decodes, rows.tokens), shape.tokens - 1
    _fill(made["decode_tokens"], np.flatnonzero(of_decodes), spare)
    _fill(made["prompt_tokens"], np.flatnonzero(~of_decodes), spare)
    _fill_starts(made["decode_starts"], rows.tokens[decodes])
    _fill_starts(made["prompt_starts"], rows.tokens[prompts])
    for first, places in ((0, decodes), (shape.decodes, prompts)):
        made["rows"][first : first + len(places)] = places
        made["is_real"][first : first + len(places)] = 1
    _fill(made["has_state"], rows.computed[prompts] > 0, False)

    counts = -(-rows.tokens[prompts] // CHUNK)
    _fill_starts(made["chunk_starts"], counts)
    owners = np.repeat(np.arange(len(prompts)), counts)
    _fill(made["chunks"][:, 0], owners, 0)
    numbers = np.arange(len(owners)) - made["chunk_starts"][owners]
    _fill(made["chunks"][:, 1], numbers, shape.tokens // CHUNK + 1)
    return made


def _fill(target: np.ndarray, values: np.ndarray, padding: int) -> None:
    target[: len(values)], target[len(values) :] = values, padding


def _fill_starts(target: np.ndarray, lengths: np.ndarray) -> None:
    _fill(target[1:], np.cumsum(lengths), int(lengths.sum()))
