"""Keeps a recording and the rest of the process from spoiling each other."""

import gc
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def no_garbage_collection() -> Iterator[None]:
    """A Triton kernel that is collected unloads its module, which spoils a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def events_recorded_again() -> Iterator[None]:
    """CUDA refuses any wait for an event that was last recorded in a capture, even afterwards.

    FlashInfer's planner keeps one from step to step. So at the end, each that this thread has
    recorded is recorded again, on the stream that is current then.
    """
    thread, events = threading.get_ident(), dict[int, torch.Event]()

    def noting(record: Callable[..., None]) -> Callable[..., None]:
        def note_and_record(event: torch.Event, *args: object, **named: object) -> None:
            if threading.get_ident() == thread:
                events[id(event)] = event
            record(event, *args, **named)

        return note_and_record

    try:
        with ExitStack() as stack:
            # torch.Event can be changed only once vLLM's CC path has put a subclass in its place.
            for kind in (torch.cuda.Event, torch.Event):
                if inspect.isfunction(record := vars(kind).get("record")):
                    stack.callback(setattr, kind, "record", record)
                    kind.record = noting(record)
            yield
    finally:
        for event in events.values():
            event.record()
