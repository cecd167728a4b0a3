import torch

from vllm_cc.bridge.pool.batches import Batch


def test_pieces_cross_as_one_copy_only_within_one_allocation():
    memory = bytearray(128)
    first, neighbour = (
        torch.frombuffer(memory, dtype=torch.uint8, offset=offset, count=64) for offset in (0, 64)
    )
    batch = Batch(128)
    for target in (*first.split(32), *neighbour.split(32)):
        batch.add(target, torch.ones(32, dtype=torch.uint8), target)
    runs = batch.fill(torch.empty(128, dtype=torch.uint8))
    assert runs == [(0, first.data_ptr(), 64), (64, neighbour.data_ptr(), 64)]
