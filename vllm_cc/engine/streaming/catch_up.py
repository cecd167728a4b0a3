"""One event loop admits every request and streams every reply.

With over 128 streams, vLLM wakes them several times in each step's outputs, so each token is
sent by itself however far behind the loop is. First tokens then wait behind a growing backlog.
If the streams are woken only once the backlog is used up, vLLM joins each one's waiting tokens
into one chunk, which costs little more than one token.
"""

import asyncio
import functools
import logging
import os
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING

from vllm_cc.engine.streaming import seams, token_texts

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreOutputs
    from vllm.v1.engine.core_client import AsyncMPClient

logger = logging.getLogger("vllm.cc")

_MORE_THAN_ANY_STEP = 1 << 20
# A new request needs about this many turns of the loop to reach the engine.
_TURNS_FOR_ADMISSION = 16


def install() -> None:
    token_texts.install()
    if _wrap():
        os.environ.setdefault(seams.SLICE_SIZE.mentions, str(_MORE_THAN_ANY_STEP))


@functools.cache
def _wrap() -> bool:
    if not seams.CATCH_UP.check():
        return False
    if hasattr(seams.NEXT_OUTPUTS.owner, seams.SIGN_OF_PATCH):
        logger.info("This vLLM catches up by itself, so vllm-cc leaves that to it.")
        return False
    seams.NEXT_OUTPUTS.wrap(_next_outputs)
    return True


async def _next_outputs(
    original: Callable[..., Awaitable["EngineCoreOutputs"]], client: "AsyncMPClient"
) -> "EngineCoreOutputs":
    if client.outputs_queue.empty():
        # These turns are short, since no stream has anything more to send. Without them, each
        # turn of a new request would wait for a whole batch of outputs.
        for _ in range(_TURNS_FOR_ADMISSION):
            await asyncio.sleep(0)
    return await original(client)
