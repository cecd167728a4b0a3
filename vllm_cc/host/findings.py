from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum

from vllm_cc.host.machine import Gpu


class Level(StrEnum):
    # Serving can't work.
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"


@dataclass(frozen=True)
class Finding:
    check: str
    level: Level
    cause: str
    remedy: str
    # An error that clears by itself while a machine boots, so start-up waits for it.
    transient: bool = False

    def __str__(self) -> str:
        return f"{self.cause} {self.remedy}"


def errors_in(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.level is Level.ERROR]


def name_gpus(gpus: Iterable[Gpu]) -> str:
    indices = [str(gpu.index) for gpu in gpus]
    return f"GPU{'s' * (len(indices) > 1)} {', '.join(indices)}"
