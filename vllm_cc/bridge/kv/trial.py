"""What the route finds out at start-up about this machine."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from vllm_cc.bridge.kv.lane import Blocks
from vllm_cc.bridge.kv.layout import Layout
from vllm_cc.bridge.kv.mover import Mover
from vllm_cc.bridge.port import Port
from vllm_cc.errors import CcError

_LAYERS, _BLOCKS, _PAGE = 2, 40, 64
# vLLM numbers its own jobs from 0.
_JOB = -1
# This takes 3 ms on the bridge. A launch follows it, and counts as stalled if it takes over 1 ms.
_COPY_BYTES, _HEAD_START_S, _STALLED_S = 32 << 20, 0.0005, 0.001
# A late launch misses the copy, and a slow one may be the host's fault, so neither one decides.
_TRIES, _STALLS_THAT_DECIDE = 7, 3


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


def copies_stall_launches(port: Port) -> bool:
    """Whether one thread's launch waits for another's copy. Nobody has published that for CC."""
    copying, launching = port.new_stream(), port.new_stream()
    near, far = port.pinned_bytes(_COPY_BYTES), port.device_bytes(_COPY_BYTES, copying)
    mark = port.device_bytes(1, launching)

    def copy(has_begun: threading.Event) -> None:
        has_begun.set()
        port.enter_thread()
        port.copy_in(far.data_ptr(), near.data_ptr(), _COPY_BYTES, copying)
        port.finish(copying)

    def launch_takes_s() -> float:
        started = time.perf_counter()
        with port.launching_on(launching):
            mark.add_(1)
        return time.perf_counter() - started

    stalls = 0
    launch_takes_s()  # The first loads the kernel.
    with ThreadPoolExecutor(1) as pool:
        for _ in range(_TRIES):
            copied = pool.submit(copy, has_begun := threading.Event())
            has_begun.wait()
            time.sleep(_HEAD_START_S)
            stalls += launch_takes_s() > _STALLED_S
            copied.result()
    port.finish(launching)
    return stalls >= _STALLS_THAT_DECIDE
