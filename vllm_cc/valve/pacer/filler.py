"""What a stream sends when it has no text, and how a client gets back the upstream's bytes.

Every filler that server-sent events allow breaks some parser. So a client that accepts gzip gets
its filler one layer down, where no event parser sees it. Any other client gets white space.
"""

import re
import struct
import zlib
from collections.abc import Mapping
from typing import Protocol

# On a whole reply whose body is followed by white space: how many bytes are the upstream's.
LENGTH_HEADER = "x-upstream-length"

_TAB_AT_LINE_START = re.compile(rb"(?<![^\r\n])\t")
_ADDED = re.compile(rb"(?<![^\r\n])\t(?: *(?:\n +)*\n\n)?")
# Line readers often stop at 64 KiB. Lines are no shorter, since go-openai stops at 300 of them.
_LONGEST_LINE = 64_000

_GZIP_HEADER = b"\x1f\x8b\x08\0\0\0\0\0\0\xff"
_LARGEST_BLOCK = 0xFFFF
_EMPTY_BLOCK = b"\0\0\0\xff\xff"
_FINAL_BLOCK = b"\x01\0\0\xff\xff"
# The empty block after none, one and two empty blocks of fixed codes, which take ten bits each.
_EMPTY_BLOCK_LONGER_BY = (_EMPTY_BLOCK, b"\x02" + _EMPTY_BLOCK, b"\x02\x08" + _EMPTY_BLOCK)


def upstream_bytes(body: bytes, headers: Mapping[str, str]) -> bytes:
    """The body that the upstream sent, from the reply as an HTTP client returns it.

    In another language, undo gzip. Then, given `x-upstream-length: N`, keep the first N bytes.
    Given `x-filler: spaces`, delete each match of `_ADDED`.
    """
    fields = {name.lower(): value for name, value in headers.items()}
    if LENGTH_HEADER in fields:
        return body[: int(fields[LENGTH_HEADER])]
    return _ADDED.sub(b"", body) if fields.get("x-filler") == "spaces" else body


class Filler(Protocol):
    """Encodes one stream. Each call returns the next bytes of its body."""

    headers: tuple[tuple[bytes, bytes], ...]
    opening: bytes
    shortest: int

    def text(self, events: bytes) -> bytes: ...

    def idle(self, size: int) -> bytes:
        """Exactly `size` bytes of filler. `size` is at least `shortest`."""

    def ending(self, events: bytes) -> bytes:
        """The last bytes, which must follow filler. Calling this changes nothing."""


class Spaces:
    """A tab, spaces for as long as there is no text, and a blank line.

    A strict parser ignores it as an unknown field. A naive one trims it, or skips it as not data.
    A comment would be simpler, but some clients take it for part of the next event or error.
    """

    headers: tuple[tuple[bytes, bytes], ...] = ((b"x-filler", b"spaces"),)
    opening = b""
    shortest = 2

    def __init__(self) -> None:
        self._line_size = 0

    def text(self, events: bytes) -> bytes:
        is_after_filler, self._line_size = self._line_size > 0, 0
        return self.ending(events) if is_after_filler else _escaped(events)

    def idle(self, size: int) -> bytes:
        start = b"" if self._line_size else b"\t"
        if self._line_size + size > _LONGEST_LINE:
            start, self._line_size = b"\n", 0
        self._line_size += size
        return start.ljust(size)

    def ending(self, events: bytes) -> bytes:
        return b"\n\n" + _escaped(events)


class EmptyBlocks:
    """gzip that compresses nothing: text is in stored blocks, and filler is empty ones (RFC 1951).

    zlib can't be asked for output of an exact size, so the blocks are written here.
    """

    headers: tuple[tuple[bytes, bytes], ...] = ((b"content-encoding", b"gzip"),)
    opening = _GZIP_HEADER
    shortest = 2 * len(_EMPTY_BLOCK)

    def __init__(self) -> None:
        self._checksum = self._size = 0

    def text(self, events: bytes) -> bytes:
        self._checksum = zlib.crc32(events, self._checksum)
        self._size += len(events)
        # Go's decoder hands over its text only when it meets an empty block.
        return _stored(events) + _EMPTY_BLOCK

    def idle(self, size: int) -> bytes:
        count, extra = divmod(size, len(_EMPTY_BLOCK))
        longer = _EMPTY_BLOCK_LONGER_BY[extra // 2] + _EMPTY_BLOCK_LONGER_BY[extra - extra // 2]
        return longer + _EMPTY_BLOCK * (count - 2)

    def ending(self, events: bytes) -> bytes:
        checksum, size = zlib.crc32(events, self._checksum), self._size + len(events)
        return _stored(events) + _FINAL_BLOCK + struct.pack("<II", checksum, size % 2**32)


def _escaped(events: bytes) -> bytes:
    """Doubles a tab that starts one of the upstream's lines, so that it can't pass for filler."""
    return _TAB_AT_LINE_START.sub(b"\t\t", events) if b"\t" in events else events


def _stored(data: bytes) -> bytes:
    blocks: list[bytes] = []
    for start in range(0, len(data), _LARGEST_BLOCK):
        piece = data[start : start + _LARGEST_BLOCK]
        blocks += (struct.pack("<BHH", 0, len(piece), len(piece) ^ 0xFFFF), piece)
    return b"".join(blocks)
