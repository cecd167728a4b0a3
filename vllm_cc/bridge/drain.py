"""The thread that sits in blocking downloads, and the watchdog that gives them a deadline."""

import logging
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import Empty, SimpleQueue

from vllm_cc.errors import CcError

logger = logging.getLogger("vllm.cc")

# Time for the engine to report a failure and stop by itself. Under vLLM's 9 s before SIGKILL.
EXIT_GRACE_S = 3.0


class _Ticket(Future[None]):
    def __init__(self, drain: "Drain", job: Callable[[], None]) -> None:
        super().__init__()
        self._drain = drain
        self.job: Callable[[], None] | None = job

    def done(self) -> bool:
        # Stock forgets a future once it is done, and its failure with it.
        finished = super().done()
        self._drain.raise_if_failed()
        return finished


class Drain:
    """Runs jobs in order. After one fails or passes the deadline, all fail.

    A thread that is stuck in the driver can't be interrupted, and may hold the engine thread with
    it. Then, or after any failure if `failure_is_fatal`, the watchdog ends the process.
    """

    def __init__(
        self, timeout_s: float, enter_thread: Callable[[], None], failure_is_fatal: bool = False
    ) -> None:
        self._timeout_s = timeout_s
        self._failure_is_fatal = failure_is_fatal
        self._queue: SimpleQueue[_Ticket | None] = SimpleQueue()
        self._running: tuple[_Ticket, float] | None = None
        self._failure: CcError | None = None
        self._closed = False
        self._stopped = threading.Event()
        self.submit(enter_thread)
        for name, loop in (("vllm-cc-drain", self._work), ("vllm-cc-watch", self._watch)):
            threading.Thread(target=loop, name=name, daemon=True).start()

    def submit(self, job: Callable[[], None]) -> Future[None]:
        self.raise_if_failed()
        if self._closed:
            raise CcError("the output drain is shut down")
        ticket = _Ticket(self, job)
        self._queue.put(ticket)
        if self._failure is not None:
            self._refuse(ticket)
        return ticket

    def raise_if_failed(self) -> None:
        if self._failure is not None and not self._closed:
            raise self._failure

    def close(self) -> None:
        """Returns at once. Jobs already submitted still run, but on a short deadline."""
        self._closed = True
        self._timeout_s = min(self._timeout_s, EXIT_GRACE_S)
        self._queue.put(None)

    def _work(self) -> None:
        while (ticket := self._queue.get()) is not None:
            job, ticket.job = ticket.job, None
            self._running = ticket, time.monotonic()
            try:
                if self._failure is None and job is not None:
                    job()
            except Exception as error:
                self._fail(f"a download from the GPU failed: {error}")
            self._running = None
            del job  # It holds device memory.
            if self._failure is not None:
                self._refuse(ticket)
            else:
                with suppress(InvalidStateError):
                    ticket.set_result(None)
        self._stopped.set()

    def _watch(self) -> None:
        while self._failure is None:
            if self._stopped.wait(min(self._timeout_s / 4, 0.5)):
                return
            running = self._running
            if running is not None and time.monotonic() - running[1] > self._timeout_s:
                self._fail(
                    f"a download from the GPU took over {self._timeout_s:g} s (--cc-drain-timeout)"
                )
                self._refuse(running[0])
                self._refuse_queued()
        time.sleep(EXIT_GRACE_S)
        if self._running is not None or (self._failure_is_fatal and not self._closed):
            logger.critical("vllm-cc is ending this process: %s", self._failure)
            os._exit(os.EX_SOFTWARE)

    def _fail(self, message: str) -> None:
        if self._failure is None:
            self._failure = CcError(message)
            logger.error("vllm-cc: %s", message)

    def _refuse(self, ticket: _Ticket) -> None:
        with suppress(InvalidStateError):
            ticket.set_exception(self._failure)

    def _refuse_queued(self) -> None:
        with suppress(Empty):
            while (ticket := self._queue.get_nowait()) is not None:
                self._refuse(ticket)
            self._queue.put(None)
