"""`vllm bench serve`, called in this process: its imports take longer than a round."""

import asyncio
import contextlib
import dataclasses
import functools
import gc
import io
import math
import uuid
from typing import Any

from vllm.benchmarks import serve
from vllm.benchmarks.datasets import RandomDataset
from vllm.tokenizers import get_tokenizer

from vllm_cc.errors import CcError
from vllm_cc.harness.cases import WORKLOADS, Case

SERVED_NAME = "benchmarked"
LATENCIES = ("median_tpot_ms", "p99_tpot_ms", "median_ttft_ms", "p99_ttft_ms")
_WARM_UP_SHORTER = 8


class Load:
    """Every arm and round of a case gets the same requests."""

    def __init__(self, tokenizer: str, trust_remote_code: bool, run_timeout_s: float) -> None:
        try:
            self._tokenizer = get_tokenizer(tokenizer, trust_remote_code=trust_remote_code)
        except (OSError, ValueError, RuntimeError) as error:
            raise CcError(f"cannot load the tokenizer of {tokenizer}: {error}") from None
        self._run_timeout_s = run_timeout_s
        self.requests = functools.cache(self._sample)

    def run(self, case: Case, url: str) -> dict[str, float]:
        # A collection of this process's large heap would pause the client in one arm's run.
        gc.freeze()
        with contextlib.redirect_stdout(io.StringIO()):
            result = asyncio.run(self._send(case, url, self.requests(case)))
        measured = {"tokens_per_s": result["output_throughput"], "seconds": result["duration"]}
        measured["requests"] = case.num_requests
        return measured | {name: float(result[name]) for name in LATENCIES}

    def warm_up(self, case: Case, urls: list[str]) -> list[BaseException | None]:
        """Short replies, on all servers at once: Triton compiles during the first requests."""
        requests = [
            dataclasses.replace(
                r, expected_output_len=r.expected_output_len // _WARM_UP_SHORTER + 2
            )
            for r in self.requests(case)[: case.concurrency + case.concurrency // 4 + 1]
        ]

        async def warm_all() -> list[Any]:
            runs = (self._send(case, url, requests) for url in urls)
            return await asyncio.gather(*runs, return_exceptions=True)

        with contextlib.redirect_stdout(io.StringIO()):
            return [r if isinstance(r, BaseException) else None for r in asyncio.run(warm_all())]

    def _sample(self, case: Case) -> list[Any]:
        workload = WORKLOADS[case.workload]
        shortest, longest = workload.output_tokens
        # vLLM rounds the range outwards, so stay a hair inside it.
        spread = max(0.0, (longest - shortest) / (longest + shortest) - 1e-9)
        return RandomDataset(random_seed=0).sample(
            self._tokenizer,
            case.num_requests,
            input_len=workload.prompt_tokens,
            output_len=(shortest + longest) // 2,
            range_ratio={"input": 0.0, "output": spread},
        )

    async def _send(self, case: Case, url: str, requests: list[Any]) -> dict[str, Any]:
        workload = WORKLOADS[case.workload]
        run = serve.benchmark(
            task_type=serve.TaskType.GENERATION,
            endpoint_type="openai",
            api_url=f"{url}/v1/completions",
            base_url=url,
            model_id=SERVED_NAME,
            model_name=SERVED_NAME,
            tokenizer=self._tokenizer,
            input_requests=requests,
            logprobs=workload.logprobs,
            request_rate=math.inf,
            burstiness=1.0,
            disable_tqdm=True,
            num_warmups=0,
            profile=False,
            selected_percentile_metrics=["ttft", "tpot"],
            selected_percentiles=[99.0],
            ignore_eos=True,
            goodput_config_dict={},
            max_concurrency=case.concurrency,
            lora_modules=None,
            extra_headers=None,
            # A new salt, or the prefix cache would remember the last round's prompts.
            extra_body=workload.body | {"cache_salt": uuid.uuid4().hex},
            ready_check_timeout_sec=0,
        )
        try:
            result = await asyncio.wait_for(run, self._run_timeout_s)
        except TimeoutError:
            raise CcError(f"{case} took over {self._run_timeout_s:g} s (--timeout)") from None
        if (failed := len(requests) - result["completed"]) > 0:
            cause = next((error for error in result.get("errors", []) if error), "no cause given")
            raise CcError(f"{failed} requests of {case} failed: {cause.strip()[-300:]}")
        if missing := sum(r.expected_output_len for r in requests) - result["total_output_tokens"]:
            raise CcError(f"the replies of {case} were {missing} tokens short")
        return result
