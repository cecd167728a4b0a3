"""One rank of a Gloo all-reduce: RANK MASTER_ADDRESS. Prints a digest of the result."""

import hashlib
import sys

import torch
import torch.distributed as dist

rank, master = int(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", init_method=f"tcp://{master}:29500", rank=rank, world_size=3)
# Whole numbers, so that the order of the sum cannot matter.
tensor = torch.randint(1000, (100_000,), generator=torch.Generator().manual_seed(rank)).float()
dist.all_reduce(tensor)
print(hashlib.sha256(tensor.numpy().tobytes()).hexdigest())
dist.barrier()
dist.destroy_process_group()
