"""Opens NVML, and sorts its errors into "not there" and "broken"."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pynvml

NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
# What a driver or GPU answers when it predates the call, or this version of its structure.
TOO_OLD = (
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)


@contextmanager
def nvml_open() -> Iterator[None]:
    """NVML creates no CUDA context, so this is safe before a fork."""
    pynvml.nvmlInit()
    try:
        yield
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def check(status: int | None) -> None:
    """Some releases of nvidia-ml-py return a call's status where others raise it."""
    if status:
        raise pynvml.NVMLError(status)
