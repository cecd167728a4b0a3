"""Child processes that do not outlive us."""

import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)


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
        errors = [line for line in output if "Error: " in line or "error: " in line]
        return "\n".join(line[:400] for line in (errors or output)[-lines:])

    def stop(self, patience_s: float = 15) -> None:
        try:
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(patience_s)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
