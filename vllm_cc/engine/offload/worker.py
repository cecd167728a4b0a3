"""Turns the connector's jobs into blocks and rows for the mover."""

import logging
from typing import TYPE_CHECKING

import numpy as np
from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.pointer_utils import iter_pointer_groups

from vllm_cc.bridge.kv.host_pool import allocate_rows
from vllm_cc.bridge.kv.lane import Blocks
from vllm_cc.bridge.kv.layout import Layout
from vllm_cc.bridge.kv.mover import Mover
from vllm_cc.bridge.kv.trial import copies_stall_launches, try_round_trip
from vllm_cc.bridge.port import open_port
from vllm_cc.engine.offload.step import OffloadStep
from vllm_cc.engine.runner import running_part

if TYPE_CHECKING:
    from vllm.v1.kv_offload.base import CanonicalKVCacheRef, CanonicalKVCaches, DevicePointers
    from vllm.v1.kv_offload.cpu.common import CPULoadStoreSpec

logger = logging.getLogger("vllm.cc")


class BridgeWorker(OffloadingWorker):
    def __init__(
        self, caches: "CanonicalKVCaches", chunks: int, blocks_per_chunk: int, timeout_s: float
    ) -> None:
        self._blocks_per_chunk = blocks_per_chunk
        # With pipeline parallelism, a rank may hold no layer of some group.
        self._layouts = {
            group: _layout_of(refs, caches)
            for group, refs in enumerate(caches.group_data_refs)
            if refs
        }
        widest = max((layout.block_bytes for layout in self._layouts.values()), default=1)
        self._pool = allocate_rows(chunks * blocks_per_chunk, widest)
        port = open_port(caches.tensors[0].tensor.device)
        self._mover = Mover(port, self._pool.shape[1], timeout_s)
        try:
            try_round_trip(self._mover, port.device)
            self._mover.channel.copies_stall_launches = copies_stall_launches(port)
        except BaseException:
            self._mover.close()
            raise
        if self._mover.channel.copies_stall_launches:
            logger.info("Copies hold up launches here, so KV transfers will yield to each step.")
        if (step := running_part(OffloadStep)) is not None:
            step.mover = self._mover

    def submit_store(
        self, job_id: int, device_ptrs: "DevicePointers", dst_spec: "CPULoadStoreSpec"
    ) -> bool:
        self._mover.submit(job_id, False, self._parts(device_ptrs, dst_spec))
        return True

    def submit_load(
        self,
        job_id: int,
        src_spec: "CPULoadStoreSpec",
        device_ptrs: "DevicePointers",
        expedited: bool = False,
    ) -> bool:
        self._mover.submit(job_id, True, self._parts(device_ptrs, src_spec), expedited)
        return True

    def get_finished(self) -> list[TransferResult]:
        return [TransferResult(*outcome) for outcome in self._mover.take_outcomes()]

    def wait(self, job_ids: set[int]) -> None:
        self._mover.wait(job_ids)

    def shutdown(self) -> None:
        self._mover.close()
        self._layouts.clear()
        self._pool = self._pool[:0].copy()

    def _parts(self, pointers: "DevicePointers", on_host: "CPULoadStoreSpec") -> list[Blocks]:
        per_chunk, chunks, parts = self._blocks_per_chunk, on_host.block_ids.astype(np.int64), []
        for group in iter_pointer_groups(pointers, per_chunk):
            own, chunks = chunks[: group.n_chunks], chunks[group.n_chunks :]
            rows = (own[:, None] * per_chunk + np.arange(per_chunk)).ravel()
            rows = rows[group.skip : group.skip + group.group_size]
            if len(rows) != group.group_size or rows.min() < 0 or rows.max() >= len(self._pool):
                raise ValueError("a KV transfer names chunks that the pool does not have")
            if (layout := self._layouts.get(group.group_idx)) is not None:
                first_layer = pointers.ptrs[group.dev_ptr_offset :][: group.group_size]
                parts.append(Blocks(layout, layout.blocks_at(first_layer), self._pool, rows))
        return parts


def _layout_of(refs: list["CanonicalKVCacheRef"], caches: "CanonicalKVCaches") -> Layout:
    # Layers that share their pages name one tensor.
    used: dict[int, int] = {}
    for ref in refs:
        used[ref.tensor_idx] = max(ref.page_size_bytes, used.get(ref.tensor_idx, 0))
    return Layout([caches.tensors[index].tensor[:, :size] for index, size in used.items()])
