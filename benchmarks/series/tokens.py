"""Compares tokens and logprobs on the patched vLLM with those of stock as it comes."""

import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from benchmarks.identity.check import Replay, differences
from benchmarks.identity.script import SCENARIOS
from benchmarks.series.trials import whole_series
from benchmarks.shapes import write_shape
from vllm_cc.errors import CcError
from vllm_cc.harness.arms import CC_AWARE, GOLD, STOCK, Arm
from vllm_cc.harness.machine import on_cpu_preview

# In `wide`, vLLM chooses the graphs' sizes. In `steady`, whole steps are replayed.
_ON_GPU = {"wide": (CC_AWARE, STOCK), "steady": (CC_AWARE,)}
_ON_CPU = {"wide": (CC_AWARE, STOCK)}
_REQUESTS_ON_GPU, _REQUESTS_ON_CPU = 240, 12


def compare(profile: str | None, scratch: Path, logs: Path, timeout_s: float) -> dict[str, Any]:
    series, on_cpu = whole_series(), on_cpu_preview()
    requests = _REQUESTS_ON_CPU if on_cpu else _REQUESTS_ON_GPU
    path = os.pathsep.join(filter(None, [str(series.write(scratch)), os.environ.get("PYTHONPATH")]))
    deadline, replays = time.monotonic() + timeout_s, {}
    with ExitStack() as stack:
        for scenario, kinds in (_ON_CPU if on_cpu else _ON_GPU).items():
            model = write_shape(SCENARIOS[scenario].shape, scratch / scenario, seeded=True)
            for arm in (Arm(GOLD), *(Arm(kind, profile) for kind in kinds)):
                replays[scenario, arm] = replay = Replay(
                    *(arm, scenario, model, requests, logs / f"{scenario}-{arm}", on_cpu),
                    compilation=series.compilation if arm.kind == STOCK else None,
                    variables=None if arm.kind == GOLD else {"PYTHONPATH": path},
                )
                stack.callback(replay.stop)
        results, failures = {}, {}
        for (scenario, arm), replay in replays.items():
            try:
                results[scenario, arm] = replay.result(max(1, deadline - time.monotonic()))
            except CcError as error:
                failures[f"{scenario}, {arm}"] = str(error).partition("\n")[0].rstrip(":")
    compared = [
        {"scenario": scenario, "arm": str(arm), "requests": requests}
        | {"differing": len(differences(results[scenario, Arm(GOLD)], result))}
        for (scenario, arm), result in results.items()
        if arm.kind != GOLD and (scenario, Arm(GOLD)) in results
    ]
    return {"digest": series.digest, "replays": compared, "failures": failures}
