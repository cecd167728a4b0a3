"""Opens NVML, and sorts its errors into "not there" and "broken"."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pynvml

NO_DRIVER = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
# What a driver or GPU answers when it predates the call, or this version of its structure.
TOO_OLD = (
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
)
# Told the name of each call before it is made, so that a hang can be named.
LISTENERS: list[Callable[[str], None]] = []


@contextmanager
def nvml_open() -> Iterator[None]:
    """NVML creates no CUDA context, so this is safe before a fork."""
    call("nvmlInit")
    try:
        yield
    finally:
        with suppress(pynvml.NVMLError):
            call("nvmlShutdown")


def call(name: str, *args: object) -> Any:
    for listener in LISTENERS:
        listener(name)
    return binding(name)(*args)


def binding(name: str) -> Any:
    """An older nvidia-ml-py lacks a name just as an older driver lacks a function."""
    if not hasattr(pynvml, name):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    return getattr(pynvml, name)


def check(status: int | None) -> None:
    """Some releases of nvidia-ml-py return a call's status where others raise it."""
    if status:
        raise pynvml.NVMLError(status)
