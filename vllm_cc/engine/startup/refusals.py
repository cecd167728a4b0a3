"""Ends a command that we refuse with the reason alone. Under a traceback it looks like a crash."""

import functools
import sys
from types import TracebackType

from vllm_cc.errors import CcError


@functools.cache
def show_without_traceback() -> None:
    show_others = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if isinstance(error, CcError):
            print(f"vllm-cc: error: {error}", file=sys.stderr)
        else:
            show_others(kind, error, trace)

    sys.excepthook = show
