"""A real `vllm-cc pace` on loopback, for the benchmark and the tests."""

import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Self

from vllm_cc.errors import CcError

_START_TIMEOUT = 120


def make_certificate(folder: Path, name: str = "pacer") -> tuple[Path, Path]:
    """A self-signed certificate for 127.0.0.1, and its key."""
    certificate, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2 "
        f"-subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True
    )
    return certificate, key


class PacerProcess:
    def __init__(self, upstream: str, *flags: str | Path) -> None:
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-m", "vllm_cc", "pace", "--upstream", upstream]
        self.process = subprocess.Popen(
            [*command, "--listen", "127.0.0.1:0", *flags], stdout=self._log, stderr=self._log
        )
        try:
            self.url, port = self.wait_for_log(r"listening on (\S+:(\d+))").groups()
        except BaseException:
            self.close()
            raise
        self.port = int(port)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text()

    def wait_for_log(self, pattern: str) -> re.Match[str]:
        deadline = time.monotonic() + _START_TIMEOUT
        while True:
            has_ended = self.process.poll() is not None
            if match := re.search(pattern, self.log):
                return match
            if has_ended or time.monotonic() > deadline:
                raise CcError(f"the pacer never logged {pattern!r}:\n{self.log}")
            time.sleep(0.01)

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self._log.close()
