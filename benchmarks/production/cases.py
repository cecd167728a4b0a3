"""The cases, and the lengths of the requests in chat-like traffic."""

import math
import random
from statistics import NormalDist
from typing import NamedTuple

SAMPLING: dict[str, dict[str, float]] = {
    "greedy": {"temperature": 0},
    "random": {"temperature": 0.7, "top_p": 0.8, "top_k": 20},
}
PROMPTS, OUTPUTS = (16, 4000), (50, 500)
MEAN_OUTPUT = sum(OUTPUTS) / 2
# The ends of PROMPTS lie 2.5 deviations from the median, which is 253 tokens. The mean is 450.
_LOG_OF_PROMPT = NormalDist(math.log(math.prod(PROMPTS)) / 2, math.log(PROMPTS[1] / PROMPTS[0]) / 5)
POISSON_LOAD = 0.7


class Case(NamedTuple):
    # A way of sampling for a steady case, else "chat" or "poisson".
    kind: str
    # Those that start together.
    requests: int
    # Those that come later, over which traffic is measured.
    arrivals: int = 0

    def __str__(self) -> str:
        return self.kind if self.kind == "poisson" else f"{self.kind}:{self.requests}"


STEADY = (Case("greedy", 1), Case("greedy", 8), Case("greedy", 32), Case("random", 8))
# A run starts with its replies already staggered, so it needs no time to settle. These counts make
# about 600, 300 and 150 steps without drafts. Each round draws new lengths.
FEW, MANY, CROWD = Case("chat", 8, 16), Case("chat", 64, 64), Case("chat", 512, 256)
# Gold's capacity is its rate in MANY.
POISSON = Case("poisson", 32, 48)
TRAFFIC = (FEW, MANY, POISSON, CROWD)
CASES = {str(case): case for case in (*STEADY, *TRAFFIC)}


class Request(NamedTuple):
    prompt: int
    output: int
    # Since the arrival before it, at one arrival a second.
    gap_s: float = 0


class Script(NamedTuple):
    first: list[Request]
    later: list[Request]


def script(case: Case, seed: int) -> Script:
    """Lengths are drawn one from each equal slice of their law, so a short run is a fair sample."""
    rng = random.Random(f"{case} {seed}")

    def slices(count: int) -> list[float]:
        return [(n + rng.uniform(1e-9, 1 - 1e-9)) / count for n in rng.sample(range(count), count)]

    first = zip(slices(case.requests), slices(case.requests), strict=True)
    later = zip(*(slices(case.arrivals) for _ in Request._fields), strict=True)
    return Script(
        [Request(_prompt(p), _rest_of_output(o)) for p, o in first],
        [Request(_prompt(p), _output(o), -math.log(gap)) for p, o, gap in later],
    )


def shortened(whole: Script, prompts: int, outputs: int) -> Script:
    """Lengths divided by these."""

    def cut(requests: list[Request]) -> list[Request]:
        return [Request(-(-p // prompts), -(-o // outputs), gap) for p, o, gap in requests]

    return Script(cut(whole.first), cut(whole.later))


def _prompt(quantile: float) -> int:
    return min(max(round(math.exp(_LOG_OF_PROMPT.inv_cdf(quantile))), PROMPTS[0]), PROMPTS[1])


def _output(quantile: float) -> int:
    return round(OUTPUTS[0] + quantile * (OUTPUTS[1] - OUTPUTS[0]))


def _rest_of_output(quantile: float) -> int:
    """What is left of a reply that is found under way on a server that has long been busy."""
    shortest, longest = OUTPUTS
    if quantile * MEAN_OUTPUT < shortest:
        return math.ceil(quantile * MEAN_OUTPUT)
    return math.ceil(longest - math.sqrt(2 * MEAN_OUTPUT * (longest - shortest) * (1 - quantile)))
