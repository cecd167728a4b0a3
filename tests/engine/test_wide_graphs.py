"""How attention is planned in our graphs. The graphs themselves need tests/identity's GPU."""

import inspect
import random
from types import SimpleNamespace

import pytest
import torch

from tests.conftest import has_gpu
from vllm_cc.engine import seams
from vllm_cc.engine.runner import RunnerHooks

pytestmark = [
    pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview"),
    pytest.mark.usefixtures("vllm_loaded"),
]


def config_with(largest, batch=8192, rows=512, context=4096):
    return SimpleNamespace(
        compilation_config=SimpleNamespace(prefill_cudagraph_capture_token_sizes=[1, largest]),
        scheduler_config=SimpleNamespace(max_num_batched_tokens=batch, max_num_seqs=rows),
        model_config=SimpleNamespace(max_model_len=context),
    )


def splits_for(largest, tokens, graph_tokens):
    """What FlashAttention's own builder tells its kernel. 0 leaves it to choose by the batch."""
    from vllm.v1.attention.backend import CommonAttentionMetadata

    from vllm_cc.engine.graphs.attention import Attention
    from vllm_cc.engine.graphs.fixing import FixedPlans

    # Its constructor needs a GPU.
    builder = object.__new__(seams.FLASH_BUILDER.get())
    vars(builder).update(max_cudagraph_size=largest, max_num_splits=32, use_full_cuda_graph=True)
    vars(builder).update(aot_schedule=False, aot_sliding_window=None, rswa_window=None)
    builder.dcp_world_size = 1
    starts = torch.tensor([0, tokens])
    batch = CommonAttentionMetadata(starts, starts, starts[1:], 1, *[tokens] * 3, None, None)
    plans = FixedPlans(no_engine(), Attention(flash=[builder]), None)
    if graph_tokens:
        plans.begin(SimpleNamespace(num_tokens=graph_tokens))
    planned = builder.build(common_prefix_len=0, common_attn_metadata=batch)
    assert (builder.max_cudagraph_size, builder.max_num_splits) == (largest, 32)
    return planned.max_num_splits


def no_engine():
    hooks = RunnerHooks(SimpleNamespace(switches=()), None)
    hooks.bind(SimpleNamespace())
    return hooks


def test_every_wider_graph_can_be_filled_and_has_fixed_splits_in_the_same_memory():
    from vllm_cc.engine.graphs.wide import thinned, wider_sizes

    rng, seen = random.Random(0), 0
    for _ in range(200):
        largest, batch, rows, context = (rng.randint(2, n) for n in (1024, 8192, 64, 256))
        config = config_with(largest, batch, rows, context)
        assert len(wider_sizes(config)) <= 16
        for size in thinned(wider_sizes(config, 8)):
            assert largest < size <= min(batch, rows * context) and size % 8 == 0
            assert 0 < size * splits_for(largest, size, size) <= largest * 32
            seen += 1
    assert seen > 1000


def test_a_step_outside_our_graphs_keeps_stocks_splits():
    assert [splits_for(512, 1024, graph) for graph in (1024, None)] == [16, 0]
    assert [splits_for(512, 512, graph) for graph in (512, None)] == [32, 32]


def test_mla_plans_for_the_longest_query_that_its_graph_can_have():
    from tests.engine.test_graphs import group_of
    from vllm_cc.engine.graphs.attention import Attention
    from vllm_cc.engine.graphs.fixing import FixedPlans

    [builder] = group_of("FLASH_ATTN_MLA").metadata_builders
    vars(builder).update(max_cudagraph_size=512, max_num_splits=32, use_full_cuda_graph=True)
    builder.fa_aot_schedule = False
    plans, starts = FixedPlans(no_engine(), Attention(latent=[builder]), None), torch.arange(3) * 7
    named = dict.fromkeys(inspect.signature(seams.LATENT_PLAN.get()).parameters, starts)
    del named["self"]
    named |= {"num_decode_tokens": 14}
    plans.begin(SimpleNamespace(num_tokens=64))
    assert builder._build_decode(**named).max_query_len == 64
    plans.end()
    assert builder._build_decode(**named).max_query_len == 7
