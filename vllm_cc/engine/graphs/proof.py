"""Shows at start-up, on this model and this GPU, that our mixed graphs compute what vLLM does.

A graph pads its batch, which changes rounding. So we compare the model's last hidden states and
the KV cache. The median token may differ by 3% (15% if quantized), or by a few times what the
ordinary path differs from itself by when it serves the requests one by one.
"""

import random
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import torch
from vllm import SamplingParams

from vllm_cc.engine.graphs import lockstep, seams
from vllm_cc.engine.graphs.collection import NO_GRAPH, MixedGraphs
from vllm_cc.engine.proving.ranks import any_ranks_fault
from vllm_cc.engine.proving.requests import NO_ROOM, MadeUpRequests, Request, Schedule

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu.input_batch import InputBatch
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

_NOISE_ALLOWED = 4
# As shares of a hidden state's length. The first is a few roundings of bfloat16. A stale input
# gives about 0.3 with trained weights, and 1 with random ones.
_ALWAYS_ALLOWED, _NEVER_ALLOWED = 0.03, 0.5
# With fp8 activations the smallest change of rounding grows to about 0.05, and padding may be the
# only such change.
_ALLOWED_QUANTIZED = 0.15
# An engine for one request has no other way to batch, so its noise is unknown.
_ALLOWED_ALONE = 0.25
_STEPS, _WIDE_STEP = 5, 2


class _Run(NamedTuple):
    # By request, one tensor for each of its steps.
    states: dict[str, list[torch.Tensor]]
    written_blocks: torch.Tensor


@torch.inference_mode()
def disprove(runner: "GPUModelRunner", graphs: MixedGraphs, is_wide: bool) -> str | None:
    """Why the graphs must go, or None."""
    past_own = max(graphs.own_sizes, default=0) + 1
    for longest in (past_own + 8, 33)[not is_wide :]:
        requests, schedule = _make_up(runner, longest)
        together = MadeUpRequests(runner, requests, schedule)
        # Data-parallel engines size their caches apart.
        if not any_ranks_fault(None if requests and together.fit_the_cache() else NO_ROOM):
            break
    else:
        return NO_ROOM
    one_by_one = [{name: count} for step in schedule for name, count in step.items()]
    expected = _run(runner, graphs, together, lambda number: NO_GRAPH)
    again = _run(runner, graphs, MadeUpRequests(runner, requests, one_by_one), lambda n: NO_GRAPH)
    # One step is padded to a wide graph, or else to vLLM's largest, which on Blackwell is wide too.
    large = past_own if is_wide else past_own - 1
    actual = _run(runner, graphs, together, lambda number: large * (number == _WIDE_STEP))
    if not torch.equal(expected.written_blocks, actual.written_blocks):
        return "a replay writes other blocks of the KV cache than the ordinary path does"
    parts = [_by_part(run.states, requests, schedule) for run in (expected, again, actual)]
    return judge(parts[0], parts[1], parts[2], least_allowed(runner.vllm_config, len(requests)))


def least_allowed(config: "VllmConfig", requests: int) -> float:
    """What a replay may differ by even where the ordinary path agrees with itself."""
    if requests == 1:
        return _ALLOWED_ALONE
    has_plain_cache = config.cache_config.cache_dtype in ("auto", "float16", "bfloat16")
    is_quantized = config.model_config.quantization is not None or not has_plain_cache
    return _ALLOWED_QUANTIZED if is_quantized else _ALWAYS_ALLOWED


def judge(
    expected: dict[str, torch.Tensor],
    again: dict[str, torch.Tensor],
    actual: dict[str, torch.Tensor],
    floor: float = _ALWAYS_ALLOWED,
) -> str | None:
    """Each has the hidden states of the same tokens, by the name of their part of the run."""
    noise = max(_distance(states, again[part]) for part, states in expected.items())
    allowed = min(_NEVER_ALLOWED, max(floor, _NOISE_ALLOWED * noise))
    for part, states in expected.items():
        if (distance := _distance(states, actual[part])) > allowed:
            return (
                f"a replay differs from the ordinary path by {distance:.0%} in {part}, "
                f"where that differs from itself by {noise:.0%}"
            )
    return None


def _distance(one: torch.Tensor, other: torch.Tensor) -> float:
    """The median token's, since rounding can send a single one to another expert."""
    limit = torch.finfo(torch.float32).max
    one, other = (states.nan_to_num(limit).double() for states in (one, other))
    return float(((one - other).norm(dim=1) / one.norm(dim=1).clamp(min=1e-30)).median())


def _make_up(runner: "GPUModelRunner", longest: int) -> tuple[dict[str, Request], Schedule]:
    """Prompts alone, a prompt in two chunks, and then prompts beside more and more decodes."""
    query, rng = runner.decode_query_len, random.Random(0)
    # Some speculators add drafts to a prompt's step.
    spare = 2 * _STEPS * query
    room = min(runner.max_num_tokens - spare, runner.max_model_len - spare)
    # Each request's first step, and its chunks.
    scripts = [(0, [min(70, room // 2), min(35, room // 2)]), (0, [min(21, room // 2)])]
    scripts += [(_WIDE_STEP, [min(longest, room)]), (_WIDE_STEP + 1, [min(9, room)])]
    requests, schedule = {}, [dict[str, int]() for _ in range(_STEPS)]
    for index, (first, chunks) in enumerate(scripts[: runner.max_num_reqs * (room > 3)]):
        prompt = rng.choices(range(runner.vocab_size), k=sum(chunks))
        name = f"_vllm_cc_mixed_{index}"
        requests[name] = Request(prompt, SamplingParams(temperature=0, seed=index))
        for step, count in zip(schedule[first:], [*chunks, *[query] * _STEPS], strict=False):
            step[name] = count
    return requests, schedule


def _run(
    runner: "GPUModelRunner",
    graphs: MixedGraphs,
    requests: MadeUpRequests,
    fewest_tokens: Callable[[int], int],
) -> _Run:
    states: dict[str, list[torch.Tensor]] = defaultdict(list)

    def sample(
        original: Callable[..., object],
        runner: "GPUModelRunner",
        hidden_states: torch.Tensor,
        batch: "InputBatch",
        *rest: object,
    ) -> object:
        real = hidden_states[: batch.num_tokens].flatten(1).to("cpu", copy=True)
        for name, own in zip(
            batch.req_ids, real.split(batch.num_scheduled_tokens.tolist()), strict=True
        ):
            states[name].append(own)
        # Every run then samples the same tokens, and so has the same inputs.
        return original(runner, torch.zeros_like(hidden_states), batch, *rest)

    with requests.admitted(), seams.SAMPLE_STATES.wrapped(sample):
        for number, step in enumerate(requests.steps()):
            with graphs.padding_to(fewest_tokens(number)), lockstep.taking_turns(runner):
                runner.execute_model(step)
                runner.sample_tokens(None).get_output()
            runner.req_states.draft_tokens.zero_()
        used = (blocks.reshape(len(blocks), -1) for blocks in requests.used_blocks())
        written = torch.stack([blocks.view(torch.uint8).any(1) for blocks in used]).cpu()
    return _Run(states, written)


def _by_part(
    states: dict[str, list[torch.Tensor]], requests: dict[str, Request], schedule: Schedule
) -> dict[str, torch.Tensor]:
    parts: dict[str, list[torch.Tensor]] = defaultdict(list)
    for name, request in requests.items():
        numbers, done = (n for n, step in enumerate(schedule) if name in step), 0
        for number, own in zip(numbers, states[name], strict=True):
            if done < len(request.prompt):
                part = f"{len(own)} tokens of a prompt"
            else:
                part = "the step after" if number == _STEPS - 1 else "the decodes beside prompts"
            parts[part].append(own)
            done += len(own)
    return {part: torch.cat(tensors) for part, tensors in parts.items()}
