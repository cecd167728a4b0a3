"""vLLM's buffers through our uploader and the real scatter kernel, against a plain model."""

import array
import random

import numpy as np
import pytest
import torch

from tests.conftest import has_gpu

pytestmark = pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview")
CPU = torch.device("cpu")


@pytest.fixture
def uploader(vllm_loaded, monkeypatch):
    from vllm.v1.worker.gpu import buffer_utils

    from vllm_cc.bridge.port import HostPort
    from vllm_cc.bridge.routes import Sender
    from vllm_cc.bridge.uploads import Uploader

    monkeypatch.setattr(buffer_utils, "is_uva_available", lambda: False)
    return Uploader(Sender(HostPort()), packs=True, skips=True)


def adopted(uploader, kind, *args):
    from vllm.v1.worker.gpu import buffer_utils

    from vllm_cc.engine.decode.buffers import adopt

    buffer = getattr(buffer_utils, kind)(*args)
    adopt(buffer, uploader)
    return buffer


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32])
@pytest.mark.parametrize("seed", range(3))
def test_staged_writes_land_in_order_even_where_they_overlap(uploader, dtype, seed):
    rng = random.Random(seed)
    rows, expected = (
        adopted(uploader, "StagedWriteTensor", (4, 2500), dtype, CPU),
        np.zeros((4, 2500)),
    )
    for _ in range(6):
        uploader.hold()
        for _ in range(rng.randint(1, 4)):
            row, start = rng.randrange(4), rng.randrange(20)
            values = [rng.randrange(99) for _ in range(rng.choice([1, 9, 2400]))]
            staged = rng.choice([list, np.array, lambda v: array.array("q", v)])(values)
            rows.stage_write(row, np.int32(start), staged)
            expected[row, start : start + len(values)] = values
        rows.apply_write()
        assert np.array_equal(rows.gpu.numpy(), expected)
        uploader.release()


def test_a_reused_row_is_written_again_after_a_kernel_advanced_it(uploader):
    computed = adopted(uploader, "StagedWriteTensor", 4, torch.int32, CPU)
    for _ in range(2):
        computed.stage_write_elem(2, 16)
        computed.apply_write()
        assert computed.gpu.tolist() == [0, 0, 16, 0]
        computed.gpu[2] += 5


def test_reading_one_buffer_sends_only_if_that_one_is_held(uploader):
    held, other = (adopted(uploader, "UvaBackedTensor", 4, torch.float32) for _ in range(2))
    uploader.hold()
    held.np[1] = 0.5
    held.copy_to_uva()
    assert other.gpu.tolist() == [0] * 4 and uploader.sender.tally.count == 0
    assert held.gpu.tolist() == [0, 0.5, 0, 0] and uploader.sender.tally.count == 1


def test_prefix_uploads_and_whole_uploads_can_alternate(uploader):
    values = adopted(uploader, "UvaBackedTensor", 4, torch.int32)
    for number, length in enumerate([None, 2, None, 3, 3, None]):
        values.np[0] = number // 2
        values.copy_to_uva(length)
        assert values.gpu.tolist() == values.np[:length].tolist()


def test_values_narrower_than_a_word_stay_with_stock(uploader):
    flags = adopted(uploader, "UvaBackedTensor", 3, torch.bool)
    flags.np[1] = True
    assert flags.copy_to_uva().tolist() == [False, True, False]
    assert uploader.sender.tally.count == 0


@pytest.mark.parametrize("known_version", [True, False])
def test_batch_indices_wait_only_in_code_that_we_have_read(uploader, monkeypatch, known_version):
    from vllm_cc.engine.decode import indices

    if not known_version:
        monkeypatch.setattr(indices, "_READ_VERSIONS", set())
    uploads, starts = indices.IndexUploads(uploader), torch.zeros(3, dtype=torch.int32)
    uploader.hold()
    mapping = uploads.upload(None, np.array([4, 2]), device=CPU, dtype=torch.int64)
    assert uploader.sender.tally.count == (0 if known_version else 1)
    uploads.upload(None, np.array([0, 1, 2], "i4"), out=starts)
    assert (mapping.tolist(), starts.tolist()) == ([4, 2], [0, 1, 2])
    assert uploader.sender.tally.count == (1 if known_version else 2)
