"""A few steady steps of made-up requests, and a note of all that they do."""

import random
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import torch
from vllm import SamplingParams
from vllm.utils.torch_utils import set_random_seed

from vllm_cc.bridge.tape.capture import Unrecordable
from vllm_cc.engine.proving.requests import NO_ROOM, MadeUpRequests, Request

if TYPE_CHECKING:
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

DECODE_STEPS = 4
TOKENS = "the tokens"
# Not a power of two, so that vLLM's graph has a row of padding.
_REQUESTS = 3

# What each step gave and left, by a name that a message can use.
Evidence = dict[str, torch.Tensor]


class Rehearsal:
    def __init__(
        self,
        runner: "GPUModelRunner",
        seed: int,
        options: Callable[[random.Random], SamplingParams],
    ) -> None:
        self._runner, self._seed = runner, seed
        choices = (self._make_up(lengths, options) for lengths in self._prompt_lengths())
        if (requests := next(filter(MadeUpRequests.fit_the_cache, choices), None)) is None:
            raise Unrecordable(NO_ROOM)
        self._requests = requests

    def run(self, after_step: Callable[[int], None] = lambda number: None) -> Evidence:
        """`after_step` is called after each decode step, while the requests still have rows."""
        runner = self._runner
        evidence: Evidence = {}
        set_random_seed(self._seed)
        with self._requests.admitted():
            for number, step in enumerate(self._requests.steps()):
                runner.execute_model(step)
                reply = runner.sample_tokens(None).get_output()
                evidence |= {f"{name} at step {number}": v for name, v in self._observe(reply)}
                if number:
                    after_step(number)
            evidence["the KV cache"] = self._checksums()
        return evidence

    def _prompt_lengths(self) -> Iterator[list[int]]:
        """The best choice first."""
        runner, groups = self._runner, self._runner.kv_cache_config.kv_cache_groups
        short = [runner.decode_query_len + 2 + self._seed + index for index in range(_REQUESTS)]
        # Room for drafts that some speculators add to a prompt's step.
        tokens = runner.max_num_tokens - sum(short) - _REQUESTS * runner.decode_query_len
        longest = min(tokens, runner.max_model_len - (DECODE_STEPS + 2) * runner.decode_query_len)
        # One request then crosses into a new block while it decodes.
        edges = [g.block_size - 2 for g in groups if short[0] < g.block_size - 2 <= longest]
        for lengths in ([max(edges, default=short[0]), *short[1:]], short, short[:1]):
            if max(lengths[: runner.max_num_reqs]) <= longest:
                yield lengths[: runner.max_num_reqs]

    def _make_up(
        self, lengths: list[int], options: Callable[[random.Random], SamplingParams]
    ) -> MadeUpRequests:
        rng, words = random.Random(self._seed), range(self._runner.vocab_size)
        prompts = [rng.choices(words, k=length) for length in lengths]
        requests = {
            f"_vllm_cc_{self._seed}_{index}": Request(prompt, options(rng))
            for index, prompt in enumerate(prompts)
        }
        names, query, schedule = list(requests), self._runner.decode_query_len, []
        for number in range(1 + DECODE_STEPS):
            # Another order each time, so that a tape that kept its rows goes wrong.
            names = [*names[1:], names[0]]
            schedule.append({n: query if number else len(requests[n].prompt) for n in names})
        return MadeUpRequests(self._runner, requests, schedule)

    def _observe(self, reply: "ModelRunnerOutput") -> Iterator[tuple[str, torch.Tensor]]:
        runner, states = self._runner, self._runner.req_states
        rows, query = (
            [states.req_id_to_index[name] for name in reply.req_ids],
            runner.decode_query_len,
        )
        padded = [[*tokens, *[-1] * (query - len(tokens))] for tokens in reply.sampled_token_ids]
        yield TOKENS, torch.tensor(padded)
        if reply.logprobs is not None:
            yield "the logprobs", torch.from_numpy(reply.logprobs.logprobs)
        yield (
            "the positions",
            runner.input_buffers.positions[: len(rows) * query].to("cpu", copy=True),
        )
        yield "the lengths", states.num_computed_tokens.gpu.cpu()[rows]
        yield "the next inputs", states.last_sampled_tokens.cpu()[rows]
        yield "the drafts", states.draft_tokens.cpu()[rows]

    def _checksums(self) -> torch.Tensor:
        """One for each block of each layer, since the blocks of a hybrid are too large to keep."""
        used = self._requests.used_blocks()
        rows = (blocks.reshape(len(blocks), -1).view(torch.int16) for blocks in used)
        return torch.stack([row.sum(1, dtype=torch.int16) for row in rows]).cpu()
