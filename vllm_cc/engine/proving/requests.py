"""Runs made-up requests through the model runner, as the scheduler would."""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch
from vllm import SamplingParams
from vllm.v1.core.sched.output import NewRequestData, SchedulerOutput

from vllm_cc.engine.proving import seams

if TYPE_CHECKING:
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

NO_ROOM = "there is no room for the requests that would prove it"

# For each step, how many tokens it takes of each request.
Schedule = list[dict[str, int]]


class Request(NamedTuple):
    prompt: list[int]
    options: SamplingParams


class MadeUpRequests:
    def __init__(
        self, runner: "GPUModelRunner", requests: dict[str, Request], schedule: Schedule
    ) -> None:
        self._runner, self._requests, self._schedule = runner, requests, schedule
        self._groups = runner.kv_cache_config.kv_cache_groups
        self._blocks_for = seams.BLOCKS_NEEDED.get()(runner)
        lengths = sum(map(Counter, schedule), Counter[str]()).values()
        self._blocks = sum(self._blocks_for(n, group) for n in lengths for group in self._groups)

    def fit_the_cache(self) -> bool:
        return bool(self._blocks < seams.BLOCKS_THERE.get()(self._runner))

    @contextmanager
    def admitted(self) -> Iterator[None]:
        """They find their blocks zeroed, and leave them so. No connector hears of them."""
        runner = self._runner
        seams.COMMIT_BLOCKS.get()(runner, 1 + self._blocks)
        self._zero_blocks()
        runner.kv_connector.set_disabled(True)
        try:
            yield
        finally:
            last = SchedulerOutput.make_empty()
            last.finished_req_ids = set(self._requests)
            runner.execute_model(last)
            runner.kv_connector.set_disabled(False)
            self._zero_blocks()

    def steps(self) -> Iterator[SchedulerOutput]:
        drafts, free = self._runner.num_speculative_steps, itertools.count(1)
        computed, outputs = Counter[str](), Counter[str]()
        held = {name: [0] * len(self._groups) for name in self._requests}

        def new_blocks(name: str, length: int) -> tuple[list[int], ...]:
            before, held[name] = held[name], [self._blocks_for(length, g) for g in self._groups]
            return tuple(
                [next(free) for _ in range(now - then)]
                for then, now in zip(before, held[name], strict=True)
            )

        for counts in self._schedule:
            step = SchedulerOutput.make_empty()
            step.num_spec_tokens_to_schedule = drafts
            step.num_scheduled_tokens = dict(counts)
            step.total_num_scheduled_tokens = sum(counts.values())
            for name, count in counts.items():
                blocks = new_blocks(name, computed[name] + count)
                if computed[name]:
                    running = step.scheduled_cached_reqs
                    running.req_ids.append(name)
                    running.new_block_ids.append(blocks if any(blocks) else None)
                    running.num_computed_tokens.append(computed[name])
                    running.num_output_tokens.append(outputs[name])
                else:
                    step.scheduled_new_reqs.append(self._new_request(name, blocks))
                if drafts and outputs[name]:
                    step.scheduled_spec_decode_tokens[name] = [-1] * drafts
                computed[name] += count
                outputs[name] += computed[name] >= len(self._requests[name].prompt)
            yield step

    def used_blocks(self) -> Iterator[torch.Tensor]:
        """Each layer's, without block 0, to which rows of padding write."""
        total = self._runner.kv_cache_config.num_blocks
        for cache in self._runner.kv_caches:
            yield cache.unflatten(0, (total, -1))[1 : 1 + self._blocks]

    def _new_request(self, name: str, blocks: tuple[list[int], ...]) -> NewRequestData:
        return NewRequestData(
            req_id=name,
            prompt_token_ids=self._requests[name].prompt,
            prefill_token_ids=self._requests[name].prompt,
            sampling_params=self._requests[name].options,
            block_ids=blocks,
            num_computed_tokens=0,
            mm_features=[],
            pooling_params=None,
            lora_request=None,
        )

    def _zero_blocks(self) -> None:
        for blocks in self.used_blocks():
            blocks.zero_()
