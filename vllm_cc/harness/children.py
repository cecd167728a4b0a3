"""Child processes that do not outlive us."""

import ctypes
import os
import re
import signal
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import psutil

_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)


def interrupt_on_signals() -> None:
    """Each signal to end becomes a KeyboardInterrupt, so that children are stopped in order."""
    # SIGINT too, since a shell starts a background job with it ignored.
    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if ending != signal.SIGHUP or signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)


class Child:
    """Start it from a thread that lasts as long as it should: it is told when that thread ends."""

    def __init__(
        self, command: list[str], environ: Mapping[str, str], log: Path, cwd: Path | None = None
    ) -> None:
        self.log = log
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                command,
                env=environ,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=lambda: _LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM),
            )

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def last_words(self, lines: int = 12) -> str:
        """Its error lines if there are any, since a server's last lines only point at them."""
        output = self.output().splitlines()
        errors = [line for line in output if re.search("[Ee]rror: |Error$", line)]
        errors = [line for line in errors if " WARNING " not in line]
        return "\n".join(line[:400] for line in (errors or output)[-lines:])

    def family(self) -> list[psutil.Process]:
        """It and all that it started, orphans too, while they run."""
        found = []
        for process in psutil.process_iter():
            with suppress(OSError, psutil.Error):
                if os.getsid(process.pid) == self.process.pid and process.status() != "zombie":
                    found.append(process)
        return found

    def wait_until_gone(self, patience_s: float) -> list[psutil.Process]:
        """Returns those of its family that outlast the wait."""
        deadline = time.monotonic() + patience_s
        while (left := self.family()) and time.monotonic() < deadline:
            time.sleep(0.1)
        return left

    def stop(self, patience_s: float = 15) -> None:
        """When it returns, the GPU's memory is free for the next."""
        try:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(patience_s)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        self.wait_until_gone(patience_s)
