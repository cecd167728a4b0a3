import numpy as np
import pytest
import torch

from vllm_cc.bridge import routes
from vllm_cc.bridge.downloads import Downloader, DownloadStyle
from vllm_cc.bridge.drain import Drain
from vllm_cc.bridge.port import open_port
from vllm_cc.bridge.route_probe import settle_route
from vllm_cc.bridge.uploads import Mirror, Uploader

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("route", [None, routes.PLAIN, routes.STAGED, routes.pageable()], ids=str)
@pytest.mark.parametrize("drained", [True, False])
def test_a_round_trip_behind_a_busy_gpu(route, drained):
    port = open_port(torch.device("cuda"))
    sender = routes.Sender(port)
    print(settle_route(sender, route))
    drain = Drain(60, port.enter_thread) if drained else None
    downloader = Downloader(port, DownloadStyle(packed=True), drain, max_in_flight=40)
    host, rng, expected = np.zeros(100_000, "i4"), np.random.default_rng(0), []
    mirror = Mirror(Uploader(sender, True, True), torch.empty(100_000, dtype=torch.int32).cuda())
    port.occupy(0.05)
    for size in [5, 100_000, 3000, 20_000] * 10:
        host[:size] = rng.integers(1 << 30, size=size)
        mirror.update(host)
        expected.append((downloader.fetch([mirror.tensor, mirror.tensor[:3].long()]), host.copy()))
    for download, values in expected:
        download.wait()
        assert np.array_equal(download.arrays[0], values)
        assert np.array_equal(download.arrays[1], values[:3])
    if drain:
        drain.close()
