"""Our spec's sizes, with vLLM's own manager."""

from types import SimpleNamespace

import pytest

from tests.conftest import has_gpu
from vllm_cc.errors import CcError
from vllm_cc.policy.offload import OUR_SPEC

pytestmark = [
    pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview"),
    pytest.mark.usefixtures("vllm_loaded"),
]
PAGE = 4096


def spec_of(stage=0, layers=(4,), gpu_blocks=100, windows=(None,), mamba=False, **options):
    from vllm.v1.kv_offload import config as offload

    from vllm_cc.engine.offload import repairs
    from vllm_cc.engine.offload.spec import BridgeOffloadingSpec

    ranks = len(layers)
    retention = SimpleNamespace(prefix_cache_retention_interval=options.pop("retention", 0))
    config = offload.OffloadingConfig(
        groups=[offload.OffloadingGroupConfig(16, ("layer",), *g) for g in enumerate(windows)],
        worker_kv_bytes_per_block=layers[stage] * PAGE,
        enable_kv_cache_events=False,
        extra_config={"spec_name": OUR_SPEC, "cpu_bytes_to_use": 1 << 30} | options,
        engine_id="engine",
        model=offload.OffloadingModelConfig("model", "float32"),
        cache=offload.OffloadingCacheConfig(16, 1),
        parallel=SimpleNamespace(rank=stage, world_size=ranks, pp_size=ranks),
    )
    stages = [SimpleNamespace(bytes_per_block=count * PAGE) for count in layers]
    cache = SimpleNamespace(num_blocks=gpu_blocks, pipeline_stages=stages, has_mamba_layers=mamba)
    engine = SimpleNamespace(cache_config=retention)
    return BridgeOffloadingSpec(repairs._build_config(lambda *_: config, engine, cache))


@pytest.mark.parametrize("layers", [(9, 10, 9), (15, 15, 16, 15), (3, 1)])
def test_every_stage_has_the_chunks_that_the_scheduler_hands_out(layers):
    [chunks] = {spec_of(stage, layers).num_chunks for stage in range(len(layers))}
    assert 0 < chunks * sum(layers) * PAGE <= 1 << 30


@pytest.mark.parametrize(("options", "is_stored"), [({}, True), ({"max_tracker_size": 9}, False)])
def test_a_block_is_still_counted_when_a_large_gpu_evicts_it(options, is_stored):
    from vllm.v1.kv_offload.base import ReqContext, StoreTrigger, make_offload_key

    manager = spec_of(gpu_blocks=70_000, store_threshold=2, **options).get_manager()
    prefix, *others = (make_offload_key(b"%d" % number, 0) for number in range(70_001))
    for keys in ([prefix], *(others[at : at + 1000] for at in range(0, 70_000, 1000)), [prefix]):
        answer = manager.prepare_store(keys, ReqContext("id"), trigger=StoreTrigger.ON_COMPUTE)
    assert answer.keys_to_store == [prefix] * is_stored


@pytest.mark.parametrize("threshold", [2, 5])
@pytest.mark.parametrize(
    ("mamba", "retention", "stored_groups"),
    [(True, None, [1, 3]), (False, None, []), (False, 0, [1, 2, 3]), (True, 1024, [1, 2, 3])],
)
def test_what_vllm_offers_once_is_stored_at_first_sight(mamba, retention, stored_groups, threshold):
    from vllm.v1.kv_offload.base import ReqContext, StoreTrigger, make_offload_key

    spec = spec_of(
        windows=(None, 1, 4, 1), mamba=mamba, retention=retention, store_threshold=threshold
    )
    keys = [make_offload_key(b"block", group) for group in range(4)]
    answer = spec.get_manager().prepare_store(
        keys, ReqContext("id"), trigger=StoreTrigger.ON_COMPUTE
    )
    assert answer.keys_to_store == [keys[group] for group in stored_groups]


def test_a_pool_too_small_for_one_block_is_refused():
    with pytest.raises(CcError, match=f"has 100 bytes, and one block needs {4 * PAGE}"):
        spec_of(cpu_bytes_to_use=100)
