"""The churn and chat workloads, against one server."""

import asyncio
import itertools
import random
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import mean

import aiohttp
import numpy as np

from vllm_cc.bridge.emulator.ledger import read_ledger
from vllm_cc.errors import CcError
from vllm_cc.harness.server import Server, total

_EVICTORS = 3
_CHATS, _TURNS = 6, 4
_LOWEST_TOKEN, _VOCABULARY = 3, 2048


@dataclass(frozen=True)
class Sizes:
    prefix_tokens: int
    neighbours: int
    # Enough that they outlast a restore.
    neighbour_tokens: int


class Workloads:
    """The same seed gives every arm the same prompts, and each round has new ones."""

    def __init__(
        self, session: aiohttp.ClientSession, server: Server, ledger: Path | None, sizes: Sizes
    ) -> None:
        self._session, self._server, self._ledger, self._sizes = session, server, ledger, sizes
        self._random = random.Random()

    async def churn(self, seed: int) -> dict[str, float]:
        self._random.seed(seed)
        await self._ttft(seen_once := self._prompt())
        prefix = self._prompt()
        found = {
            "cold_ttft_s": await self._ttft(prefix),
            "gpu_hit_ttft_s": await self._ttft(prefix),
        }
        before = await self._settled_counts()
        await self._evict()
        evicted = await self._settled_counts()
        found["spilled_bytes"] = evicted["stored_bytes"] - before["stored_bytes"]
        found["warm_ttft_s"] = await self._ttft(prefix)
        after = await self._settled_counts()
        found |= {name: after[name] - evicted[name] for name in after.keys() - {"stored_bytes"}}
        # It is also the first of the three that evict the prefix again.
        found["first_reuse_ttft_s"] = await self._ttft(seen_once)
        await self._evict(_EVICTORS - 1)
        before = await self._settled_counts()
        found |= await self._restore_beside_neighbours(prefix)
        restored = (await self._settled_counts())["restored_bytes"] - before["restored_bytes"]
        return found | {"restored_beside_neighbours_bytes": restored}

    async def chat(self, seed: int) -> dict[str, float]:
        """Each turn resends its history, and the chats together outgrow the GPU's cache."""
        self._random.seed(f"chat {seed}")
        histories: list[list[int]] = [[] for _ in range(_CHATS)]
        before, times = await self._settled_counts(), []
        for _, history in itertools.product(range(_TURNS), histories):
            history += self._prompt(self._sizes.prefix_tokens // _TURNS)
            times.append(await self._ttft(history))
        after = await self._settled_counts()
        moved = {f"chat_{n}": after[n] - before[n] for n in ("stored_bytes", "restored_bytes")}
        return moved | {"chat_mean_ttft_s": mean(times)}

    def _prompt(self, length: int = 0) -> list[int]:
        """By default the prefix, and one token more: the last is always computed."""
        tokens = range(_LOWEST_TOKEN, _VOCABULARY)
        return self._random.choices(tokens, k=length or self._sizes.prefix_tokens + 1)

    async def _evict(self, prompts: int = _EVICTORS) -> None:
        for _ in range(prompts):
            await self._ttft(self._prompt())

    async def _ttft(self, prompt: list[int]) -> float:
        started, arrivals = time.perf_counter(), list[float]()
        await self._stream(prompt, 1, arrivals)
        return arrivals[0] - started

    async def _restore_beside_neighbours(self, prefix: list[int]) -> dict[str, float]:
        arrivals: list[list[float]] = [[] for _ in range(self._sizes.neighbours)]
        streams = [self._stream(self._prompt(8), self._sizes.neighbour_tokens, a) for a in arrivals]
        neighbours = asyncio.gather(*streams)
        while min(map(len, arrivals)) < 2 and not neighbours.done():
            await asyncio.sleep(0.005)
        start = time.perf_counter()
        end = start + await self._ttft(prefix)
        await neighbours
        pairs = [pair for times in arrivals for pair in itertools.pairwise(times)]
        if not (gaps := [late - early for early, late in pairs if late > start and early < end]):
            raise CcError("the neighbours ended before the restore; raise --neighbour-tokens")
        return {"neighbour_p99_itl_s": float(np.percentile(gaps, 99)), "busy_ttft_s": end - start}

    async def _stream(self, prompt: list[int], tokens: int, arrivals: list[float]) -> None:
        body = {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "stream": True}
        async with self._session.post("/v1/completions", json=body) as response:
            if response.status != 200:
                raise CcError(f"a request got {response.status}: {(await response.text())[:200]}")
            async for line in response.content:
                if line.startswith(b'data: {"error"'):
                    raise CcError(f"a request failed: {line[:200]!r}")
                if line.startswith(b"data: {"):
                    arrivals.append(time.perf_counter())

    async def _settled_counts(self) -> dict[str, float]:
        """A store is counted when it ends, which may be after its request has."""
        last = None
        while (counts := self._counts()) != last:
            last = counts
            await asyncio.sleep(0.2)
        return counts

    def _counts(self) -> dict[str, float]:
        samples = self._server.metrics()
        counts = {
            "stored_bytes": total(samples, "vllm:kv_offload_store_bytes_total"),
            "restored_bytes": total(samples, "vllm:kv_offload_load_bytes_total"),
        }
        if self._ledger is not None:
            counts["ledger_upload_bytes"] = read_ledger(self._ledger).uploads.bytes
        return counts
