"""Shows at start-up that blocks make the round trip unchanged on this machine."""

import numpy as np
import torch

from vllm_cc.bridge.kv.lane import Blocks
from vllm_cc.bridge.kv.layout import Layout
from vllm_cc.bridge.kv.mover import Mover
from vllm_cc.errors import CcError

_LAYERS, _BLOCKS, _PAGE = 2, 40, 64
# vLLM numbers its own jobs from 0.
_JOB = -1


def try_round_trip(mover: Mover, device: torch.device) -> None:
    """On a small cache of its own. It also loads the kernels before the first request."""
    cache = torch.zeros((_LAYERS, _BLOCKS, _PAGE), dtype=torch.int8, device=device)
    layout, random = Layout(list(cache)), np.random.default_rng(0)
    sent = random.integers(0, 256, (_BLOCKS, _LAYERS * _PAGE), dtype=np.uint8)
    returned, order, rows = np.zeros_like(sent), random.permutation(_BLOCKS), np.arange(_BLOCKS)
    for restores, pool in ((True, sent), (False, returned)):
        mover.submit(_JOB, restores, [Blocks(layout, order, pool, rows)])
        mover.wait({_JOB})
    mover.take_outcomes()
    mover.totals.clear()
    seen = cache.cpu().numpy().view(np.uint8).transpose(1, 0, 2)[order].reshape(sent.shape)
    if not (np.array_equal(seen, sent) and np.array_equal(returned, sent)):
        raise CcError(
            "KV blocks did not reach the GPU and return unchanged, so offload would give wrong "
            "tokens. Drop --kv-offloading-size, or try --cc-variant no-kv-route."
        )
