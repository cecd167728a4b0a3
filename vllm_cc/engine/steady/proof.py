"""Shows at start-up, on this model and this GPU, that a tape does what the ordinary path does.

It compares tokens, logprobs, drafts and the KV cache. They must be equal wherever two ordinary runs
agree.
"""

import random
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from vllm import SamplingParams

from vllm_cc.bridge.tape.capture import Unrecordable
from vllm_cc.engine.steady.host_state import host_state
from vllm_cc.engine.steady.kinds import Kind
from vllm_cc.engine.steady.player import Player, describe
from vllm_cc.engine.steady.rehearsal import DECODE_STEPS, TOKENS, Evidence, Rehearsal
from vllm_cc.engine.steady.replay import RecordedStep

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

# A replay may differ from the ordinary path by this many times what that differs from itself.
_NOISE_ALLOWED = 4


def _greedy(rng: random.Random) -> SamplingParams:
    return SamplingParams(temperature=0)


def _seeded(rng: random.Random) -> SamplingParams:
    return SamplingParams(
        seed=rng.getrandbits(32),
        temperature=rng.uniform(1.1, 2),
        top_k=rng.randint(20, 60),
        top_p=rng.uniform(0.8, 0.99),
        presence_penalty=rng.uniform(0.5, 2),
        logprobs=2,
    )


def _unseeded(rng: random.Random) -> SamplingParams:
    """These take FlashInfer's sampler, where there is one."""
    return SamplingParams(temperature=rng.uniform(1.1, 2), top_p=rng.uniform(0.8, 0.99))


@torch.inference_mode()
def disprove(runner: "GPUModelRunner", player: Player) -> str | None:
    """Why whole steps must stay off, or None.

    Each rank makes every step whatever it has found, since the others' collectives wait for it.
    """
    faults = [f for options in (_greedy, _seeded, _unseeded) for f in _try(runner, player, options)]
    return faults[0] if faults else None


def _try(
    runner: "GPUModelRunner", player: Player, options: Callable[[random.Random], SamplingParams]
) -> list[str]:
    faults: list[str] = []
    # The tape is made from some requests, and tried on others.
    kinds: list[Kind] = []
    tapes: list[RecordedStep] = []
    states: list[dict[str, list[object]]] = []
    sizes = {group.block_size for group in runner.kv_cache_config.kv_cache_groups}
    block_ends = sorted(size for size in sizes if size < runner.max_model_len)

    def record(number: int) -> None:
        if number == 1:
            return  # The first decode step may still set things up.
        states.append(host_state(runner))
        if (seen := player.sighting) is None:
            faults.append("this model's decode steps are never steady")
        elif number >= DECODE_STEPS - 1:
            try:
                lengths = [0] if number < DECODE_STEPS else [*block_ends, None]
                tapes.extend(player.record(seen, length) for length in lengths)
                kinds.append(seen.kind)
            except Exception as error:
                faults.append(describe(error))

    Rehearsal(runner, 0, options).run(record)
    faults += _host_work(states, tapes)
    trial = Rehearsal(runner, 1, options)
    expected, again, before = trial.run(), trial.run(), player.replays
    if is_too_noisy(expected, again):
        faults.append("the ordinary path's tokens vary too much between runs to prove a replay by")
    if not faults:
        player.shelf.put(kinds[-1], tapes[-1])
    actual = trial.run()
    player.forget()
    if not faults and player.replays - before != DECODE_STEPS:
        faults.append("the proof's steps did not all take their tape")
    return faults + [
        f"a replay differs from the ordinary path in {name}"
        for name in beyond_noise(expected, again, actual)
    ]


def _host_work(states: list[dict[str, list[object]]], tapes: list[RecordedStep]) -> list[str]:
    """The tapes were made for short requests, at the ends of blocks, and for the longest."""
    first, last = states[0], states[-1]
    reasons = [
        f"the host changes {name} in every step" for name in last if first.get(name) != last[name]
    ]
    if any(recorded.tape.uploads != tapes[0].tape.uploads for recorded in tapes):
        reasons.append("the host plans its attention, and uploads something new in every step")
    return [describe(Unrecordable(reason)) for reason in reasons]


def is_too_noisy(expected: Evidence, again: Evidence) -> bool:
    """Whether any tokens at all would be within the noise."""
    names = [name for name in expected if name.startswith(TOKENS)]
    differing = sum(_distance(expected[name], again[name]) for name in names)
    return _NOISE_ALLOWED * differing >= sum(int((expected[name] >= 0).sum()) for name in names)


def beyond_noise(expected: Evidence, again: Evidence, actual: Evidence) -> list[str]:
    """`expected` and `again` are two runs of the ordinary path. Where they agree, so must all."""
    return [
        name
        for name, values in expected.items()
        if name not in actual
        or _distance(values, actual[name]) > _NOISE_ALLOWED * _distance(values, again[name])
    ]


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    if one.shape != other.shape:
        return float("inf")
    if not one.is_floating_point():
        return float((one != other).sum())
    limit = torch.finfo(torch.float32).max
    return float((one.nan_to_num(limit).double() - other.nan_to_num(limit).double()).abs().sum())
