"""Decodes each token of the logprobs once.

vLLM calls the tokenizer for every candidate at every position. With five logprobs a token, that is
about 40% of the API server's time, and joining chunks saves none of it.
"""

import functools
from collections.abc import Callable

from vllm_cc.engine.streaming import seams

_Decode = Callable[[object, list[int]], list[str]]


@functools.cache
def install() -> None:
    if seams.REMEMBERED_TEXTS.check():
        seams.TOKEN_TEXTS.wrap(_texts)


def _texts(original: _Decode, tokenizer: object, token_ids: list[int]) -> list[str]:
    known = _known_texts(tokenizer)
    # A text depends on its id alone. vLLM mends partial characters later, in the list it gets.
    if new := [each for each in token_ids if each not in known]:
        known.update(zip(new, original(tokenizer, new), strict=True))
    return [known[each] for each in token_ids]


@functools.cache
def _known_texts(tokenizer: object) -> dict[int, str]:
    """It grows to the vocabulary's size at most."""
    return {}
