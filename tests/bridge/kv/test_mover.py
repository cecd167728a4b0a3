import ctypes
import itertools
import random
import re
import threading
import time
from contextlib import ExitStack, closing, contextmanager, nullcontext
from operator import itemgetter
from pathlib import Path

import numpy as np
import pytest
import torch

from vllm_cc.bridge.kv import lane
from vllm_cc.bridge.kv.host_pool import allocate_rows
from vllm_cc.bridge.kv.lane import Blocks
from vllm_cc.bridge.kv.layout import Layout
from vllm_cc.bridge.kv.mover import Mover
from vllm_cc.bridge.kv.trial import copies_stall_launches, try_round_trip
from vllm_cc.bridge.port import HostPort
from vllm_cc.errors import CcError

BLOCKS, PAGE = 48, 64


class WatchedPort(HostPort):
    """Calls `before_copy` on the lane's thread, and holds every job until `computed` is set."""

    def __init__(self, before_copy=lambda size: None):
        self.before_copy, self.computed = before_copy, threading.Event()
        self.computed.set()

    def sleep_until(self, event):
        self.computed.wait()

    def copy_in(self, target, source, size, stream):
        self.before_copy(size)
        ctypes.memmove(target, source, size)

    copy_out = copy_in


@pytest.fixture(autouse=True)
def small_slices(monkeypatch):
    monkeypatch.setattr(lane, "SLICE_BYTES", 1024)


def random_cache(*shape):
    return torch.randint(-128, 128, shape, dtype=torch.int8)


CACHES = {
    "layer by layer": lambda: list(random_cache(4, BLOCKS, PAGE)),
    "block by block": lambda: list(random_cache(BLOCKS, 4, PAGE).unbind(1)),
    "a storage a layer": lambda: [
        torch.from_numpy(a) for a in random_cache(4, BLOCKS, PAGE).numpy()
    ],
    "padded pages": lambda: list(random_cache(3, BLOCKS, PAGE)[..., :38]),
    "odd sizes, apart": lambda: [random_cache(BLOCKS, size) for size in (7, 64, 64, 33)],
    "uneven and unordered": lambda: itemgetter(7, 0, 1, 2, 5)(random_cache(9, BLOCKS, 8)),
    "larger than a slice": lambda: list(random_cache(2, BLOCKS, 6000)),
}


def blocks(layers, pool, on_gpu, rows):
    return [Blocks(Layout(layers), np.array(on_gpu), pool, np.array(rows))]


def usual():
    layers = CACHES["layer by layer"]()
    return layers, allocate_rows(BLOCKS, 4 * PAGE)


@pytest.mark.parametrize("kind", CACHES)
@pytest.mark.parametrize("seed", range(3))
def test_blocks_come_back_where_they_are_asked_for_and_no_others_change(kind, seed):
    rng, sizes = random.Random(seed), []
    torch.manual_seed(seed)
    layers = CACHES[kind]()
    pool = allocate_rows(BLOCKS, Layout(layers).block_bytes)
    with closing(Mover(WatchedPort(sizes.append), pool.shape[1], 60)) as mover:
        for _ in range(5):
            count = rng.randint(1, BLOCKS)
            origin, rows, destination = (rng.sample(range(BLOCKS), count) for _ in range(3))
            saved = [layer[origin] for layer in layers]
            mover.submit(1, False, blocks(layers, pool, origin, rows))
            mover.wait({1})
            expected = [layer.copy_(random_cache(*layer.shape)).clone() for layer in layers]
            for layer, pages in zip(expected, saved, strict=True):
                layer[destination] = pages
            mover.submit(2, True, blocks(layers, pool, destination, rows))
            mover.wait({2})
            assert all(map(torch.equal, layers, expected))
            size = sum(pages.nbytes for pages in saved)
            assert [outcome[:3] for outcome in mover.take_outcomes()] == [
                (1, True, size),
                (2, True, size),
            ]
    assert max(sizes) <= 1024 + lane._HEAD_BYTES


@pytest.mark.parametrize("kind", list(CACHES)[:4])
def test_evenly_spaced_layers_take_one_kernel(kind):
    layout = Layout(CACHES[kind]())
    with torch.profiler.profile() as profile:
        layout.unpack(torch.arange(2), torch.zeros(2, layout.block_bytes, dtype=torch.uint8))
    assert [event.name for event in profile.events()].count("aten::index_copy_") == 1


def test_a_restore_crosses_once_a_slice_and_not_once_a_page():
    layers, pool = usual()
    with closing(Mover(HostPort(), pool.shape[1], 60)) as mover:
        mover.submit(0, True, blocks(layers, pool, range(BLOCKS), range(BLOCKS)))
        mover.wait({0})
        assert mover.channel.uploads.count == pool.nbytes // 1024


def test_nothing_moves_before_the_engines_kernels_are_done():
    (layers, pool), port = usual(), WatchedPort()
    port.computed.clear()
    with closing(Mover(port, pool.shape[1], 60)) as mover:
        mover.submit(0, False, blocks(layers, pool, [3], [0]))
        time.sleep(0.05)
        assert mover.take_outcomes() == []
        for layer in layers:
            layer[3] = 7
        port.computed.set()
        mover.wait({0})
    assert (pool[0] == 7).all()


def test_a_wait_for_all_ends_only_when_no_slice_is_left():
    (layers, pool), port = usual(), WatchedPort()
    port.computed.clear()
    with closing(Mover(port, pool.shape[1], 60)) as mover:
        for job in range(3):
            mover.submit(job, job == 1, blocks(layers, pool, [job], [job]))
        threading.Timer(0.05, port.computed.set).start()
        mover.wait_for_all()
        assert len(mover.take_outcomes()) == 3


def test_restores_go_before_stores_but_for_one_that_the_engine_awaits(monkeypatch):
    monkeypatch.setattr("vllm_cc.bridge.kv.mover._LANES", 1)
    (layers, pool), port = usual(), WatchedPort()
    port.computed.clear()
    with closing(Mover(port, pool.shape[1], 60)) as mover:
        for job, restores in enumerate([False, False, True, False, True]):
            own = range(8 * job, 8 * job + 8)
            mover.submit(job, restores, blocks(layers, pool, own, own))
        threading.Timer(0.3, port.computed.set).start()
        mover.wait({3})
        order = []
        while len(order) < 5:
            order += [outcome.job_id for outcome in mover.take_outcomes()]
        assert order == [3, 2, 4, 0, 1]


@pytest.mark.parametrize(("is_engine_idle", "most"), [(False, 1), (True, 2)])
def test_a_second_slice_queues_only_while_no_step_could_be_held_up(is_engine_idle, most):
    crossing, seen = [], []

    def note_company(size):
        crossing.append(size)
        seen.append(len(crossing))
        time.sleep(0.005)
        crossing.pop()

    layers, pool = usual()
    with closing(Mover(WatchedPort(note_company), pool.shape[1], 60)) as mover:
        mover.channel.is_engine_idle = is_engine_idle
        mover.submit(0, True, blocks(layers, pool, range(BLOCKS), range(BLOCKS)))
        mover.wait({0})
        assert max(seen) == most and mover.channel.uploads.count == len(seen) > 8


def ends_before_its_limit(mover, slices):
    started = time.monotonic()
    mover.pause_before_step(slices, 20)
    return time.monotonic() - started < 20


def test_a_step_pauses_only_until_a_restore_has_had_its_share(monkeypatch):
    monkeypatch.setattr("vllm_cc.bridge.kv.mover._LANES", 1)
    (layers, pool), permits = usual(), threading.Semaphore(0)
    with closing(Mover(WatchedPort(lambda size: permits.acquire()), pool.shape[1], 60)) as mover:
        mover.submit(0, True, blocks(layers, pool, range(BLOCKS), range(BLOCKS)))
        mover.pause_before_step(3, 0.01)
        for crossed in (3, 6):
            threading.Timer(0.05, permits.release, [3]).start()
            assert ends_before_its_limit(mover, 3) and mover.channel.uploads.count == crossed
        permits.release(BLOCKS)
        assert ends_before_its_limit(mover, BLOCKS) and mover.take_outcomes()


def test_a_step_does_not_pause_for_a_store():
    (layers, pool), port = usual(), WatchedPort()
    port.computed.clear()
    with closing(Mover(port, pool.shape[1], 60)) as mover:
        mover.submit(0, False, blocks(layers, pool, [1], [1]))
        assert ends_before_its_limit(mover, 3)
        port.computed.set()


def test_a_pause_is_only_for_a_restore_and_ends_with_it():
    (layers, pool), port = usual(), WatchedPort()
    port.computed.clear()
    with closing(Mover(port, pool.shape[1], 60)) as mover:
        mover.submit(0, False, blocks(layers, pool, [1], [1]))
        mover.pause_for_restore(3600)
        mover.submit(1, True, blocks(layers, pool, [2], [2]))
        mover.pause_for_restore(0.01)
        assert mover.take_outcomes() == []
        threading.Timer(0.05, port.computed.set).start()
        mover.pause_for_restore(3600)
        assert mover.take_outcomes()


@pytest.mark.parametrize("restores", [True, False])
@pytest.mark.parametrize("failing", range(0, 12, 3))
def test_a_failed_job_is_reported_only_when_it_can_write_no_more(restores, failing):
    def fail_once(size, count=itertools.count()):  # noqa: B008
        if next(count) == failing:
            raise OSError("the secure channel broke")
        time.sleep(0.005)

    layers, pool = usual()
    everything = blocks(layers, pool, range(BLOCKS), range(BLOCKS))
    with closing(Mover(WatchedPort(fail_once), pool.shape[1], 60)) as mover:
        mover.submit(0, restores, everything)
        mover.wait({0})
        at_the_report = torch.stack(layers), pool.copy()
        time.sleep(0.03)
        assert torch.equal(at_the_report[0], torch.stack(layers))
        assert np.array_equal(at_the_report[1], pool)
        mover.submit(1, restores, everything)
        mover.wait({1})
        assert [outcome.succeeded for outcome in mover.take_outcomes()] == [False, True]
        assert mover.totals == {"failed": 1, "restored" if restores else "stored": pool.nbytes}


def test_a_stuck_transfer_is_fatal_and_does_not_hold_up_the_exit(monkeypatch):
    monkeypatch.setattr("vllm_cc.bridge.kv.mover._PATIENCE_AT_EXIT_S", 0.01)
    (layers, pool), port = usual(), WatchedPort()
    port.computed.clear()
    with closing(Mover(port, pool.shape[1], 0.05)) as mover:
        mover.submit(0, True, blocks(layers, pool, [1], [1]))
        for ask in (lambda: mover.wait({0}), mover.take_outcomes):
            with pytest.raises(CcError, match=r"no progress for 0.05 s \(--cc-drain-timeout"):
                ask()
    port.computed.set()


def test_the_trial_refuses_a_bridge_that_drops_bytes():
    port = WatchedPort()
    with closing(Mover(port, 128, 60)) as mover:
        try_round_trip(mover, port.device)
        assert not mover.totals and not mover.take_outcomes()
        port.copy_out = lambda target, source, size, stream: ctypes.memset(target, 0, size)
        with pytest.raises(CcError, match="did not reach the GPU and return unchanged"):
            try_round_trip(mover, port.device)


def test_no_file_backs_the_pool_and_no_dump_or_child_gets_it():
    pool = allocate_rows(1024, 4096)
    for entry in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        extent, *backing = entry.partition("\n")[0].split()
        start, end = (int(edge, 16) for edge in extent.split("-"))
        if start <= pool.ctypes.data < end:
            break
    assert backing == ["rw-p", "00000000", "00:00", "0"]
    assert {"dd", "dc"} <= set(entry.partition("VmFlags:")[2].split())


class LockingPort(HostPort):
    """A copy takes a while, and may hold a lock that launches need, as the emulator's `harsh`."""

    def __init__(self, stalls, copy_s):
        self.copies, self._copy_s, self._lock = 0, copy_s, threading.Lock()
        self._held_by_copies = self._lock if stalls else nullcontext()

    def copy_in(self, target, source, size, stream):
        with self._held_by_copies:
            self.copies += 1
            time.sleep(self._copy_s)
            ctypes.memmove(target, source, size)

    copy_out = copy_in

    def launching_on(self, stream):
        return self._lock


@pytest.mark.parametrize("stalls", [True, False])
def test_the_trial_finds_whether_copies_stall_launches(stalls):
    assert copies_stall_launches(LockingPort(stalls, copy_s=0.02)) == stalls


@contextmanager
def moving_during_a_step(stalls, restores=True):
    (layers, pool), port = usual(), LockingPort(stalls, copy_s=0.001)
    with closing(Mover(port, pool.shape[1], 5)) as mover, ExitStack() as step:
        mover.channel.copies_stall_launches = stalls
        step.enter_context(mover.channel.launching())
        mover.submit(0, restores, blocks(layers, pool, range(BLOCKS), range(BLOCKS)))
        yield port, mover, step


def finishes_unawaited(mover):
    mover.pause_for_restore(60)
    return [outcome.succeeded for outcome in mover.take_outcomes()] == [True]


def copies_when_still(port, least):
    deadline = time.monotonic() + 60
    while port.copies < least and time.monotonic() < deadline:
        time.sleep(0.005)
    time.sleep(0.05)
    return port.copies


@pytest.mark.parametrize("then", ["the step ends", "the engine waits for it"])
def test_a_restore_stalls_the_launches_for_only_a_few_slices(then, monkeypatch):
    monkeypatch.setattr(lane, "_LONGEST_YIELD_S", 3600)
    with moving_during_a_step(stalls=True) as (port, mover, step):
        assert copies_when_still(port, 3) == 3
        if then == "the step ends":
            step.close()
        else:
            mover.wait({0})
        assert finishes_unawaited(mover)


def test_each_step_lets_more_of_a_restore_through_though_no_time_lies_between(monkeypatch):
    monkeypatch.setattr(lane, "_LONGEST_YIELD_S", 3600)
    with moving_during_a_step(stalls=True) as (port, mover, step):
        assert copies_when_still(port, 3) == 3
        with mover.channel._change:
            step.close()
            step.enter_context(mover.channel.launching())
        assert copies_when_still(port, 6) == 6
        mover.wait({0})


def test_no_slice_of_a_store_begins_among_launches_that_it_would_stall(monkeypatch):
    monkeypatch.setattr(lane, "_LONGEST_YIELD_S", 3600)
    with moving_during_a_step(stalls=True, restores=False) as (port, mover, _):
        assert copies_when_still(port, 0) == 0
        mover.wait({0})
        assert [outcome.succeeded for outcome in mover.take_outcomes()] == [True]


def test_an_engine_that_never_stops_launching_does_not_starve_a_restore():
    started = time.monotonic()
    with moving_during_a_step(stalls=True) as (port, mover, _):
        assert finishes_unawaited(mover)
    assert time.monotonic() - started > (port.copies - 3) * lane._LONGEST_YIELD_S > 0.03


def test_where_copies_stall_nothing_no_slice_yields(monkeypatch):
    monkeypatch.setattr(lane, "_LONGEST_YIELD_S", 3600)
    with moving_during_a_step(stalls=False) as (_, mover, _):
        assert finishes_unawaited(mover)
