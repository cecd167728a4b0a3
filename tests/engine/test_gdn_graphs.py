"""GDN's padded metadata says what vLLM's own does. The kernels need tests/identity's GPU."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.conftest import has_gpu
from vllm_cc.engine.runner import RunnerHooks

pytestmark = [
    pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview"),
    pytest.mark.usefixtures("vllm_loaded"),
]
ROWS, BLOCK, COLUMNS = 12, 128, 16


def builder_for(drafts, has_prefix_cache):
    """vLLM's own, less its constructor, which needs a model."""
    from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointBuilder
    from vllm.v1.attention.backends.gdn_attn import GDNAttentionMetadataBuilder

    cache = SimpleNamespace(enable_prefix_caching=has_prefix_cache, hash_block_size=BLOCK)
    cache.cache_hit_alignment_tokens = BLOCK
    config = SimpleNamespace(cache_config=cache, num_hash_lookahead_tokens=0)
    builder, spec = object.__new__(GDNAttentionMetadataBuilder), SimpleNamespace(block_size=BLOCK)
    vars(builder).update(
        vllm_config=config,
        kv_cache_spec=spec,
        device=torch.device("cpu"),
        num_spec=drafts,
        num_speculative_blocks=drafts,
        use_spec_decode=True,
        gdn_prefill_backend="triton",
        checkpoint_alignment=64 if has_prefix_cache else None,
        checkpoint_builder=MambaPrefillCheckpointBuilder(config, spec, 64),
        mamba_aligned_state_indices=None,
    )
    unused = "use_full_cuda_graph use_replayssm _adaptive_verification plan_flashinfer_checkpoints"
    vars(builder).update(dict.fromkeys([*unused.split(), "plan_flashinfer_kda_checkpoints"], False))
    return builder


def random_rows(rng, query):
    from vllm_cc.engine.graphs.gdn_plan import Rows

    decodes = [(rng.randint(1, query), rng.randint(1, 900), True) for _ in range(rng.randint(1, 6))]
    prompts = [
        (rng.choice([1, 64, rng.randint(2, 400)]), rng.choice([0, BLOCK, 70]), False)
        for _ in range(rng.randint(1, 5))
    ]
    rows = rng.sample(decodes + prompts, len(decodes + prompts))
    return Rows(*(np.array(column) for column in zip(*rows, strict=True)))


def batch_of(rows, table):
    from vllm.v1.attention.backend import CommonAttentionMetadata

    starts = torch.tensor([0, *np.cumsum(rows.tokens)], dtype=torch.int32)
    lengths, count = torch.tensor(rows.computed + rows.tokens, dtype=torch.int32), len(rows.tokens)
    sizes = count, int(starts[-1]), int(rows.tokens.max()), int(lengths.max())
    return CommonAttentionMetadata(
        starts, starts, lengths, *sizes, table[:count], None, seq_lens_cpu_upper_bound=lengths
    )


def assert_begins_with(ours, stocks, padding):
    assert ours.dtype == stocks.dtype and ours[: len(stocks)].tolist() == stocks.tolist()
    assert (ours[len(stocks) :] == torch.as_tensor(padding)).all()


def assert_says_the_same(ours, stocks, shape):
    for name in ("spec_token_indx", "non_spec_token_indx"):
        assert_begins_with(getattr(ours, name), getattr(stocks, name), shape.tokens - 1)
    starts = "spec_query_start_loc non_spec_query_start_loc prefill_query_start_loc chunk_offsets"
    for name in starts.split():
        assert_begins_with(getattr(ours, name), getattr(stocks, name), getattr(stocks, name)[-1])
    for name in ("spec_state_indices_tensor", "non_spec_state_indices_tensor"):
        assert_begins_with(getattr(ours, name), getattr(stocks, name), 0)
    for name in ("prefill_state_indices", "has_initial_state", "prefill_has_initial_state"):
        assert_begins_with(getattr(ours, name), getattr(stocks, name), 0)
    assert_begins_with(ours.chunk_indices, stocks.chunk_indices, [0, shape.tokens // 64 + 1])
    accepted = stocks.num_accepted_tokens
    assert ours.num_accepted_tokens[: len(accepted)].tolist() == accepted.tolist()
    if stocks.checkpoint is None:
        assert ours.checkpoint is None or not ours.checkpoint.checkpoint_offsets.any()
        return
    offsets = stocks.checkpoint.checkpoint_offsets
    assert_begins_with(ours.checkpoint.checkpoint_offsets, offsets, 0)
    stored = offsets.nonzero()
    assert torch.equal(
        ours.checkpoint.state_indices[stored], stocks.checkpoint.state_indices[stored]
    )


def addresses(metadata):
    parts = vars(metadata) | (vars(metadata.checkpoint) if metadata.checkpoint else {})
    return {
        name: (part.data_ptr(), part.shape, part.stride()) if torch.is_tensor(part) else part
        for name, part in parts.items()
        if name != "checkpoint"
    }


@pytest.mark.parametrize(("drafts", "has_prefix_cache"), [(3, True), (1, False), (0, True)])
def test_any_batch_is_vllms_metadata_with_padding_at_the_captured_addresses(
    drafts, has_prefix_cache
):
    from vllm_cc.bridge import routes
    from vllm_cc.bridge.port import open_port
    from vllm_cc.bridge.uploads import Uploader
    from vllm_cc.engine.graphs.gdn import NO_ROWS, PaddedGdn
    from vllm_cc.engine.graphs.gdn_plan import Shape

    rng, query = random.Random(drafts), drafts + 1
    builders = [builder_for(drafts, has_prefix_cache) for _ in range(2)]
    shapes = [Shape(tokens, ROWS, query) for tokens in (96, 400, 1024, 2304)]
    uploader = Uploader(routes.Sender(open_port(torch.device("cpu"))), packs=True, skips=True)
    hooks = RunnerHooks(SimpleNamespace(switches=()), builders[0].vllm_config)
    gdn, checkpoints = PaddedGdn(hooks, uploader, builders, shapes[-1]), 0
    for _ in range(25):
        rows = random_rows(rng, query)
        tables = torch.randperm(2 * ROWS * COLUMNS, dtype=torch.int32).view(2, ROWS, COLUMNS) + 1
        for builder, table in zip(builders, tables, strict=True):
            aligned = 1000 + table[: len(rows.tokens), :query]
            builder.mamba_aligned_state_indices = aligned if has_prefix_cache else None
        batch, shape = batch_of(rows, tables[0]), next(s for s in shapes if s.holds(rows))
        accepted = torch.randint(1, query + 1, rows.tokens.shape, dtype=torch.int32)
        drafted = torch.tensor(np.where(rows.decodes, rows.tokens - 1, -1))

        def build(batch=batch, accepted=accepted, drafted=drafted, tables=tables):
            first = builders[0].build(
                0, batch, num_accepted_tokens=accepted, num_decode_draft_tokens_cpu=drafted
            )
            return first, builders[1].update_block_table(first, tables[1][: batch.num_reqs], None)

        gdn.begin(shape, NO_ROWS)
        captured = addresses(builders[0].build_for_cudagraph_capture(batch))
        gdn.begin(shape, rows)
        padded = build()
        gdn.end()
        assert addresses(padded[0]) == captured
        for ours, stocks in zip(padded, build(), strict=True):
            assert_says_the_same(ours, stocks, shape)
            checkpoints += stocks.checkpoint is not None
    assert (checkpoints > 10) == has_prefix_cache


def test_a_graph_keeps_its_last_token_for_padding_and_bounds_each_kind_of_row():
    from vllm_cc.engine.graphs.gdn_plan import Rows, Shape

    def holds(decodes, *prompts):
        tokens = np.array([*[1] * decodes, *prompts])
        return Shape(64, 32, 4).holds(Rows(tokens, tokens, np.arange(len(tokens)) < decodes))

    assert holds(3, 60) and not holds(4, 60)
    assert holds(16, 1) and not holds(17, 1)
    assert holds(0, 5, 5, 5, 5) and not holds(0, 5, 5, 5, 5, 5)
