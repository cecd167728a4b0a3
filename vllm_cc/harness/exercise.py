"""Made-up requests of the shapes that serving meets, so that their kernels get compiled."""

import asyncio
import base64
import io
import math
import random
from collections.abc import Callable, Iterator, Mapping

import aiohttp

from vllm_cc.harness.client import SERVED_NAME, Refusal, Target, call, open_session

Body = Mapping[str, object]

_COMPLETIONS, _CHAT, _POOLING = "/v1/completions", "/v1/chat/completions", "/pooling"
_TIMEOUT_S = 1800
_OUTPUT_TOKENS = 6
_DRAINING = 80
# Every vocabulary has these, and few keep special tokens among them.
_TOKENS = range(1000, 1200)
_TOP_P: Body = {"temperature": 0.7, "top_p": 0.9, "top_k": -1}
_TOP_K: Body = {"temperature": 0.7, "top_p": 1, "top_k": 20}
_SAMPLINGS: tuple[Body, ...] = (
    {"temperature": 0},
    {"temperature": 1, "top_p": 1, "top_k": -1},
    _TOP_P,
    _TOP_K,
    {"temperature": 0.7, "top_p": 0.9, "top_k": 20, "min_p": 0.05, "seed": 1},
    {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    {"logit_bias": {str(_TOKENS[0]): 1}, "min_tokens": 2, "bad_words": ["the"]},
    *({"temperature": 0, "logprobs": count} for count in (0, 1, 2, 5, 10, 20)),
    {"temperature": 0, "prompt_logprobs": 1},
    {"structured_outputs": {"regex": "[a-z]{40}"}},
)


def sizes_to(most: int) -> list[int]:
    """Kernels are chosen by powers of two, and Triton also tells 1 and multiples of 16 apart."""
    powers = [1 << n for n in range(most.bit_length())]
    return sorted({size for power in powers for size in (power, power + 1) if size <= most})


def waves(longest_prompt: int, most_requests: int) -> Iterator[list[Body]]:
    """The requests of one wave are sent at once."""
    draw, room = random.Random(0), _OUTPUT_TOKENS + max(0, longest_prompt - 8)

    def request(length: int, sampling: Body, tokens: int = _OUTPUT_TOKENS) -> Body:
        prompt = draw.choices(_TOKENS, k=min(length, longest_prompt))
        return {"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, **sampling}

    for length in [*sizes_to(longest_prompt), max(1, longest_prompt - 1)]:
        yield [request(length, _SAMPLINGS[0], tokens=2)]
    yield from [[request(longest_prompt, _SAMPLINGS[0])]] * 2  # The second finds its prefix cached.
    for sampling in _SAMPLINGS:
        yield [request(8, sampling, tokens=3)]
    for count in sizes_to(most_requests)[1:]:
        yield [request(8, _SAMPLINGS[count % 2 * 4]) for _ in range(count)]
    # Top-p and top-k have kernels for each size of batch. These end one by one, to meet them all.
    count = min(most_requests, _DRAINING)
    lasting = [min(room, 1 + count // 4 + max(0, count // 2 - n)) for n in range(count)]
    for kinds in ([_TOP_P], [_TOP_K], [_TOP_P, _TOP_K]):
        yield [request(8, kinds[n % len(kinds)], tokens) for n, tokens in enumerate(lasting)]
    # Prompts that arrive while others decode, for steps of odd and even sizes in every range.
    for _ in range(1 + min(most_requests // 8, 4)):
        yield [
            request(round(longest_prompt ** math.sqrt(draw.random())), sampling)
            for sampling in _SAMPLINGS[:most_requests]
        ]


def exercise(
    target: Target, longest_prompt: int, most_requests: int, say: Callable[[str], None]
) -> int:
    """Returns how many were answered. `say` is told of the kinds that the server refuses."""

    async def run() -> int:
        async with open_session(target.url, target.api_key, _TIMEOUT_S) as session:
            context = (await call(session, "/v1/models"))["data"][0]["max_model_len"]
            longest = max(1, min(longest_prompt, context - _OUTPUT_TOKENS))
            generates = await _is_served(session, _COMPLETIONS, {"prompt": [_TOKENS[0]]})
            answered, refusals = 0, set()
            for wave in waves(longest, most_requests):
                bodies = wave if generates else [{"input": body["prompt"]} for body in wave]
                path = _COMPLETIONS if generates else _POOLING
                found = await asyncio.gather(*(_refusal(session, path, body) for body in bodies))
                answered += found.count(None)
                refusals |= {str(refusal) for refusal in found if refusal}
            for refusal in sorted(refusals)[:3]:
                say(f"Left out, since {refusal}")
            # A model that reads no images refuses these.
            for side in (64, 512):
                answered += await _refusal(session, _CHAT, _with_image(side)) is None
            return answered

    return asyncio.run(run())


async def _is_served(session: aiohttp.ClientSession, path: str, body: Body) -> bool:
    refusal = await _refusal(session, path, {**body, "max_tokens": 1})
    return refusal is None or refusal.status != 404


async def _refusal(session: aiohttp.ClientSession, path: str, body: Body) -> Refusal | None:
    try:
        await call(session, path, {"model": SERVED_NAME, **body})
    except Refusal as refusal:
        return refusal
    return None


def _with_image(side: int) -> Body:
    from PIL import Image

    Image.new("RGB", (side, side), "gray").save(png := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}]
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 2}
