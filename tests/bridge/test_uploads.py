import random

import numpy as np
import pytest
import torch

from tests.bridge.simulated_port import SimulatedPort
from vllm_cc.bridge import routes
from vllm_cc.bridge.uploads import Mirror, Repeater, Uploader


@pytest.fixture
def make_uploader(monkeypatch):
    def make(port, route=routes.STAGED, packs=True, skips=True):
        monkeypatch.setattr(routes, "scatter", port.scatter)
        return Uploader(routes.Sender(port, route), packs, skips)

    return make


@pytest.mark.parametrize("route", [routes.PLAIN, routes.STAGED, routes.pageable(256)], ids=str)
@pytest.mark.parametrize(("packs", "skips"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize("seed", range(6))
def test_every_kernel_sees_what_the_host_had_written(make_uploader, route, packs, skips, seed):
    rng = random.Random(seed)
    port = SimulatedPort(seed, eagerness=rng.choice([0, 0.3, 0.6]))
    uploader = make_uploader(port, route, packs, skips)
    port.pinned_allocations = port.host_waits = 0
    hosts = [np.zeros(size, dtype) for size, dtype in [(7, "f4"), (40, "i8"), (70_000, "i4")]]
    mirrors = [Mirror(uploader, torch.from_numpy(host - 1)) for host in hosts]
    repeater, shared = Repeater(uploader), torch.zeros(5, dtype=torch.int32)
    indices, reads = np.arange(5, dtype="i4"), []
    for _ in range(40):
        uploader.hold()
        for host, mirror in zip(hosts, mirrors, strict=True):
            for _ in range(rng.choice([1, 1, 2])):
                for _ in range(rng.choice([0, 0, 1, 3])):
                    host[rng.randrange(len(host))] = rng.randrange(3)
                mirror.update(host)
        if rng.random() < 0.3:
            indices = np.array([rng.randrange(9) for _ in range(5)], "i4")
        repeater.upload(indices, shared)
        uploader.release()
        reads += [
            (port.read_later(m.tensor), h.copy()) for m, h in zip(mirrors, hosts, strict=True)
        ]
        reads.append((port.read_later(shared), indices))
        port.enqueue(lambda: shared.fill_(-1))  # As a dummy run does.
    assert port.host_waits == port.pinned_allocations == 0
    port.run_all()
    for seen, written in reads:
        assert np.array_equal(seen.numpy(), written)


def test_a_step_crosses_once_with_its_changes_and_not_at_all_without(make_uploader):
    port = SimulatedPort()
    uploader = make_uploader(port)
    hosts = [np.zeros(1000, "i4") for _ in range(5)]
    mirrors = [Mirror(uploader, torch.empty(1000, dtype=torch.int32)) for _ in hosts]

    def step():
        port.copies_in.clear()
        uploader.hold()
        for host, mirror in zip(hosts, mirrors, strict=True):
            mirror.update(host)
        uploader.release()
        return [size for size, _ in port.copies_in]

    assert step() == [5 * (24 + 4000)]
    assert step() == []
    hosts[1][500] = hosts[3][7] = 1
    assert step() == [2 * (24 + 4)]
    uploader.epoch += 1
    assert step() == [5 * (24 + 4000)]


def test_a_change_is_judged_by_its_bits(make_uploader):
    port = SimulatedPort()
    mirror = Mirror(make_uploader(port), torch.empty(1))
    for value in (0.0, -0.0, np.nan, np.nan):
        mirror.update(np.array([value], "f4"))
    assert len(port.copies_in) == 3


@pytest.mark.parametrize(
    ("route", "words", "on_compute_stream"),
    [
        (routes.PLAIN, 10, True),
        (routes.STAGED, 10, False),
        (routes.pageable(1024), 10, True),
        (routes.pageable(1024), 1000, False),
    ],
)
def test_only_a_packet_that_will_not_wait_takes_the_compute_stream(
    make_uploader, route, words, on_compute_stream
):
    port = SimulatedPort()
    Mirror(make_uploader(port, route), torch.empty(words)).update(np.ones(words, "f4"))
    [(_, stream)] = port.copies_in
    assert (stream == port.compute_stream()) == on_compute_stream
