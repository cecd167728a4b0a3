"""Runs one shape's starts: one at a time, or side by side in a cold wave and a warm one."""

import os
import threading
import time
from collections.abc import Callable, Sequence

from benchmarks.startup.summary import BUNDLE, OURS_COLD, STOCK_COLD, STOCK_WARM, WARM
from vllm_cc.errors import CcError

COLD_WAVE = (WARM, STOCK_COLD, OURS_COLD)
# Each takes over the caches and the cores of a cold start.
FOLLOWS = {BUNDLE: WARM, STOCK_WARM: STOCK_COLD}


def share_cores(cores: Sequence[int], shapes: int, each: int) -> list[dict[str, list[int]]]:
    """For each shape, the cores of each start."""
    if len(cores) < (needed := shapes * len(COLD_WAVE) * each):
        raise CcError(f"these starts need {needed} cores, and there are {len(cores)}")
    free = iter(cores)
    shares = [{p: [next(free) for _ in range(each)] for p in COLD_WAVE} for _ in range(shapes)]
    for own in shares:
        # The warm wave has one start fewer, whose cores are shared out.
        for number, (part, before) in enumerate(FOLLOWS.items()):
            own[part] = own[before] + own[OURS_COLD][number::2][: each // 2]
    shares[0][WARM] += list(free) if each else []  # No ratio has it, and it takes longest.
    return shares


def side_by_side(
    parts: Sequence[str],
    cores: dict[str, list[int]],
    run: Callable[[str], None],
    before_wave: Callable[[], None],
    latest: float | None,
) -> None:
    """From the time `latest`, a warm start waits only for the cold one that it follows."""
    cold: dict[str, threading.Thread] = {}

    def start(part: str) -> None:
        if before := cold.get(FOLLOWS.get(part, "")):
            before.join()
        if cores[part]:
            os.sched_setaffinity(0, cores[part])  # Of this thread, and of what it starts.
        run(part)

    def wave(names: Sequence[str]) -> dict[str, threading.Thread]:
        threads = {p: threading.Thread(target=start, args=[p]) for p in names if p in parts}
        if threads:
            before_wave()
        for thread in threads.values():
            thread.start()
        return threads

    cold |= wave(COLD_WAVE)
    for thread in cold.values():
        thread.join(None if latest is None else max(0, latest - time.monotonic()))
    for thread in [*wave(list(FOLLOWS)).values(), *cold.values()]:
        thread.join()
