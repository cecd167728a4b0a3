"""Requests that start together, and their rate while all of them decode.

`vllm bench serve` times whole requests, and can't tell that stretch from the ends around it.
"""

import json
import random
import time
import urllib.request
from collections.abc import Iterator
from typing import Any, NamedTuple

from benchmarks.production.cases import SAMPLING, Case
from vllm_cc.errors import CcError
from vllm_cc.harness.client import SERVED_NAME

PROMPT_TOKENS = 128
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# A server that says nothing for this long has hung.
PATIENCE_S = 180


class Chunk(NamedTuple):
    at: float
    request: int
    tokens: int
    is_last: bool


def completion(prompts: list[int], tokens: int, sampling: str) -> dict[str, object]:
    """A streamed request. Prompts of these lengths are new each time, so that none is cached."""
    fresh = [random.choices(range(20, 2000), k=length) for length in prompts]
    body = {"model": SERVED_NAME, "prompt": fresh, "max_tokens": tokens, "ignore_eos": True}
    return body | {"stream": True, "return_token_ids": True, **SAMPLING[sampling]}


def choices_in(line: bytes) -> list[dict[str, Any]]:
    return json.loads(line[6:]).get("choices", []) if line[6:7] == b"{" else []


def stream(url: str, case: Case, tokens: int) -> Iterator[Chunk]:
    """One call with a prompt for each request."""
    body = completion([PROMPT_TOKENS] * case.requests, tokens, case.kind)
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/v1/completions", json.dumps(body).encode(), headers)
    received = 0
    with _NO_PROXY.open(request, timeout=PATIENCE_S) as response:
        for line in response:
            for choice in choices_in(line):
                received += (count := len(choice["token_ids"]))
                yield Chunk(
                    time.perf_counter(), choice["index"], count, bool(choice["finish_reason"])
                )
    if received != tokens * case.requests:
        raise CcError(f"the server sent {received} of {tokens * case.requests} tokens")


def steady_rate(chunks: list[Chunk]) -> float:
    """Tokens a second, from the last request's first token to the first request's last."""
    firsts = {chunk.request: index for index, chunk in reversed(list(enumerate(chunks)))}
    start, end = max(firsts.values()), next(i for i, chunk in enumerate(chunks) if chunk.is_last)
    if end <= start:
        raise CcError("the requests never all ran together. Give the server more KV cache")
    return sum(chunk.tokens for chunk in chunks[start + 1 : end + 1]) / (
        chunks[end].at - chunks[start].at
    )
