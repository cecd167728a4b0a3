"""One cycle of the soak's traffic. Canaries run through every phase of it."""

import asyncio
import random
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import aiohttp

from vllm_cc.errors import CcError
from vllm_cc.harness.client import SERVED_NAME, Refusal, call

_OVERLOAD = 10
_TOKEN_IDS = range(20, 2000)
_SCHEMA = {"type": "array", "minItems": 64, "items": {"type": "integer"}}

Body = dict[str, Any]
# Requests, each with the tokens that it must get.
Canaries = list[tuple[Body, list[int]]]


@dataclass(frozen=True)
class Scale:
    max_num_seqs: int
    max_model_len: int
    max_num_batched_tokens: int
    # Few enough that a full batch is preempted.
    kv_cache_tokens: int
    longest_reply: int
    canaries: int
    idle_s: float


class Traffic:
    def __init__(self, session: aiohttp.ClientSession, scale: Scale, canaries: Canaries) -> None:
        self.counts: Counter[str] = Counter(canaries=0, wrong_canaries=0, short_replies=0)
        self._session, self._scale, self._rng = session, scale, random.Random(0)
        self._canaries = canaries
        self._prefixes = [self._tokens(scale.max_model_len // 8) for _ in range(3)]

    async def learn_canaries(self) -> Canaries:
        canaries = []
        for number in range(self._scale.canaries):
            body = self._request(self._tokens(8 + 11 * number), self._scale.longest_reply)
            if number % 2:
                body |= {"temperature": 1.0, "seed": number, "repetition_penalty": 1.3}
            canaries.append((body, await self._complete(body)))
        if len({tuple(tokens) for _, tokens in canaries}) == 1:
            raise CcError("the model gives every canary the same reply, so none could be wrong")
        return canaries

    async def cycle(self) -> None:
        rows = self._scale.max_num_seqs
        await self._beside_canaries(self._ordinary, 3 * rows, rows)
        await self._beside_canaries(self._aborted, 2 * rows, rows)
        await self._beside_canaries(self._longest, 2, 2)
        await self._beside_canaries(self._ordinary, _OVERLOAD * rows, _OVERLOAD * rows)
        await asyncio.sleep(self._scale.idle_s)
        # Alone, so that nothing is uploaded for many steps on end.
        await self._canary()

    async def _beside_canaries(
        self, send: Callable[[], Awaitable[None]], count: int, concurrency: int
    ) -> None:
        turns = iter(range(count))

        async def take_turns() -> None:
            for _ in turns:
                await send()

        work = asyncio.gather(*(take_turns() for _ in range(concurrency)))
        try:
            while not work.done():
                await self._canary()
        finally:
            work.cancel()
        work.result()

    async def _canary(self) -> None:
        body, expected = self._canaries[self.counts["canaries"] % len(self._canaries)]
        # Every other round of them is computed anew, and the rest come from the prefix cache.
        anew = self.counts["canaries"] // len(self._canaries) % 2
        tokens = await self._complete(body | ({"cache_salt": uuid.uuid4().hex} if anew else {}))
        self.counts.update(canaries=1, wrong_canaries=int(tokens != expected))

    async def _ordinary(self) -> None:
        await self._complete(self._varied_request())

    async def _longest(self) -> None:
        reply = self._rng.choice([1, 2])
        await self._complete(self._request(self._tokens(self._scale.max_model_len - reply), reply))
        self.counts["longest_prompts"] += 1

    async def _aborted(self) -> None:
        """Hangs up after a few chunks, or while the request still waits for its first."""
        body = self._varied_request()
        body.pop("prompt_logprobs", None)  # A stream can't have them.
        body |= {"stream": True, "max_tokens": self._scale.max_model_len - len(body["prompt"])}
        try:
            async with self._session.post("/v1/completions", json=body) as response:
                if response.status != 200:
                    raise Refusal("/v1/completions", response.status, await response.text())
                for _ in range(self._rng.randrange(4)):
                    await response.content.readany()
                response.close()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise CcError(f"a streamed request failed: {error!r}") from None
        self.counts["aborts"] += 1

    async def _complete(self, body: Body) -> list[int]:
        tokens = (await call(self._session, "/v1/completions", body))["choices"][0]["token_ids"]
        short = body["ignore_eos"] and len(tokens) != body["max_tokens"]
        self.counts.update(requests=1, short_replies=int(short))
        return tokens

    def _varied_request(self) -> Body:
        rng, scale = self._rng, self._scale
        prompt = rng.choice([[], *self._prefixes])
        prompt = prompt + self._tokens(rng.randint(1, scale.max_model_len // 8))
        choices: list[tuple[float, Body]] = [
            (0.5, {"temperature": rng.uniform(0.5, 1.4)}),
            (0.2, {"seed": rng.randrange(1 << 30), "top_k": rng.randint(2, 50), "top_p": 0.9}),
            (0.2, {"logprobs": rng.randint(1, 5)}),
            (0.1, {"presence_penalty": rng.uniform(-2, 2)}),
            (0.05, {"prompt_logprobs": 1}),
            (0.05, {"structured_outputs": {"json": _SCHEMA}, "ignore_eos": False}),
        ]
        body = self._request(prompt, rng.randint(1, scale.longest_reply))
        for chance, options in choices:
            body |= options if rng.random() < chance else {}
        return body

    def _request(self, prompt: list[int], max_tokens: int) -> Body:
        body = {"model": SERVED_NAME, "prompt": prompt, "max_tokens": max_tokens}
        return body | {"temperature": 0.0, "ignore_eos": True, "return_token_ids": True}

    def _tokens(self, count: int) -> list[int]:
        return self._rng.choices(_TOKEN_IDS, k=count)
