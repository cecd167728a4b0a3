"""A Port whose streams run late, in a seeded random order, as a GPU's may."""

import ctypes
import random
from collections import deque

import numpy as np
import torch

from vllm_cc.bridge.port import HostPort


class Marker:
    def __init__(self):
        self.recorded = self.reached = 0


class SimulatedPort(HostPort):
    def __init__(self, seed=0, eagerness=0.2):
        self._rng = random.Random(seed)
        self._eagerness = eagerness
        self._queues = [deque()]
        self.copies_in, self.copies_out = [], []
        self.pinned_allocations = self.events_made = self.stream_waits = self.host_waits = 0

    def enqueue(self, work, stream=0, ready=lambda: True):
        self._queues[stream].append((ready, work))
        while self._rng.random() < self._eagerness and self._advance():
            pass

    def run_all(self):
        while self._advance():
            pass

    def _advance(self):
        runnable = [queue for queue in self._queues if queue and queue[0][0]()]
        if runnable:
            self._rng.choice(runnable).popleft()[1]()
        return bool(runnable)

    def _run_until(self, done):
        self.host_waits += 1
        while not done():
            assert self._advance(), "deadlock"

    def new_stream(self):
        self._queues.append(deque())
        return len(self._queues) - 1

    def new_event(self):
        self.events_made += 1
        return Marker()

    def record(self, event, stream):
        event.recorded += 1
        number = event.recorded
        self.enqueue(lambda: setattr(event, "reached", max(event.reached, number)), stream)

    def order_after(self, stream, event):
        self.stream_waits += 1
        number = event.recorded
        self.enqueue(lambda: None, stream, ready=lambda: event.reached >= number)

    def is_done(self, event):
        return event.reached >= event.recorded

    def sleep_until(self, event):
        self._run_until(lambda: self.is_done(event))

    def finish(self, stream):
        self._run_until(lambda: not self._queues[stream])

    def copy_on_device(self, target, source, size, stream):
        self.enqueue(lambda: ctypes.memmove(target, source, size), stream)

    def copy_in(self, target, source, size, stream):
        self.copies_in.append((size, stream))
        self.copy_on_device(target, source, size, stream)

    def copy_out(self, target, source, size, stream):
        self.copies_out.append((size, stream))
        self.copy_on_device(target, source, size, stream)

    def pinned_bytes(self, size):
        self.pinned_allocations += 1
        return torch.full((size,), 0xEE, dtype=torch.uint8)

    def scatter(self, packet, num_writes):
        """Reads a packet as its kernel does, and lands the writes in a random order."""

        def land():
            table = packet.numpy()[: 24 * num_writes].view(np.int64).reshape(-1, 3).tolist()
            self._rng.shuffle(table)
            payload = packet.data_ptr() + 24 * num_writes
            for target, start, length in table:
                ctypes.memmove(target, payload + 4 * start, 4 * length)

        self.enqueue(land)

    def read_later(self, tensor):
        """What a kernel launched now will see."""
        seen = torch.empty_like(tensor)
        self.enqueue(lambda: seen.copy_(tensor))
        return seen
