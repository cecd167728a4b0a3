"""Counts the copies that patch 4 removes: python -m patches.count_copies.

Replays one workload through stock's CC path on the CPU preview, without and with the series.
"""

import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.identity.check import Replay, differences
from benchmarks.identity.script import SCENARIOS
from benchmarks.shapes import write_shape
from patches.tool.scratch import installed_root, write_scratch
from patches.tool.series import changes_of, read_series
from vllm_cc.harness.arms import STOCK, Arm

SCENARIO, REQUESTS, TIMEOUT_S = "greedy", 24, 1200
COUNTED = ("steps", "buffer uploads", "downloads")


def compare(folder: Path) -> int:
    root, patched = installed_root(), folder / "patched"
    write_scratch(root, changes_of(read_series(), root), patched)
    model = write_shape(SCENARIOS[SCENARIO].shape, folder, seeded=True)
    results = []
    for name, vllm in (("stock", root), ("series", patched)):
        os.environ["PYTHONPATH"] = str(vllm)
        replay = Replay(
            Arm(STOCK), SCENARIO, model, REQUESTS, folder / name, True, "patches.count_copies"
        )
        results.append(replay.result(TIMEOUT_S))
        print(f"{name}:", ", ".join(f"{results[-1]['counts'][key]} {key}" for key in COUNTED))
    differing = differences(*results)
    print(f"{len(differing)} of {REQUESTS} replies differ")
    return int(bool(differing))


def replay_and_count() -> None:
    from benchmarks.identity import replay

    counts: Counter[str] = Counter()
    stock_replay, stock_counts = replay.replay, replay._counts

    def count(owner: Any, name: str, key: str) -> None:
        original: Callable[..., Any] = getattr(owner, name)

        def counted(*args: Any, **named: Any) -> Any:
            counts[key] += 1
            return original(*args, **named)

        setattr(owner, name, counted)

    def counted_replay(*args: Any) -> Any:
        # Not earlier: the preview's worker must be the first to import these.
        from vllm.v1.worker.gpu import async_utils, buffer_utils

        count(async_utils.AsyncOutput, "__init__", "steps")
        count(async_utils, "async_copy_to_np", "downloads")
        count(buffer_utils.NonUvaBuffer, "uva", "buffer uploads")
        return stock_replay(*args)

    vars(replay).update(replay=counted_replay, _counts=lambda *args: stock_counts(*args) + counts)
    replay.main()


if __name__ == "__main__":
    if "--answers" in sys.argv:
        replay_and_count()
    else:
        with tempfile.TemporaryDirectory() as temporary:
            sys.exit(compare(Path(temporary)))
