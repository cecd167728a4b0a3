"""vLLM must never read the GPU's free memory while a pool's contexts are left."""

import threading
from types import SimpleNamespace

import pytest

from vllm_cc.bridge.pool.device import HostContext, HostDevice
from vllm_cc.bridge.pool.pool import Pool
from vllm_cc.engine.loader import teardown
from vllm_cc.policy.pool import PoolSize

GIB = 1 << 30


class SlowToDestroy(HostDevice, HostContext):
    """Its one extra context lasts until a forward pass has begun, or for a moment if none does."""

    def __init__(self):
        super().__init__()
        self.made, self.pass_began, self.is_gone = threading.Event(), threading.Event(), False

    def create_context(self):
        self.made.set()
        return self

    def destroy(self):
        self.pass_began.wait(self.patience_s)
        self.is_gone = True


class Worker:
    def __init__(self, device, unrequested, reserved=None, error=None):
        self._device, self._error, self.was_gone = device, error, {}
        self.model_runner = SimpleNamespace(profile_run=self._forward_pass)
        self.cache_config = SimpleNamespace(kv_cache_memory_bytes=reserved)
        if unrequested is not None:
            self.init_snapshot = SimpleNamespace(free_memory=70 * GIB + unrequested)
            self.requested_memory = 70 * GIB

    def _forward_pass(self):
        self.was_gone["in the pass"] = self._device.is_gone
        self._device.pass_began.set()
        if self._error:
            raise self._error

    def determine_available_memory(self):
        self.model_runner.profile_run()
        self.was_gone["when measured"] = self._device.is_gone
        return 7

    def compile_or_warm_up_model(self):
        self.was_gone["in capture"] = self._device.is_gone


def after_a_load(patience_s, *args, **named):
    device = SlowToDestroy()
    device.patience_s = patience_s
    teardown.retired.append(pool := Pool(device, PoolSize(2, 1, 4096)))
    device.made.wait()
    pool.close()
    teardown.guard(worker := Worker(device, *args, **named))
    return worker, device


@pytest.mark.parametrize(
    ("unrequested", "reserved", "overlaps"),
    [
        (8 * GIB, None, True),
        (GIB, None, False),
        (0, 8 * GIB, True),
        (8 * GIB, GIB, False),
        (None, 8 * GIB, False),
    ],
)
def test_the_teardown_overlaps_the_forward_pass_only_with_room(unrequested, reserved, overlaps):
    worker, _ = after_a_load(60 if overlaps else 0.05, unrequested, reserved)
    assert worker.determine_available_memory() == 7
    assert worker.was_gone == {"in the pass": not overlaps, "when measured": True}
    assert worker.model_runner.profile_run == worker._forward_pass


def test_a_failed_forward_pass_leaves_no_context():
    worker, device = after_a_load(60, 8 * GIB, error=MemoryError())
    with pytest.raises(MemoryError):
        worker.determine_available_memory()
    assert device.is_gone and not teardown.retired


def test_a_model_that_is_not_profiled_waits_before_capture():
    worker, _ = after_a_load(0.05, 8 * GIB)
    worker.compile_or_warm_up_model()
    assert worker.was_gone == {"in capture": True}
