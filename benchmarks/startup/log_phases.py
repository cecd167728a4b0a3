"""A coarse timeline, to the second, from lines that stock logs too."""

import re
from datetime import datetime

from vllm_cc.engine.timeline.phases import seconds_by_phase

# Each phase begins with the first line that has its words.
_BEGINS_WITH = {
    "config": "non-default args",
    "processes": "Final IR op priority",
    "device": "Initializing a V1 LLM engine",
    "weights": "Loading model from scratch",
    "compilation": "Model loading took",
    "warm_up_and_graphs": "KV cache size",
    "server": "init engine",
}


def phases_in(log: str, began: float, ready: float) -> dict[str, float]:
    marks, year = [("imports", began)], datetime.fromtimestamp(began).year
    for phase, words in _BEGINS_WITH.items():
        if line := re.search(rf"INFO (\d\d-\d\d \d\d:\d\d:\d\d) .*{words}", log):
            marks.append((phase, datetime.fromisoformat(f"{year}-{line[1]}").timestamp()))
    return {phase: round(seconds, 1) for phase, seconds in seconds_by_phase(marks, ready).items()}
