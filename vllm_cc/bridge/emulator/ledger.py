"""The ledger: every crossing that a command's processes make, counted in a file that all map.

The layout is `Ledger` in csrc/emulator/shared.h.
"""

import mmap
import os
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from vllm_cc.errors import CcError

FORMAT_VERSION = 1
MAX_THREADS = 4095

_MAGIC = b"VCCLEDGR"
_HEADER = struct.Struct("=8sIII108x")  # magic, version, capacity, rows claimed
_ROW = struct.Struct("=ii16s8Q40x")  # pid, tid, name, uploads, downloads, launches


@dataclass(frozen=True)
class Crossings:
    count: int = 0
    bytes: int = 0
    blocked_s: float = 0.0

    def __add__(self, other: "Crossings") -> "Crossings":
        return Crossings(
            self.count + other.count, self.bytes + other.bytes, self.blocked_s + other.blocked_s
        )

    def __sub__(self, other: "Crossings") -> "Crossings":
        return Crossings(
            self.count - other.count, self.bytes - other.bytes, self.blocked_s - other.blocked_s
        )


@dataclass(frozen=True)
class ThreadLedger:
    pid: int
    tid: int
    name: str
    uploads: Crossings
    downloads: Crossings
    kernel_launches: int
    graph_launches: int


@dataclass(frozen=True)
class Ledger:
    uploads: Crossings
    downloads: Crossings
    kernel_launches: int
    graph_launches: int
    threads: tuple[ThreadLedger, ...]


def create_ledger(path: Path, max_threads: int = MAX_THREADS) -> None:
    """Start an empty ledger. A command that still maps an older one at `path` keeps its own."""
    capacity = max_threads + 1
    draft = path.with_name(f"{path.name}.{os.getpid()}.part")
    try:
        if path.exists() and not _is_empty_or_ledger(path):
            raise CcError(f"{path} exists and is not a ledger, so it was left alone")
        path.parent.mkdir(parents=True, exist_ok=True)
        header = _HEADER.pack(_MAGIC, FORMAT_VERSION, capacity, 0)
        draft.write_bytes(header + bytes(capacity * _ROW.size))
        draft.replace(path)
    except OSError as error:
        raise CcError(f"cannot write the ledger {path}: {error.strerror}") from None


def read_ledger(path: str | Path) -> Ledger:
    """The counts so far, over all of the command's processes. The command may still be running."""
    try:
        with open(path, "rb") as file:
            if os.fstat(file.fileno()).st_size < _HEADER.size:
                raise CcError(f"{path} is not a ledger")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                threads = tuple(_threads(_rows_in_use(path, content)))
    except OSError as error:
        raise CcError(f"cannot read the ledger {path}: {error.strerror}") from None
    return Ledger(
        uploads=sum((thread.uploads for thread in threads), Crossings()),
        downloads=sum((thread.downloads for thread in threads), Crossings()),
        kernel_launches=sum(thread.kernel_launches for thread in threads),
        graph_launches=sum(thread.graph_launches for thread in threads),
        threads=threads,
    )


def _is_empty_or_ledger(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) in (b"", _MAGIC)


def _rows_in_use(path: str | Path, content: mmap.mmap) -> bytes:
    magic, version, capacity, claimed = _HEADER.unpack_from(content)
    if magic != _MAGIC:
        raise CcError(f"{path} is not a ledger")
    if version != FORMAT_VERSION:
        raise CcError(f"{path} has format version {version}; this release reads {FORMAT_VERSION}")
    if len(content) < _HEADER.size + capacity * _ROW.size:
        raise CcError(f"the ledger {path} is cut short")
    return content[_HEADER.size : _HEADER.size + min(claimed + 1, capacity) * _ROW.size]


def _threads(rows: bytes) -> Iterable[ThreadLedger]:
    for index, (pid, tid, name, *counts) in enumerate(_ROW.iter_unpack(rows)):
        if not any(counts):
            continue
        yield ThreadLedger(
            pid=pid,
            tid=tid,
            name=name.partition(b"\0")[0].decode(errors="replace") if index else "other threads",
            uploads=Crossings(counts[0], counts[1], counts[2] / 1e9),
            downloads=Crossings(counts[3], counts[4], counts[5] / 1e9),
            kernel_launches=counts[6],
            graph_launches=counts[7],
        )
