"""A device whose lanes are late by seeded amounts, and which can be made to fail."""

import random
import threading
import time
from contextlib import contextmanager

from vllm_cc.bridge.pool.deferral import Deferral
from vllm_cc.bridge.pool.device import DeviceError, HostDevice, HostLane
from vllm_cc.bridge.pool.pool import Pool
from vllm_cc.bridge.pool.uploads import BulkUploads
from vllm_cc.policy.pool import PoolSize

SLOT = 4096


class SlowLane(HostLane):
    def __init__(self, context, slot_bytes):
        super().__init__(slot_bytes)
        self.context, self.has_carried = context, False

    def carry(self, runs):
        device, is_trial, self.has_carried = self.context.device, not self.has_carried, True
        if not is_trial:
            device.before_crossing()
            time.sleep(device.random.random() * 0.002)
        if self.context.number not in device.dead_contexts:
            super().carry(runs)

    def close(self):
        self.context.lanes.remove(self)


class SlowContext:
    def __init__(self, device, number):
        self.device, self.number, self.lanes = device, number, set()

    def open_lane(self, slot_bytes):
        self.lanes.add(lane := SlowLane(self, slot_bytes))
        return lane

    def destroy(self):
        assert not self.lanes
        self.device.alive.remove(self)


class SlowDevice(HostDevice):
    def __init__(self, seed=0, limit=8, dead_contexts=(), before_crossing=lambda: None):
        self.random, self.limit = random.Random(seed), limit
        self.dead_contexts, self.before_crossing = dead_contexts, before_crossing
        self.primary = SlowContext(self, 0)
        self.alive = [self.primary]

    def create_context(self):
        if len(self.alive) >= self.limit:
            raise DeviceError("cuCtxCreate failed with CUDA_ERROR_OUT_OF_MEMORY (2)")
        self.alive.append(SlowContext(self, len(self.alive)))
        return self.alive[-1]


@contextmanager
def pooled(weights, device=None, contexts=3, slot=SLOT):
    device = device or SlowDevice()
    pool = Pool(device, PoolSize(contexts, 2, slot))
    uploads = BulkUploads(pool, lambda size: None)
    try:
        pool.wait_until_usable()
        with Deferral(weights, uploads) as deferral:
            deferral.pool = pool
            yield deferral
        uploads.finish()
    finally:
        uploads.abandon()
        pool.join()
        assert device.alive == [device.primary] and not device.primary.lanes
        assert not [t for t in threading.enumerate() if t.name in ("vllm-cc-lane", "vllm-cc-pool")]
