"""Makes the API server's copies of its tokenizer while the engine starts, and not before.

Each takes a second or more. vLLM's pool of them also grows on demand, so it may begin empty.
"""

import functools
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_cc.engine.bundle import seams

if TYPE_CHECKING:
    from vllm.tokenizers import TokenizerLike

_waiting: list[threading.Thread] = []


@functools.cache
def put_off() -> None:
    if seams.LATER_TOKENIZERS.check():
        seams.POOL_TOKENIZER.wrap(_begin_empty)
        seams.ENGINE_LAUNCHED.wrap(_fill)


def _begin_empty(
    original: Callable[..., object], tokenizer: "TokenizerLike", copies: int = 1
) -> object:
    unpooled = type(tokenizer)
    pooled = original(tokenizer, 0)
    if type(tokenizer) is not unpooled:
        # Calls that overlap each find the pool empty, and leave a copy in it.
        borrow = functools.partial(threading.Thread, target=tokenizer.encode, args=[""])
        _waiting.extend(borrow(name="cc-tokenizer", daemon=True) for _ in range(copies))
    return pooled


def _fill(original: Callable[..., None], client: object) -> None:
    while _waiting:
        _waiting.pop().start()
    original(client)
