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

    def __init__(self, patience_s, free_gib):
        super().__init__()
        self.patience_s, self.free_bytes = patience_s, lambda: free_gib * GIB
        self.made, self.pass_began, self.is_gone = threading.Event(), threading.Event(), False

    def create_context(self):
        self.made.set()
        return self

    def destroy(self):
        self.pass_began.wait(self.patience_s)
        self.is_gone = True


class Worker:
    def __init__(self, device, error):
        self._device, self._error, self.was_gone = device, error, {}
        self.model_runner = SimpleNamespace(profile_run=self._forward_pass)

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


def after_a_load(patience_s, free_gib=40, error=None):
    device = SlowToDestroy(patience_s, free_gib)
    teardown.retired.append(pool := Pool(device, PoolSize(2, 1, 4096)))
    device.made.wait()
    pool.close()
    teardown.guard(worker := Worker(device, error))
    return worker, device


@pytest.mark.parametrize(
    ("free_gib", "overlaps"), [(40, True), (16, True), (15, False), (0, False)]
)
def test_the_teardown_overlaps_the_forward_pass_only_with_room(free_gib, overlaps):
    worker, _ = after_a_load(60 if overlaps else 0.05, free_gib)
    assert worker.determine_available_memory() == 7
    assert worker.was_gone == {"in the pass": not overlaps, "when measured": True}
    assert worker.model_runner.profile_run == worker._forward_pass


def test_a_failed_forward_pass_leaves_no_context():
    worker, device = after_a_load(60, error=MemoryError())
    with pytest.raises(MemoryError):
        worker.determine_available_memory()
    assert device.is_gone and not teardown.retired


def test_a_model_that_is_not_profiled_waits_before_capture():
    worker, _ = after_a_load(0.05)
    worker.compile_or_warm_up_model()
    assert worker.was_gone == {"in capture": True}
