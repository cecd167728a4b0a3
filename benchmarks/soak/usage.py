"""What a server holds, and whether that grows."""

from collections.abc import Sequence
from contextlib import suppress
from statistics import median
from typing import Any

import psutil

from vllm_cc.harness.server import Server, total

Reading = dict[str, Any]
_WARM_UP_SHARE = 0.2


def read_usage(server: Server) -> Reading:
    processes = []
    for process in server.family():
        with suppress(psutil.NoSuchProcess):
            usage = {"name": process.name(), "rss_mib": process.memory_info().rss / 2**20}
            processes.append(usage | {"threads": process.num_threads(), "fds": process.num_fds()})
    metrics = server.metrics()
    return {
        "steps": int(total(metrics, "vllm:iteration_tokens_total_count")),
        "preemptions": int(total(metrics, "vllm:num_preemptions_total")),
        **{name: sum(p[name] for p in processes) for name in ("rss_mib", "threads", "fds")},
        "gpu_memory_mib": server.gpu_memory_mib(),
        "processes": processes,
    }


def growth(readings: Sequence[Reading]) -> dict[str, float]:
    """After warm-up, the median of the last quarter of the readings against that of the first."""
    warm = [r for r in readings if r["steps"] >= _WARM_UP_SHARE * readings[-1]["steps"]]
    if len(warm) < 2:
        return {}
    quarter = max(1, len(warm) // 4)

    def ends(name: str) -> tuple[float, float]:
        early, late = (median(r[name] for r in part) for part in (warm[:quarter], warm[-quarter:]))
        return early, late

    found = {}
    for name, figure in (("rss_mib", "rss_growth"), ("gpu_memory_mib", "gpu_memory_growth")):
        if all(reading[name] for reading in warm):
            early, late = ends(name)
            found[figure] = round(late / early - 1, 4)
    for name, figure in (("threads", "thread_growth"), ("fds", "descriptor_growth")):
        early, late = ends(name)
        found[figure] = late - early
    return found
