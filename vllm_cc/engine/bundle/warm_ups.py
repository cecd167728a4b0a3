"""Spares a CUDA graph the eager run before its capture, where the bundle shows that it is idle.

That run is for work at first use, such as tuning a kernel or making a table, which must stay out of
the graph. So a server that is being warmed notes which runs did any, and what each graph came to.
That is its nodes and allocations. Every run is kept with another FlashInfer, or if only one of
warming and serving has `--kv-cache-memory-bytes`.
"""

import json
import logging
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import NamedTuple, Protocol

from vllm_cc.engine.bundle.options import WARM_UPS_VARIABLE
from vllm_cc.errors import CcError

logger = logging.getLogger("vllm.cc")

Run = Callable[[], object]


class Graph(NamedTuple):
    name: str
    # Graphs of one kind differ only in size.
    kind: Hashable


class Note(NamedTuple):
    graph: str
    needs_warm_up: bool
    # Work at first use would add to one of these.
    nodes: int
    allocations: int


class Gauge(Protocol):
    def allocations(self) -> int:
        """So far."""

    def nodes(self) -> int:
        """Of the graph that is being captured."""

    def compiles(self, run: Run) -> bool: ...


class WarmUps(Protocol):
    def warm_up(self, graph: Graph, run: Run, prepare: Callable[[], Run]) -> None:
        """`prepare` gives the same run with fresh inputs, such as the capture will have."""

    def capture(self, graph: Graph, run: Run) -> None: ...

    def finish(self) -> None: ...


class Noting:
    def __init__(self, file: Path, gauge: Gauge) -> None:
        self._file, self._gauge = file, gauge
        self._notes: list[Note] = []
        self._kinds: set[Hashable] = set()
        self._needs_warm_up = True

    def warm_up(self, graph: Graph, run: Run, prepare: Callable[[], Run]) -> None:
        counts: list[int] = []
        compiles = self._gauge.compiles(lambda: counts.append(_allocations(self._gauge, run)))
        counts.append(_allocations(self._gauge, prepare()))
        # The first of a kind shows whether the serving host captures what this one does.
        is_first = graph.kind not in self._kinds
        self._needs_warm_up = is_first or compiles or counts[0] != counts[1]
        self._kinds.add(graph.kind)

    def capture(self, graph: Graph, run: Run) -> None:
        self._notes.append(_captured(self._gauge, graph, self._needs_warm_up, run))

    def finish(self) -> None:
        if self._notes:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            self._file.write_text(json.dumps(self._notes))


class Sparing:
    """A note holds only after the same graphs as came before it, so one difference ends them."""

    def __init__(self, file: Path, gauge: Gauge) -> None:
        self._gauge = gauge
        self._notes = [Note(*note) for note in json.loads(file.read_bytes())]
        self._captured = self._spared = 0
        self._is_unwarmed = False

    def warm_up(self, graph: Graph, run: Run, prepare: Callable[[], Run]) -> None:
        note = self._note()
        self._is_unwarmed = note is not None and note.graph == graph.name and not note.needs_warm_up
        if not self._is_unwarmed:
            run()

    def capture(self, graph: Graph, run: Run) -> None:
        remedy = f"Set {WARM_UPS_VARIABLE}=1 to keep them all."
        try:
            found = _captured(self._gauge, graph, not self._is_unwarmed, run)
        except Exception as error:
            if self._is_unwarmed:
                error.add_note(f"The bundle had spared this graph its warm-up. {remedy}")
            raise
        if found != self._note():
            if self._is_unwarmed:
                # What was made in the graph's memory can't be taken back.
                raise CcError(f"a graph that the bundle spared its warm-up has changed. {remedy}")
            self.forget()
        self._captured += 1
        self._spared += self._is_unwarmed

    def finish(self) -> None:
        message = "The bundle spared %d of %d whole graphs their warm-up."
        logger.info(message, self._spared, self._captured)

    def forget(self) -> None:
        self._notes = []

    def _note(self) -> Note | None:
        return self._notes[self._captured] if self._captured < len(self._notes) else None


def _allocations(gauge: Gauge, run: Run) -> int:
    before = gauge.allocations()
    run()
    return gauge.allocations() - before


def _captured(gauge: Gauge, graph: Graph, was_warmed: bool, run: Run) -> Note:
    allocations = _allocations(gauge, run)
    return Note(graph.name, was_warmed, gauge.nodes(), allocations)
