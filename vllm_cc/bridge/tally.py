from dataclasses import dataclass
from time import perf_counter


@dataclass(slots=True)
class Tally:
    """Our crossings in one direction. One thread adds to it."""

    count: int = 0
    bytes: int = 0
    blocked_s: float = 0.0

    def add(self, count: int, size: int, started: float) -> None:
        self.count += count
        self.bytes += size
        self.blocked_s += perf_counter() - started
