"""Mends faults of vLLM's offloading connector that lie outside its spec."""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from vllm_cc.engine.offload import seams
from vllm_cc.policy.offload import GPU_BLOCKS_OPTION, OUR_SPEC, STATE_GROUPS_OPTION
from vllm_cc.policy.plan import Plan

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import (
        MultiKVConnectorMetadata,
    )
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.common import (
        OffloadingConnectorMetadata,
    )
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.kv_cache_interface import KVCacheConfig
    from vllm.v1.kv_offload.config import OffloadingConfig
    from vllm.v1.worker.worker_base import WorkerWrapperBase


def install(plan: Plan) -> None:
    if plan.offload:
        seams.EARLY_FLUSH.check()
    if plan.offload.get("spec_name") == OUR_SPEC:
        _wrap_config()


def guard_other_connectors(plan: Plan, wrapper: "WorkerWrapperBase") -> None:
    """A connector that the plan leaves alone, such as a MultiConnector, may offload too."""
    if plan.offload or wrapper.vllm_config.kv_transfer_config is None:
        return
    seams.EARLY_FLUSH.check()
    runner = wrapper.worker.model_runner
    update_requests = runner.update_requests

    def flush_and_update(scheduler_output: "SchedulerOutput") -> None:
        flush_before_overwrite(scheduler_output)
        update_requests(scheduler_output)

    runner.update_requests = flush_and_update


def flush_before_overwrite(step: "SchedulerOutput") -> None:
    """Ends the stores that read a block which this step gives to another request.

    vLLM waits for them just before the forward pass. By then it may have zeroed the block, copied
    another into it, or written a Mamba state there.
    """
    if _has_stores_to_flush(step.kv_connector_metadata):
        from vllm.distributed.kv_transfer import get_kv_transfer_group

        # vLLM's own call follows, and finds nothing left to do.
        get_kv_transfer_group().handle_preemptions(step.kv_connector_metadata)


def _has_stores_to_flush(metadata: object) -> bool:
    of_offload, of_several = _metadata_classes()
    if isinstance(metadata, of_several):
        return any(map(_has_stores_to_flush, metadata.metadata))
    return isinstance(metadata, of_offload) and bool(metadata.jobs_to_flush)


@functools.cache
def _metadata_classes() -> tuple[
    type["OffloadingConnectorMetadata"], type["MultiKVConnectorMetadata"]
]:
    """Looked up once, since every step needs them."""
    return seams.STORES_TO_FLUSH.get(), seams.SEVERAL_CONNECTORS.get()


def offers_last_window_only(vllm_config: "VllmConfig") -> bool:
    """Then each turn of a chat offers another sliding window, and none is ever seen twice."""
    return vllm_config.cache_config.prefix_cache_retention_interval is not None


@functools.cache
def _wrap_config() -> None:
    seams.OFFLOAD_CONFIG.wrap(_build_config)


def _build_config(
    original: Callable[..., "OffloadingConfig"], vllm_config: "VllmConfig", cache: "KVCacheConfig"
) -> "OffloadingConfig":
    config = original(vllm_config, cache)
    if config.extra_config.get("spec_name") != OUR_SPEC:
        return config
    block_bytes = config.worker_kv_bytes_per_block
    if config.parallel.pp_size > 1:
        # Every stage sizes its pool by the largest stage's blocks. Otherwise that stage would
        # have fewer chunks than the scheduler hands out.
        seams.PIPELINED.check()
        block_bytes = max(stage.bytes_per_block for stage in cache.pipeline_stages)
    options = {**config.extra_config, GPU_BLOCKS_OPTION: cache.num_blocks}
    # vLLM counts a Mamba state as a window of one chunk.
    windows = {group.group_id: group.sliding_window_size_in_chunks for group in config.groups}
    if offers_last_window_only(vllm_config):
        options[STATE_GROUPS_OPTION] = [group for group, size in windows.items() if size]
    elif cache.has_mamba_layers:
        options[STATE_GROUPS_OPTION] = [group for group, size in windows.items() if size == 1]
    return dataclasses.replace(config, worker_kv_bytes_per_block=block_bytes, extra_config=options)
