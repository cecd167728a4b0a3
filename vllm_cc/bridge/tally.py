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

    def __add__(self, other: "Tally") -> "Tally":
        blocked_s = self.blocked_s + other.blocked_s
        return Tally(self.count + other.count, self.bytes + other.bytes, blocked_s)
