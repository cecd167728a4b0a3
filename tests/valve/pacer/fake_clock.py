"""Runs the real metronome and reply against a scripted upstream, in simulated time."""

import functools
import heapq
import itertools

from vllm_cc.valve.pacer.metronome import Metronome
from vllm_cc.valve.pacer.reply import PacedReply


class FakeClock:
    def __init__(self):
        self.time = 0.0
        self._calls = []
        self._order = itertools.count()

    def now(self):
        return self.time

    def call_at(self, when, callback):
        heapq.heappush(self._calls, (when, next(self._order), callback))

    def block_until(self, when):
        self.time = max(self.time, when)

    def run(self):
        while self._calls:
            when, _, callback = heapq.heappop(self._calls)
            self.block_until(when)
            callback()


class Recording:
    """An outlet that keeps each write, and has no room during `stall`."""

    def __init__(self, clock, stall=(0, 0)):
        self._clock = clock
        self._stall = stall
        self.writes = []
        self.ending = None

    def has_room(self):
        return not self._stall[0] <= self._clock.now() < self._stall[1]

    def write(self, data):
        self.writes.append((self._clock.now(), data))

    def finish(self):
        self.ending = "finished"

    def abort(self):
        self.ending = "aborted"

    @property
    def trace(self):
        """All that an observer of the encrypted connection has."""
        return [(time, len(data)) for time, data in self.writes]

    @property
    def data(self):
        return b"".join(data for _, data in self.writes)


def play(settings, client, api, script, stall=(0, 0)):
    """`script` lists the upstream's calls to the reply, as (time, method, *arguments)."""
    clock = FakeClock()
    reply = PacedReply(settings, client, api)
    recording = Recording(clock, stall)
    Metronome(settings.tick, clock).add(reply, recording)
    for when, method, *arguments in script:
        clock.call_at(when, functools.partial(getattr(reply, method), *arguments))
    clock.run()
    assert recording.ending == "finished"
    return recording
