"""Brings a mapped file's pages in at once. Page by page is slow, and a failure would be SIGBUS."""

import ctypes
import errno
import mmap
from pathlib import Path

from vllm_cc.errors import CcError

# Linux 5.14. An older kernel refuses it, and the pages then come as they are touched.
_MADV_POPULATE_READ = 22
_CAUSES = {
    errno.EFAULT: "it was cut short, or its disk failed, while it was being loaded",
    errno.ENOMEM: "the host is out of memory",
}
_madvise = ctypes.CDLL(None, use_errno=True).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


def read_ahead(start: int, end: int) -> None:
    first_page = start - start % mmap.PAGESIZE
    failed = _madvise(first_page, end - first_page, _MADV_POPULATE_READ)
    if failed and (cause := _CAUSES.get(ctypes.get_errno())) and (file := _file_at(start)):
        raise CcError(f"cannot read {file}: {cause}")


def _file_at(address: int) -> str | None:
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        extent, *fields = line.split(maxsplit=5)
        start, end = (int(edge, 16) for edge in extent.split("-"))
        if start <= address < end and fields[-1].startswith("/"):
            return fields[-1]
    return None
