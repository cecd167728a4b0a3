"""Whatever a model does while it loads, the outcome is that of plain torch."""

import ctypes
import itertools
import os
import random
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.multiprocessing.reductions import StorageWeakRef

from tests.bridge.pool.slow_device import SLOT, SlowDevice, pooled
from vllm_cc.bridge.pool.device import DeviceError
from vllm_cc.errors import CcError

SHAPE = (6, 20, 36)


def bits(tensor):
    return tensor.detach().contiguous().view(-1).view(torch.uint8).tolist()


def random_bits(shape, dtype, seed=0):
    size = (*shape[:-1], shape[-1] * dtype.itemsize)
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0, 256, size, dtype=torch.uint8, generator=generator).view(dtype)


def load_at_random(seed, weights, sources):
    """Slices, ties, overwrites and reads back, as weight loaders do. Returns what it saw."""
    rng, seen = random.Random(seed), []
    for _ in range(40):
        sizes = [rng.choice([size, rng.randint(1, size)]) for size in SHAPE]

        def part(tensor, sizes=sizes):
            starts = [
                rng.randint(0, whole - size) for whole, size in zip(SHAPE, sizes, strict=True)
            ]
            return tensor[tuple(slice(at, at + n) for at, n in zip(starts, sizes, strict=True))]

        target, source = part(rng.choice(weights).data), part(rng.choice(sources))
        match rng.randrange(12):
            case 0:
                target.fill_(rng.random())
            case 1:
                source.mul_(2)
            case 2:
                seen.append(torch.cat([target, target]).float().sum().item())
            case 3:
                seen.append(ctypes.string_at(target.data_ptr(), 2))
            case 4:
                target[0, ...] = source[0]
            case 5:
                target.transpose(0, 2).copy_(source.permute(2, 1, 0), non_blocking=True)
            case 6:
                target.copy_(source[:1])
            case 7:
                torch.add(source, 1, out=target)
            case 8:
                target.copy_(target * 2)
            case _:
                target.copy_(source)
    return seen


@pytest.mark.parametrize("seed", range(25))
def test_any_way_of_loading_gives_the_same_bits(seed):
    def fresh():
        torch.manual_seed(seed)
        dtypes = (torch.float32, torch.bfloat16)
        weights = [torch.nn.Parameter(torch.zeros(SHAPE, dtype=d), False) for d in dtypes]
        return weights, [torch.randn(SHAPE).to(dtype) for dtype in dtypes]

    (expected, sources), (actual, same_sources) = fresh(), fresh()
    with pooled(actual, SlowDevice(seed)) as deferral:
        seen = load_at_random(seed, actual, same_sources)
    assert seen == load_at_random(seed, expected, sources)
    assert list(map(bits, actual)) == list(map(bits, expected))
    assert deferral.pool.usage.bytes > 0


@pytest.mark.parametrize(
    "dtype", ["bfloat16", "float8_e4m3fn", "float8_e8m0fnu", "float4_e2m1fn_x2", "int32", "int64"]
)
def test_every_bit_pattern_of_a_tensor_larger_than_a_slot_arrives(dtype):
    source = random_bits((3, 2 * SLOT + 8), getattr(torch, dtype))
    target = random_bits(source.shape, source.dtype, seed=1)
    with pooled([target]) as deferral:
        target.copy_(source)
    assert bits(target) == bits(source)
    assert (deferral.pool.usage.bytes, deferral.bypassed) == (source.nbytes, 0)


def test_small_tensors_travel_together():
    scales = torch.zeros(200)
    with pooled([scales]) as deferral:
        for expert in range(200):
            scales[expert] = torch.tensor(expert + 0.5)
    assert scales.tolist() == [expert + 0.5 for expert in range(200)]
    assert deferral.pool.usage.crossings == 1


def test_halves_that_interleave_travel_together_too():
    source, experts = torch.randn(8, 4, 16), torch.zeros(8, 4, 16)
    with pooled([experts]) as deferral:
        for expert, half in itertools.product(range(8), (slice(0, 8), slice(8, 16))):
            experts[expert, :, half].copy_(source[expert, :, half])
    assert torch.equal(experts, source) and deferral.pool.usage.crossings == 1


def test_a_weight_that_the_model_repacks_is_freed():
    weights = [torch.zeros(8)]
    memory = StorageWeakRef(weights[0].untyped_storage())
    with pooled(weights):
        weights[0].copy_(torch.ones(8))
        repacked = weights.pop().flip(0)
        assert memory.expired() and repacked.all()


def test_only_the_ranks_slice_crosses():
    source, target = torch.randn(64, 96), torch.zeros(64, 32)
    with pooled([target]) as deferral:
        target.copy_(source.narrow(1, 32, 32))
    assert torch.equal(target, source[:, 32:64]) and deferral.pool.usage.bytes == target.nbytes


def test_copies_are_seen_through_stocks_own_wrapper(monkeypatch):
    plain = torch.Tensor.copy_
    monkeypatch.setattr(torch.Tensor, "copy_", lambda self, *rest: plain(self, *rest))
    target = torch.zeros(8)
    with pooled([target]) as deferral:
        target.copy_(torch.ones(8))
    assert deferral.pool.usage.bytes == target.nbytes and target.all()


def test_lanes_work_side_by_side():
    meeting = threading.Barrier(6, timeout=60)
    target = torch.zeros(6 * SLOT, dtype=torch.uint8)
    with pooled([target], SlowDevice(before_crossing=meeting.wait)) as deferral:
        target.copy_(torch.ones_like(target))
    assert target.all() and len(deferral.pool.contexts_used) == 3


@pytest.mark.parametrize(
    ("fault", "warning"),
    [({"limit": 2}, "OUT_OF_MEMORY"), ({"dead_contexts": [2]}, "not those that arrived")],
)
def test_it_goes_on_without_a_context_that_is_refused_or_does_not_deliver(caplog, fault, warning):
    source, target = torch.randn(200, SLOT), torch.zeros(200, SLOT)
    with pooled([target], SlowDevice(**fault), contexts=4) as deferral:
        target.copy_(source)
    assert torch.equal(target, source) and len(deferral.pool.contexts_used) == 2
    assert warning in caplog.text


def test_a_pool_that_delivers_nothing_is_not_used():
    with pytest.raises(DeviceError, match="no working lane"), pooled([], SlowDevice(0, 8, [0])):
        pass


@pytest.mark.parametrize("failing", [0, 3, 9])
def test_what_the_driver_refuses_is_copied_by_torch(failing):
    def fail_once(count=itertools.count()):  # noqa: B008
        if next(count) == failing:
            raise DeviceError("cuMemcpyPeerAsync failed")

    source, target = torch.randn(40, SLOT // 4), torch.zeros(40, SLOT // 2)
    with pooled([target], SlowDevice(before_crossing=fail_once)):
        for rows in range(0, 40, 4):
            target[rows : rows + 4, ::2].copy_(source[rows : rows + 4])
    assert torch.equal(target[:, ::2], source) and not target[:, 1::2].any()


def test_a_file_cut_short_during_the_load_is_named_even_if_the_model_swallows_it(tmp_path):
    shard = tmp_path / "model 1.safetensors"
    save_file({"weight": torch.ones(64, SLOT)}, shard)
    source, target = load_file(shard)["weight"], torch.zeros(64, SLOT)
    os.truncate(shard, 5 * SLOT)
    refusal = pytest.raises(CcError, match=f"cannot read {shard}: it was cut short")
    with refusal, pooled([target]), pytest.raises(CcError):
        target.copy_(source)


def test_ctrl_c_drops_what_is_queued_and_leaves_nothing():
    target = torch.zeros(SLOT * 12, dtype=torch.uint8)
    with pytest.raises(KeyboardInterrupt), pooled([target]):
        target.copy_(torch.ones_like(target))
        raise KeyboardInterrupt
    assert not target.all()


@pytest.mark.parametrize("has_gaps", [False, True])
def test_no_lane_writes_while_a_kernel_of_the_engines_may_be_queued(has_gaps):
    events = []
    device = SlowDevice(before_crossing=lambda: events.append("cross"))
    device.finish = lambda: events.append("finish")
    target = torch.zeros(8, 8)
    with pooled([target], device):
        for rows in (target[:4], target[4:]):
            if not has_gaps:
                rows.fill_(1)
            events.append("kernel")
            part = rows[:, ::2] if has_gaps else rows
            part.copy_(torch.ones(part.shape))
            rows.sum()
    assert "kernel cross" not in " ".join(events) and events.count("cross") == 2
