"""The workloads, and the cases that pair one with a concurrency."""

import re
from dataclasses import dataclass, field
from typing import Any

from vllm_cc.errors import CcError
from vllm_cc.harness.arms import Arm
from vllm_cc.harness.tunings import BEST_STOCK, CANDIDATES

MAX_CONCURRENCY = 4096

# Too long to finish within a reply, so that the grammar constrains every step.
_ENDLESS_SCHEMA = {
    "type": "array",
    "minItems": 64,
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
        "required": ["name", "age"],
        "additionalProperties": False,
    },
}


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int = 128
    # Uniform between these. Mixed lengths keep requests arriving at every step.
    output_tokens: tuple[int, int] = (32, 256)
    # Requests in a run, over the concurrency, unless --waves says otherwise.
    waves: int = 3
    logprobs: int | None = None
    body: dict[str, Any] = field(default_factory=dict)


WORKLOADS = {
    "decode": Workload(),
    "long": Workload(1024, (1024, 1024), waves=1),
    "logprobs": Workload(logprobs=5),
    "schema": Workload(body={"structured_outputs": {"json": _ENDLESS_SCHEMA}}),
    "smoke": Workload(16, (2, 6), waves=2),
}


@dataclass(frozen=True)
class Case:
    workload: str
    concurrency: int
    arms: tuple[Arm, ...]
    rounds: int
    num_requests: int

    def __str__(self) -> str:
        return f"{self.workload} c={self.concurrency}"


def excerpt(tokens: list[int], start: int, length: int) -> list[int]:
    """It goes on from the beginning where `tokens` runs out."""
    return [tokens[(start + offset) % len(tokens)] for offset in range(length)]


def split_list(text: str) -> list[str]:
    return [item for item in re.split(r"[,\s]+", text) if item]


def list_arms(text: str) -> list[str]:
    """`best-stock` stands for its candidates, less those that are named beside it."""
    named, found = split_list(text), []
    for item in named:
        kind, at, profile = item.partition("@")
        if kind.lower().replace("_", "-") == BEST_STOCK:
            found += [arm for c in CANDIDATES if (arm := c + at + profile) not in named]
        else:
            found.append(item)
    return found


def parse_arms(text: str, profiles: list[str]) -> tuple[Arm, ...]:
    """An arm that names no profile of its own runs once under each of `profiles`."""
    arms: list[Arm] = []
    for item in list_arms(text):
        arm = Arm.parse(item)
        spread = profiles if "@" not in item and arm.kind != "gold" else []
        arms += [Arm(arm.kind, profile) for profile in spread] or [arm]
    if not arms:
        raise CcError("no arm is named")
    return tuple(dict.fromkeys(arms))


def parse_cases(
    text: str, arms: tuple[Arm, ...], profiles: list[str], rounds: int, waves: int | None
) -> list[Case]:
    """WORKLOAD:CONCURRENCY[,CONCURRENCY][:ARM,ARM[:ROUNDS]]"""
    workload, levels, own_arms, own_rounds = [*text.split(":", 3), "", "", ""][:4]
    if own_rounds and not (own_rounds.isdecimal() and int(own_rounds)):
        raise CcError(f"{text}: the number of rounds must be 1 or more, not {own_rounds!r}")
    if workload not in WORKLOADS:
        raise CcError(f"there is no workload {workload!r}; these exist: {', '.join(WORKLOADS)}")
    numbers = split_list(levels)
    if not numbers or not all(n.isdecimal() and 0 < int(n) <= MAX_CONCURRENCY for n in numbers):
        raise CcError(f"{text}: give concurrencies from 1 to {MAX_CONCURRENCY}, as in decode:1,32")
    chosen = parse_arms(own_arms, profiles) if own_arms else arms
    waves = waves or WORKLOADS[workload].waves
    rounds = int(own_rounds or rounds)
    return [Case(workload, level, chosen, rounds, waves * level) for level in map(int, numbers)]
