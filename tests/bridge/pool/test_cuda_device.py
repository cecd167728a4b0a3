"""The pool's real driver calls, under the emulator, on a stand-in driver that moves bytes."""

import ctypes
import os

from tests.bridge.emulator.harness import emulated

SIZE, SLOT = 6 << 20, 256 << 10


def load_through_pool(contexts):
    import torch
    from cuda.bindings import driver as cuda

    from vllm_cc.bridge.pool.cuda_device import CudaDevice
    from vllm_cc.bridge.pool.deferral import Deferral
    from vllm_cc.bridge.pool.pool import Pool
    from vllm_cc.bridge.pool.uploads import BulkUploads
    from vllm_cc.bridge.probe.gpu import Gpu, call
    from vllm_cc.policy.pool import PoolSize

    def new_bytes(size):
        """torch itself can't start on the stand-in."""
        memory = (ctypes.c_ubyte * size).from_address(int(call(cuda.cuMemAlloc, size)))
        return torch.frombuffer(memory, dtype=torch.uint8)

    os.environ["STAND_IN_MOVES_BYTES"] = "1"
    Gpu()
    device = CudaDevice()
    device.new_bytes = new_bytes
    target, source = new_bytes(SIZE), torch.randint(0, 256, (SIZE,), dtype=torch.uint8)
    assert device.holds(target) and not device.holds(source) and device.free_bytes() > SIZE
    pool = Pool(device, PoolSize(contexts, 2, SLOT))
    pool.wait_until_usable()
    uploads = BulkUploads(pool, lambda size: None)
    with Deferral([target], uploads):
        target.copy_(source)
    uploads.finish()
    pool.join()
    assert torch.equal(target, source) and not uploads.has_given_up
    return pool, device


@emulated(max_contexts=3, h2d_gbps=0.005, many_h2d_gbps=0.02)
def test_it_loads_with_the_contexts_that_it_gets_and_gives_them_back(driver):
    pool, device = load_through_pool(contexts=5)
    assert len(pool.contexts_used) == 3
    trials = 6
    uploads = driver.ledger.uploads
    assert (uploads.count, uploads.bytes) == (SIZE // SLOT + trials, SIZE + 256 * trials)
    assert len({device.create_context() for _ in range(2)}) == 2
