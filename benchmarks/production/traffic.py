"""Requests that keep arriving, and their rate while the server is full.

`vllm bench serve` times a run to its last token. In a short run that is mostly the emptying of the
server, which no prompt interrupts and which flatters us. Here the clock runs from the first wave's
last first token to that of the arrivals, and what is still running then is dropped.
"""

import asyncio
import itertools
import time
from typing import Any, NamedTuple

import aiohttp
import uvloop

from benchmarks.production.cases import Request, Script
from benchmarks.production.steady import PATIENCE_S, choices_in, completion
from vllm_cc.errors import CcError
from vllm_cc.harness.client import Refusal

_PATH = "/v1/completions"


class _Mark(NamedTuple):
    at: float
    cpu_s: float
    tokens: int


def measure(url: str, script: Script, per_second: float | None = None) -> dict[str, Any]:
    """Requests arrive at this rate. With none, each that finishes is replaced at once."""
    return uvloop.run(_Client(url).measure(script, per_second))


def send_all(url: str, requests: list[Request]) -> None:
    """Together, and to their ends."""
    uvloop.run(_Client(url).send_all(requests))


class _Client:
    def __init__(self, url: str) -> None:
        self._url, self._tokens = url, 0

    async def send_all(self, requests: list[Request]) -> None:
        try:
            async with self._open() as self._session, asyncio.TaskGroup() as group:
                for request in requests:
                    group.create_task(self._send(request, asyncio.Future()))
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def measure(self, script: Script, per_second: float | None) -> dict[str, Any]:
        first, later = ([asyncio.Future[float]() for _ in part] for part in script)
        # Past the script, more requests keep the server full until the last has its first token.
        more = ((request, asyncio.Future[float]()) for request in itertools.cycle(script.later))
        arrivals = itertools.chain(zip(script.later, later, strict=True), more)
        senders: list[asyncio.Task[None]] = []

        async def keep_busy(request: Request, ttft: asyncio.Future[float]) -> None:
            await self._send(request, ttft)
            while per_second is None:
                await self._send(*next(arrivals))

        try:
            async with self._open() as self._session, asyncio.TaskGroup() as group:
                senders += map(group.create_task, map(keep_busy, script.first, first))
                start = await self._mark_after(first)
                due = start.at
                for request, ttft in itertools.islice(arrivals, len(later) if per_second else 0):
                    due += request.gap_s / (per_second or 1)
                    await asyncio.sleep(due - time.perf_counter())
                    senders.append(group.create_task(self._send(request, ttft)))
                end = await self._mark_after(later)
                for sender in senders:
                    sender.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        if end.tokens == start.tokens:
            raise CcError("the last arrival was answered before the first wave")
        seconds = end.at - start.at
        return {
            "tokens_per_s": (end.tokens - start.tokens) / seconds,
            "seconds": seconds,
            "client_busy": (end.cpu_s - start.cpu_s) / seconds,
            "first_wave_ttft_ms": [round(1e3 * ttft.result(), 1) for ttft in first],
            "arrival_ttft_ms": [round(1e3 * ttft.result(), 1) for ttft in later],
        }

    def _open(self) -> aiohttp.ClientSession:
        timeout = aiohttp.ClientTimeout(sock_connect=PATIENCE_S, sock_read=PATIENCE_S)
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        return aiohttp.ClientSession(self._url, timeout=timeout, connector=connector)

    async def _mark_after(self, ttfts: list[asyncio.Future[float]]) -> _Mark:
        await asyncio.wait(ttfts)
        return _Mark(time.perf_counter(), time.thread_time(), self._tokens)

    async def _send(self, request: Request, ttft: asyncio.Future[float]) -> None:
        body, received = completion([request.prompt], request.output, "random"), 0
        sent_at = time.perf_counter()
        try:
            async with self._session.post(_PATH, json=body) as response:
                if response.status != 200:
                    raise Refusal(_PATH, response.status, await response.text())
                async for line in response.content:
                    for choice in choices_in(line):
                        if (count := len(choice["token_ids"])) and not received:
                            ttft.set_result(time.perf_counter() - sent_at)
                        received += count
                        self._tokens += count
        except aiohttp.ClientError as error:
            raise ConnectionError(f"the server stopped answering: {error!r}") from None
        if received != request.output:
            raise CcError(f"the server sent {received} of {request.output} tokens")
