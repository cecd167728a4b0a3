"""The rounds of one case."""

from collections.abc import Iterator
from typing import Any

from benchmarks.production import summary
from benchmarks.production.arms import server_of
from benchmarks.production.cases import MANY, MEAN_OUTPUT, POISSON, POISSON_LOAD, STEADY, Case
from benchmarks.production.deployments import DEPLOYMENTS
from benchmarks.production.record import Record
from benchmarks.production.servers import Servers
from benchmarks.results_file import command_line
from vllm_cc.harness.arms import GOLD


def measure(
    servers: Servers,
    case: Case,
    arms: list[str],
    best: dict[str, Any] | None,
    record: Record,
    rounds: int,
    tokens: int,
) -> Iterator[summary.Measured]:
    """What there is so far, after each round. `best` is what a search found for this case."""
    per_second = POISSON_LOAD * _capacity(servers, record) if case == POISSON else None
    found: summary.Measured = {
        "command": command_line(),
        "flags": servers.flags,
        "servers": {kind: servers.facts(kind) for kind in dict.fromkeys(map(server_of, arms))},
        "per_step": servers.counts(case, tokens) if case in STEADY else {},
        "requests_per_s": per_second,
        "rounds": [],
    }
    for number in range(rounds):
        # The order turns, so that drift favours none.
        order = arms[::-1] if number % 2 else arms
        runs = {arm: servers.run(arm, case, number, tokens, per_second) for arm in order}
        found = found | {"rounds": [*found["rounds"], runs]}
        fastest = None if case == POISSON else summary.fastest_stock(found)
        yield found | {"best_stock": best if best and best["arm"] in arms else fastest}


def _capacity(servers: Servers, record: Record) -> float:
    """Gold's, in requests a second."""
    earlier = record.find(servers.shape, MANY)
    speed = summary.typical(earlier, GOLD, "tokens_per_s") if earlier else None
    speed = speed or servers.run(GOLD, MANY, seed=0, tokens=0)["tokens_per_s"]
    return float(speed * DEPLOYMENTS[servers.shape].shorter / MEAN_OUTPUT)
