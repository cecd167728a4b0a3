"""The memory for offloaded blocks, which are users' prompts in another form."""

import ctypes
import logging
import mmap
from contextlib import suppress

import numpy as np
import psutil

from vllm_cc.errors import CcError

logger = logging.getLogger("vllm.cc")

_ROW_ALIGNMENT = 16
_MADV_POPULATE_WRITE = 23


def row_size(block_bytes: int) -> int:
    return -(-block_bytes // _ROW_ALIGNMENT) * _ROW_ALIGNMENT


def allocate_rows(count: int, block_bytes: int) -> np.ndarray:
    """No file backs it, and no core dump or forked child gets it."""
    size = count * row_size(block_bytes)
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise CcError(f"the KV offload pool of {size} bytes was refused: {error}") from None
    # Its pages are taken now, so that a lack of them does not show in the middle of serving.
    for advice in (
        mmap.MADV_DONTDUMP,
        mmap.MADV_DONTFORK,
        mmap.MADV_HUGEPAGE,
        _MADV_POPULATE_WRITE,
    ):
        with suppress(OSError):
            memory.madvise(advice)
    rows = np.frombuffer(memory, np.uint8).reshape(count, -1)
    if psutil.swap_memory().total and not _lock(rows):
        logger.warning(
            "The KV offload pool could be swapped to disk, since it can't be locked in memory. "
            "Turn swap off, or raise the limit with `ulimit -l`."
        )
    return rows


def _lock(rows: np.ndarray) -> bool:
    arguments = ctypes.c_void_p(rows.ctypes.data), ctypes.c_size_t(rows.nbytes)
    return not ctypes.CDLL(None).mlock(*arguments)
