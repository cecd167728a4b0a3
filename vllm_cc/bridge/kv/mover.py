"""Runs transfers off the engine thread, slice by slice, the most urgent first."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import NamedTuple

import torch

from vllm_cc.bridge.kv.lane import Blocks, Channel, Lane
from vllm_cc.bridge.port import Event, Port
from vllm_cc.errors import CcError

logger = logging.getLogger("vllm.cc")

# Copying between a slot and the pool takes a thread over three times as long as the crossing.
_LANES = 8
_PATIENCE_AT_EXIT_S = 2.0


class Outcome(NamedTuple):
    job_id: int
    succeeded: bool
    size: int
    seconds: float


@dataclass
class _Job:
    job_id: int
    restores: bool
    is_awaited: bool
    # The engine's kernels before it may still write the blocks, or zero them.
    ready: Event
    slices: deque[Blocks]
    size: int
    running: int = 0
    has_failed: bool = False
    submitted: float = field(default_factory=monotonic)

    def precedence(self) -> tuple[bool, bool]:
        return not self.is_awaited, not self.restores


class Mover:
    """A job is reported only when none of its slices can still touch a block."""

    def __init__(self, port: Port, row_bytes: int, timeout_s: float) -> None:
        self.channel = Channel()
        # Bytes `stored` and `restored`, and transfers that `failed`.
        self.totals: Counter[str] = Counter()
        self._port, self._timeout_s = port, timeout_s
        self._change = threading.Condition()
        self._jobs: dict[int, _Job] = {}
        self._outcomes: list[Outcome] = []
        self._progressed = monotonic()
        self._slices_since_step = 0
        self._fatal: str | None = None
        self._is_closed = False
        lanes = [Lane(port, self.channel, row_bytes) for _ in range(_LANES)]
        self._threads = [
            threading.Thread(target=self._work, args=(lane,), name="vllm-cc-kv", daemon=True)
            for lane in lanes
        ]
        for thread in self._threads:
            thread.start()

    def submit(
        self, job_id: int, restores: bool, parts: Sequence[Blocks], is_awaited: bool = False
    ) -> None:
        ready = self._port.new_event()
        self._port.record(ready, self._port.compute_stream())
        slices = deque(piece for part in parts for piece in part.sliced())
        size = sum(len(part.rows) * part.layout.block_bytes for part in parts)
        job = _Job(job_id, restores, is_awaited, ready, slices, size)
        with self._change:
            if not self._jobs:
                self._progressed = monotonic()
            self._jobs[job_id] = job
            self._report_if_over(job)
            self._change.notify_all()

    def take_outcomes(self) -> list[Outcome]:
        with self._change:
            self._require_health()
            outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def wait(self, job_ids: Collection[int]) -> None:
        with self.channel.launching(False), self._change:
            for job_id in self._jobs.keys() & set(job_ids):
                self._jobs[job_id].is_awaited = True
            while not self._jobs.keys().isdisjoint(job_ids):
                self._require_health()
                self._change.wait(min(self._timeout_s, 0.5))

    def wait_for_all(self) -> None:
        with self._change:
            job_ids = list(self._jobs)
        self.wait(job_ids)

    def pause_for_restore(self, most_s: float) -> None:
        """Returns early when there is an outcome to take, or no restore to wait for."""
        with self._change:
            self._change.wait_for(lambda: self._outcomes or not self._is_restoring(), most_s)

    def pause_before_step(self, slices: int, most_s: float) -> None:
        """While a restore runs, until that many slices have ended since the last call."""
        with self._change:
            self._change.wait_for(
                lambda: self._slices_since_step >= slices or not self._is_restoring(), most_s
            )
            self._slices_since_step = 0

    def close(self) -> None:
        """Slices that have not begun are dropped."""
        with self._change:
            self._is_closed = True
            self._change.notify_all()
        deadline = monotonic() + _PATIENCE_AT_EXIT_S
        for thread in self._threads:
            thread.join(max(0.0, deadline - monotonic()))

    def _is_restoring(self) -> bool:
        return any(job.restores for job in self._jobs.values())

    def _require_health(self) -> None:
        """A slice whose end is unknown might overwrite a recomputed block, so this is fatal."""
        if self._jobs and monotonic() - self._progressed > self._timeout_s:
            self._fatal = f"made no progress for {self._timeout_s:g} s (--cc-drain-timeout)"
        if self._fatal is not None:
            raise CcError(f"a KV transfer {self._fatal}")

    def _work(self, lane: Lane) -> None:
        with torch.inference_mode():
            while (taken := self._take_slice()) is not None:
                job, blocks = taken
                try:
                    succeeded = self._carry(lane, job, blocks)
                except Exception as error:
                    self._fatal = f"failed, and so did the wait for it: {error}"
                    return
                self._note_end(job, succeeded)

    def _take_slice(self) -> tuple[_Job, Blocks] | None:
        with self._change:
            while not self._is_closed:
                if waiting := [job for job in self._jobs.values() if job.slices]:
                    job = min(waiting, key=_Job.precedence)
                    job.running += 1
                    return job, job.slices.popleft()
                self._change.wait()
        return None

    def _carry(self, lane: Lane, job: _Job, blocks: Blocks) -> bool:
        try:
            self._port.enter_thread()
            self._port.sleep_until(job.ready)
            (lane.restore if job.restores else lane.store)(blocks)
        except Exception as error:
            logger.warning("A KV %s failed: %s", "restore" if job.restores else "store", error)
            lane.settle()
            return False
        return True

    def _note_end(self, job: _Job, succeeded: bool) -> None:
        with self._change:
            self._progressed = monotonic()
            self._slices_since_step += 1
            job.running -= 1
            if not succeeded:
                job.has_failed = True
                job.slices.clear()
            self._report_if_over(job)
            self._change.notify_all()

    def _report_if_over(self, job: _Job) -> None:
        if job.slices or job.running:
            return
        del self._jobs[job.job_id]
        if job.has_failed:
            self.totals["failed"] += 1
        else:
            self.totals["restored" if job.restores else "stored"] += job.size
        seconds = monotonic() - job.submitted
        self._outcomes.append(Outcome(job.job_id, not job.has_failed, job.size, seconds))
