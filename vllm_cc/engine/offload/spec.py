"""vLLM's CPU offloading spec, with our worker, and with its reuse tracker mended and metered."""

import functools
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vllm.v1.kv_offload.base import OffloadingCounterMetadata, get_offload_group_idx
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec

from vllm_cc.engine.offload.worker import BridgeWorker
from vllm_cc.errors import CcError
from vllm_cc.policy.offload import GPU_BLOCKS_OPTION, STATE_GROUPS_OPTION, TIMEOUT_OPTION
from vllm_cc.policy.settings import DEFAULT_DRAIN_TIMEOUT_S

if TYPE_CHECKING:
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import (
        OffloadingConnectorStats,
    )
    from vllm.v1.kv_offload.base import CanonicalKVCaches, OffloadingMetricMetadata, OffloadKey
    from vllm.v1.kv_offload.config import OffloadingConfig
    from vllm.v1.kv_offload.cpu.manager import CPUOffloadingManager

_SKIPPED_BYTES = "vllm_cc:kv_skipped_bytes"
_STOCK_TRACKER_SIZE = 64_000


class BridgeOffloadingSpec(CPUOffloadingSpec):
    extra_config: dict[str, Any]

    def __init__(self, config: "OffloadingConfig") -> None:
        # That option has vLLM pin its pool in the background, and our pool is not pinned.
        super().__init__(replace(config, extra_config={**config.extra_config, "async_init": False}))
        self._bridge_worker: BridgeWorker | None = None
        if not self.num_chunks:
            raise CcError(
                f"the KV offload pool has {int(self.extra_config['cpu_bytes_to_use'])} bytes, and "
                f"one block needs {self.kv_bytes_per_chunk}. Raise --kv-offloading-size."
            )
        # Stock's tracker forgets a block before a large GPU evicts it, so it is never stored.
        held = (self.extra_config.get(GPU_BLOCKS_OPTION, 0) + self.num_chunks) * len(config.groups)
        self.extra_config = {
            "max_tracker_size": max(_STOCK_TRACKER_SIZE, held),
            **self.extra_config,
        }

    @classmethod
    def build_metric_definitions(
        cls, extra_config: dict[str, Any]
    ) -> dict[str, "OffloadingMetricMetadata"]:
        skipped = OffloadingCounterMetadata("KV bytes not stored, being under store_threshold.")
        return super().build_metric_definitions(extra_config) | {_SKIPPED_BYTES: skipped}

    def get_manager(self) -> "CPUOffloadingManager":
        manager = super().get_manager()
        if "get_stats" not in vars(manager):
            manager.get_stats = functools.partial(self._get_stats, manager.get_stats, manager)
            if self.extra_config.get(STATE_GROUPS_OPTION):
                record = manager._record_accesses
                manager._record_accesses = functools.partial(self._admit_states, record, manager)
        return manager

    def get_worker(self, kv_caches: "CanonicalKVCaches") -> BridgeWorker:
        if self._bridge_worker is None:
            timeout_s = self.extra_config.get(TIMEOUT_OPTION, DEFAULT_DRAIN_TIMEOUT_S)
            sizes = self.num_chunks, self.blocks_per_chunk
            self._bridge_worker = BridgeWorker(kv_caches, *sizes, timeout_s)
        return self._bridge_worker

    def _uses_shared_region(self) -> bool:
        """Stock's is a file in /dev/shm, which it registers with CUDA."""
        return False

    def _admit_states(
        self,
        record: Callable[..., None],
        manager: "CPUOffloadingManager",
        keys: Collection["OffloadKey"],
        counted: object,
    ) -> None:
        """Lets a Mamba state or a sliding window be stored the first time that it is seen.

        vLLM does not offer it again when a longer prompt hits it in the GPU's cache, so its count
        would never reach the threshold. Without it, the prefix's other blocks are of no use.
        """
        record(keys, counted)
        for key in manager.counts.keys() & keys:
            if get_offload_group_idx(key) in self.extra_config[STATE_GROUPS_OPTION]:
                manager.counts[key] = manager.store_threshold

    def _get_stats(
        self, original: Callable[[], "OffloadingConnectorStats"], manager: "CPUOffloadingManager"
    ) -> "OffloadingConnectorStats":
        chunk_bytes = self.cpu_page_size_per_worker * self.config.parallel.world_size
        skipped = manager.stores_skipped_in_current_batch * chunk_bytes
        stats = original()
        stats.increase_counter(_SKIPPED_BYTES, skipped)
        return stats
