"""Makes a tape from code that runs once, while none of its GPU work does."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from vllm_cc.bridge.tape.capture import Capture, Piece
from vllm_cc.bridge.tape.constants import Constants
from vllm_cc.bridge.tape.precautions import events_recorded_again, no_garbage_collection
from vllm_cc.errors import CcError


@dataclass
class Tape:
    pieces: list[Piece] = field(default_factory=list)
    # The bytes of each upload that became a constant.
    uploads: list[bytes] = field(default_factory=list)
    # The graphs hold only addresses. Without this, a cache that grew would free what they use.
    kept: dict[int, torch.UntypedStorage] = field(default_factory=dict)


class Recorder:
    def __init__(self, capture: Capture, constants: Constants) -> None:
        self.tape = Tape()
        self._capture = capture
        self._constants = constants
        self._is_capturing = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with (
                no_garbage_collection(),
                events_recorded_again(),
                self._capture.diverting(),
                # A compiled function would be compiled again for the watcher, in mid-capture.
                torch.compiler.set_stance("force_eager"),
            ):
                try:
                    self._begin()
                    with _Watcher(self.tape, self._constants):
                        yield
                    self._end()
                finally:
                    if self._is_capturing:
                        with suppress(CcError):
                            self._end()
        finally:
            self._constants.send()

    def cut(self, piece: Piece) -> None:
        """At a replay, `piece` is called here, between the graph before it and the one after."""
        self._end()
        self.tape.pieces.append(piece)
        self._begin()

    def call_at_replay(
        self, function: Callable[..., torch.Tensor], result: torch.Tensor, *arguments: object
    ) -> torch.Tensor:
        """For what can't be in a graph. Returns `result`, into which each replay copies."""
        borrow = self._capture.borrow
        target = borrow(result)
        given = [borrow(each) if isinstance(each, torch.Tensor) else each for each in arguments]
        self.cut(lambda: target.copy_(function(*given)))
        return result

    def _begin(self) -> None:
        self._capture.begin()
        self._is_capturing = True

    def _end(self) -> None:
        self._is_capturing = False
        if (graph := self._capture.end()) is not None:
            self.tape.pieces.append(graph)


class _Watcher(TorchFunctionMode):
    """Sees every call on a tensor, even Triton's for its address."""

    def __init__(self, tape: Tape, constants: Constants) -> None:
        super().__init__()
        self._tape = tape
        self._constants = constants
        self._made_here: set[int] = set()

    def __torch_function__(
        self,
        function: Callable[..., object],
        types: object,
        args: tuple[Any, ...] = (),
        named: dict[str, Any] | None = None,
    ) -> object:
        named = named or {}
        for storage in _storages_in((*args, *named.values())):
            if storage.data_ptr() not in self._made_here:
                self._tape.kept[storage.data_ptr()] = storage
        # Under CC, vLLM has replaced these methods with functions such as `_to`.
        name = getattr(function, "__name__", "").strip("_")
        if name == "copy" and args[0].is_cuda and args[1].is_cpu:
            args = args[0], self._constant(args[1]), *args[2:]
        elif name in ("to", "cuda") and args[0].is_cpu and _goes_to_gpu(name, args[1:], named):
            # A copy, since the caller may write to it.
            args = self._constant(args[0]).clone(), *args[1:]
        result = function(*args, **named)
        self._made_here |= {s.data_ptr() for s in _storages_in([result])} - self._tape.kept.keys()
        return result

    def _constant(self, values: torch.Tensor) -> torch.Tensor:
        on_device, data = self._constants.place(values)
        self._tape.uploads.append(data)
        return on_device


def _storages_in(values: Iterable[object]) -> Iterator[torch.UntypedStorage]:
    for value in values:
        if isinstance(value, list | tuple):
            yield from _storages_in(value)
        elif isinstance(value, torch.Tensor) and value.is_cuda:
            yield value.untyped_storage()


def _goes_to_gpu(method: str, args: tuple[object, ...], named: dict[str, object]) -> bool:
    if method == "cuda":
        return True
    device = torch._C._nn._parse_to(*args, **{k: v for k, v in named.items() if k != "copy"})[0]
    return device is not None and device.type == "cuda"
