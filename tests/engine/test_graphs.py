"""Which mixed graphs an engine captures, and which a step takes. Replays need tests/identity."""

import gc
import random
import weakref
from gc import collect
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from tests.conftest import has_gpu
from vllm_cc.engine import seams
from vllm_cc.engine.runner import RunnerHooks, running
from vllm_cc.policy.switches import Switch

pytestmark = [
    pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview"),
    pytest.mark.usefixtures("vllm_loaded"),
]
BOTH = "mixed-graphs wide-graphs"


def group_of(backend):
    """Builders' constructors need a GPU."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    # On a CPU, vLLM leaves these out, and FLASH_ATTN_MLA can't be imported.
    kernels = dict.fromkeys(("flash_attn_varlen_func", "get_scheduler_metadata"))
    with mock.patch.multiple("vllm.v1.attention.backends.fa_utils", create=True, **kernels):
        backend = AttentionBackendEnum[backend].get_class() if isinstance(backend, str) else backend
    builder = object.__new__(backend.get_builder_cls())
    return SimpleNamespace(backend=backend, metadata_builders=[builder], kv_cache_spec=None)


class Engine:
    """vLLM's own graph manager under our choice, with graphs that are only names."""

    def __init__(self, config, switches, groups, mode, is_target=True, images=None, deepstack=0):
        from vllm.config import CUDAGraphMode
        from vllm.v1.worker.gpu import cudagraph_utils as graphs
        from vllm.v1.worker.gpu.model_states.default import DefaultModelState

        from vllm_cc.engine.graphs.choice import GraphChoice

        self.hooks = RunnerHooks(SimpleNamespace(switches=map(Switch, switches.split())), config)
        self.runner = SimpleNamespace(
            vllm_config=config,
            model_config=config.model_config,
            model=SimpleNamespace(deepstack_num_level=deepstack),
            model_state=object.__new__(DefaultModelState),
            attn_groups=[groups],
            encoder_cache=images and SimpleNamespace(mm_features=images),
            gather_batch_req_state=lambda batch: (batch, None),
            prepare_inputs=lambda *args: SimpleNamespace(max_query_len=None),
            prepare_dummy_attn=lambda batch: None,
            capture_model=self.capture,
            shutdown=lambda: delattr(self, "manager"),
            maybe_setup_dummy_loras=lambda config: torch.no_grad(),
            lora_config=config.lora_config,
        )
        self.hooks.bind(self.runner)
        self.choice, self.captures = self.hooks.add(GraphChoice(self.hooks)), []
        self.collecting, self.runs = [], []
        kind = graphs.ModelCudaGraphManager if is_target else graphs.CudaGraphManager
        rows = {1: config.scheduler_config.max_num_seqs}
        with running(self.hooks):
            cases = [0, 2] if config.lora_config else None
            self.manager = kind(config, torch.device("cpu"), CUDAGraphMode[mode], rows, cases)

    def capture(self, profile_only):
        from vllm.utils.gc_utils import freeze_gc_for_cudagraph_capture

        def run(prepare):
            for graph in self.wanted():
                prepare(graph)
                self.captures.append(graph)
                self.collecting.append(gc.isenabled())
                self.manager.graphs |= {graph: None} if graph.cg_mode.name == "FULL" else {}
            self.manager._graphs_captured = True

        with freeze_gc_for_cudagraph_capture():
            self.choice.capture(run, lambda graph: lambda mode: self.forward(graph))

    def forward(self, graph):
        self.runs.append(graph)

    def wanted(self):
        return [graph for each in self.manager._capture_descs.values() for graph in each]

    def sizes(self, mode):
        mixed = (graph for graph in self.wanted() if graph.uniform_token_count is None)
        return sorted(graph.num_tokens for graph in mixed if graph.cg_mode.name == mode)

    def begin(self, prompts, decodes):
        prefills = np.arange(decodes + len(prompts)) >= decodes
        names = [f"r{n}" for n in range(len(prefills))]
        self.runner.gather_batch_req_state(
            SimpleNamespace(req_ids=names, is_prefilling_np=prefills)
        )

    def step(self, *prompts, decodes=0):
        self.begin(prompts, decodes)
        with running(self.hooks):
            graph = self.manager.dispatch(
                decodes + len(prompts), decodes + sum(prompts), None if prompts else 1, 0
            )
        return graph.cg_mode.name, graph.num_tokens


@pytest.fixture
def engine(config_for, monkeypatch):
    from vllm.v1.attention.backend import AttentionCGSupport
    from vllm.v1.worker.gpu import cudagraph_utils as graphs

    from vllm_cc.engine.graphs import choice
    from vllm_cc.engine.proving import ranks

    one_stage = SimpleNamespace(is_first_rank=True, is_last_rank=True)
    monkeypatch.setattr(graphs, "get_pp_group", lambda: one_stage)
    monkeypatch.setattr(graphs, "current_platform", SimpleNamespace(get_global_graph_pool=list))
    monkeypatch.setattr(ranks, "_peers", lambda: SimpleNamespace(world_size=1))
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", int)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: None)
    monkeypatch.setattr(choice, "disprove", lambda *args: None)
    monkeypatch.setattr(gc, "collect", int)  # Each takes a second.
    flash = group_of("FLASH_ATTN").backend.get_builder_cls()
    monkeypatch.setattr(flash, "_cudagraph_support", AttentionCGSupport.ALWAYS)  # As on Hopper.

    def make(switches=BOTH, backend="FLASH_ATTN", mode="FULL_AND_PIECEWISE", **more):
        rows, largest = more.pop("rows", 256), more.pop("largest", 512)
        config = config_for("--max-num-seqs", str(rows), "--max-num-batched-tokens", "8192")
        hidden_size, compilation = more.pop("hidden_size", 4096), config.compilation_config
        monkeypatch.setattr(type(config.model_config), "get_hidden_size", lambda _: hidden_size)
        compilation.prefill_cudagraph_capture_token_sizes = own = list(range(8, largest + 1, 8))
        compilation.decode_cudagraph_capture_request_sizes = [1, 8]
        compilation.max_cudagraph_capture_size = largest
        config.cache_config.kv_cache_memory_bytes = more.pop("cache_bytes", None)
        config.lora_config = more.pop("lora", None)
        if more.pop("lockstep", False):
            config.parallel_config.data_parallel_size = 2
            monkeypatch.setattr(type(config.model_config), "is_moe", True)
        breakable = more.pop("breakable", None)
        compilation.use_breakable_cudagraph = breakable is not None
        by_default = seams.BREAKABLE_BY_DEFAULT.name
        monkeypatch.setattr(type(config), by_default, lambda self: breakable == "by default")
        made = Engine(config, switches, [group_of(backend)], mode, **more)
        assert compilation.prefill_cudagraph_capture_token_sizes == own
        assert (made.manager.max_num_reqs, made.manager.cudagraph_mode.name) == (rows, mode)
        return made

    return make


@pytest.mark.parametrize(
    ("settings", "whole", "pieces"),
    [
        ({}, 1024, 0),
        ({"largest": 256}, 1024, 0),
        ({"largest": 1024}, 1024, 0),
        ({"switches": "mixed-graphs"}, 512, 0),
        ({"switches": ""}, 0, 512),
        ({"is_target": False}, 0, 512),
        ({"mode": "PIECEWISE"}, 0, 512),
        ({"hidden_size": 2000}, 2048, 0),
        ({"hidden_size": 512, "backend": "TRITON_ATTN"}, 4096, 0),
        ({"hidden_size": 512, "backend": "FLASH_ATTN_MLA"}, 512, 4096),
        ({"backend": "FLEX_ATTENTION"}, 512, 1024),
        ({"backend": "TRITON_MLA"}, 0, 1024),
    ],
)
def test_each_attention_gets_whole_graphs_as_far_as_it_can_and_then_pieces(
    engine, settings, whole, pieces
):
    made = engine(**settings)
    assert [max(made.sizes(mode), default=0) for mode in ("FULL", "PIECEWISE")] == [whole, pieces]
    assert not set(made.sizes("FULL")) & set(made.sizes("PIECEWISE"))
    assert len(made.wanted()) <= 2 + settings.get("largest", 512) // 8 + 16


def test_a_runner_that_has_stopped_holds_no_graphs(engine):
    made = engine()
    made.runner.capture_model(profile_only=False)
    assert made.step(700) == ("FULL", 704)
    manager = weakref.ref(made.manager)
    made.runner.shutdown()
    collect()
    assert manager() is None


@pytest.mark.parametrize(
    "splitting", [{}, {"reorder_batch_threshold": None, "decode_threshold": 1}]
)
def test_a_back_end_that_splits_prompts_off_is_not_believed_when_it_declares_always(
    engine, splitting
):
    from vllm.v1.attention.backend import AttentionCGSupport, subclass_attention_backend

    base = group_of("TRITON_MLA").backend
    eager = type("Eager", (base.get_builder_cls(),), splitting)
    eager.get_cudagraph_support = lambda *args: AttentionCGSupport.ALWAYS
    made = engine(backend=subclass_attention_backend("Eager", base, eager))
    assert made.sizes("FULL") == [] and made.hooks.fallbacks == set()
    assert "plans a mixed step on the host" in made.hooks.decisions[0].reason


@pytest.mark.parametrize("switches", ["mixed-graphs", BOTH])
@pytest.mark.parametrize(("rows", "most"), [(900, 900), (993, 992), (1024, 992)])
def test_no_mixed_graph_has_more_rows_than_flash_attention_plans_in_one_block(
    engine, switches, rows, most
):
    """With gpt-oss, vLLM's own sizes reach 1,024."""
    made = engine(switches, largest=1024, rows=rows)
    assert max(graph.num_reqs for graph in made.choice.graphs.whole) == most
    made.runner.capture_model()
    assert made.step(5, decodes=most - 1)[0] == "FULL" and made.step(5, decodes=most)[0] == "NONE"


@pytest.mark.parametrize("backend", ["FLASH_ATTN", "FLASH_ATTN_MLA", "TRITON_MLA"])
def test_a_step_takes_the_smallest_graph_that_holds_it_and_little_padding(engine, backend):
    made, rng = engine(backend=backend, hidden_size=512), random.Random(0)
    assert made.step(100) == ("NONE", 100)
    made.runner.capture_model()
    graphs = sorted((n, mode) for mode in ("FULL", "PIECEWISE") for n in made.sizes(mode))
    for tokens in (round(5000 ** rng.random()) for _ in range(300)):
        size, mode = next(((n, mode) for n, mode in graphs if n >= tokens), (tokens, "NONE"))
        assert made.step(tokens) == (mode, size) and size <= 16 + 1.17 * tokens
    assert made.step(decodes=5) == ("FULL", 8)
    with made.choice.graphs.padding_to(10**9):
        assert made.step(100) == ("NONE", 100) and made.step(decodes=5) == ("FULL", 8)


@pytest.mark.parametrize(
    ("settings", "small", "wide"),
    [
        ({}, ("PIECEWISE", 256), ("NONE", 600)),
        ({"breakable": "by default"}, ("FULL", 200), ("FULL", 608)),
        ({"breakable": "by default", "deepstack": 3}, ("NONE", 200), ("NONE", 600)),
        ({"breakable": "forced"}, ("NONE", 200), ("NONE", 600)),
        ({"breakable": "forced", "backend": "TRITON_MLA"}, ("NONE", 200), ("NONE", 600)),
    ],
)
def test_no_graph_leaves_out_what_a_model_does_with_an_image_on_the_host(
    engine, settings, small, wide
):
    made = engine(images={"r0": ["an image"], "r1": []}, **settings)
    made.runner.capture_model()
    assert (made.step(200), made.step(600)) == (small, wide)
    mode = "PIECEWISE" if "backend" in settings else "FULL"
    assert made.step(199, decodes=1) == (mode, 200) and made.step(decodes=5) == ("FULL", 8)


def step_together(made, monkeypatch, batches):
    """Through vLLM's own agreement. A batch is its prompts and decodes, or None if it is idle."""
    from vllm.v1.worker.gpu import dp_utils

    votes = []

    def choose(rank, batch):
        prompts, decodes = batch or ((), 1)
        made.begin(prompts, decodes) if batch else made.runner.gather_batch_req_state(None)
        asked = len(prompts) + decodes, sum(prompts) + decodes, None if prompts else 1
        with running(made.hooks):
            return dp_utils.dispatch_cg_and_sync_dp(made.manager, *asked, len(batches), rank)

    for reduce in (lambda own: votes.append(own.clone()), lambda own: own.copy_(sum(votes))):
        group = SimpleNamespace(cpu_all_reduce_=reduce)
        monkeypatch.setattr(dp_utils, "get_dp_group", lambda group=group: group)
        chosen = [choose(rank, batch) for rank, batch in enumerate(batches)]
    return chosen


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"backend": "FLASH_ATTN_MLA"},
        {"backend": "TRITON_MLA"},
        {"images": {"r0": ["an image"]}},
        {"images": {"r0": ["an image"]}, "breakable": "forced"},
        {"rows": 1024, "largest": 1024, "backend": "FLEX_ATTENTION"},
    ],
)
def test_engines_in_lockstep_all_replay_the_same_capture_or_none(engine, monkeypatch, settings):
    made, rng, seen = engine(lockstep=True, hidden_size=512, **settings), random.Random(0), set()
    made.runner.capture_model()

    def batch():
        # One prompt may outgrow the widest graph, of 4,096 tokens.
        prompts = [round(longest ** rng.random()) for longest in (6000, 1000)[: rng.randrange(3)]]
        decodes = rng.choice([not prompts, 5, settings.get("rows", 256) - 25])
        return rng.choice([None, (prompts, int(decodes)), (prompts, int(decodes))])

    for _ in range(300):
        chosen = step_together(made, monkeypatch, [batch(), batch()])
        sizes = [graph.num_tokens for graph, _ in chosen]
        assert [agreed.num_tokens_across_dp.tolist() for _, agreed in chosen] == [sizes] * 2
        (one, agreed), (other, _) = chosen
        assert one == other in made.captures or one.cg_mode.name == other.cg_mode.name == "NONE"
        assert agreed.eager == (one.cg_mode.name == "NONE")
        seen |= {graph.cg_mode.name for graph, _ in chosen if graph.uniform_token_count is None}
    assert ("FULL" in seen) == (settings.get("backend") != "TRITON_MLA") and "NONE" in seen


def test_in_lockstep_a_draft_model_never_meets_a_uniform_batch_padded_to_a_mixed_graph(
    engine, monkeypatch
):
    """It would find an idle engine's dummy batch no longer uniform, and assert."""
    made = engine(lockstep=True)
    made.runner.capture_model()

    def modes(batch):
        return {graph.cg_mode.name for graph, _ in step_together(made, monkeypatch, [batch, None])}

    assert modes(((), 100)) == {"FULL"}
    monkeypatch.setattr(made.hooks.vllm_config, "speculative_config", object())
    assert modes(((), 100)) == {"NONE"} and modes(((), 8)) == modes(([50], 100)) == {"FULL"}


def test_an_idle_engine_plans_its_attention_as_the_graph_was_captured(engine, monkeypatch):
    made = engine(lockstep=True)
    made.runner.capture_model()
    for prompt, longest_query in ((99, 104), (5000, None)):
        graph, _ = step_together(made, monkeypatch, [([prompt], 0), None])[1]
        dummy = SimpleNamespace(num_tokens=graph.num_tokens, max_query_len=None)
        made.runner.prepare_dummy_attn(dummy)
        assert dummy.max_query_len == longest_query


def test_qwen3_vl_clears_an_image_only_in_python_and_says_so_by_its_levels():
    """In a graph that was captured with no image, the image would stay for the next requests."""
    from vllm.model_executor.models.qwen3_vl import Qwen3VLForConditionalGeneration as Model

    model = SimpleNamespace(deepstack_input_embeds=[torch.ones(4)], deepstack_num_level=1)
    for host_knows in (0, 4):
        model.deepstack_input_embeds_num_tokens = host_knows
        Model._clear_deepstack_input_embeds(model, 4)
        assert model.deepstack_input_embeds[0].sum() == 4 - host_knows


def test_a_small_step_with_an_image_is_not_padded_to_a_large_graph(engine):
    """As on Blackwell, where vLLM's own graphs reach 8,192 tokens."""
    made, rng = engine(images={"r0": ["an image"]}, largest=8192), random.Random(0)
    made.runner.capture_model()
    for tokens in (round(8192 ** rng.random()) for _ in range(300)):
        mode, size = made.step(tokens)
        assert mode == "PIECEWISE" and tokens <= size <= max(tokens + 128, 1.12 * tokens)


def test_graphs_with_adapters_are_tried_too_and_the_plan_does_not_call_them_proved(engine):
    made = engine(lora=object())
    made.runner.capture_model()
    assert {(run.num_tokens, run.num_active_loras) for run in made.runs} == {(1024, 0), (1024, 2)}
    assert all("without adapters passed" in row.reason for row in made.hooks.decisions)


@pytest.mark.parametrize("failing", ["proof", "capture"])
@pytest.mark.parametrize(("failures", "whole", "pieces"), [(1, 512, 0), (2, 0, 512)])
def test_a_failure_gives_up_wide_graphs_and_then_mixed_ones_and_says_why(
    engine, monkeypatch, failing, failures, whole, pieces
):
    from vllm_cc.engine.graphs import choice

    made, left = engine(hidden_size=512), [RuntimeError("it waits\nfor long")] * failures

    def fail(*args):
        if left:
            raise left.pop()

    monkeypatch.setattr(*((choice, "disprove") if failing == "proof" else (made, "forward")), fail)
    made.runner.capture_model()
    assert [max(made.sizes(mode), default=0) for mode in ("FULL", "PIECEWISE")] == [whole, pieces]
    assert len(made.captures) == len(set(made.captures)) and {*made.wanted()} <= {*made.captures}
    assert set(made.manager.graphs) <= set(made.wanted()) and not any(made.collecting)
    assert made.step(99) == ("FULL" if whole else "PIECEWISE", 104) and made.step(600)[0] == "NONE"
    off = {row.setting: row.reason for row in made.hooks.decisions if row.value == "off"}
    assert set(off) == made.hooks.fallbacks == set(BOTH.split()[2 - failures :])
    assert off["wide-graphs"] == "a trial failed with RuntimeError: it waits"
    assert not any("4096" in row.reason for row in made.hooks.decisions)


def test_wide_pieces_are_tried_before_they_are_captured(engine, monkeypatch):
    made = engine(backend="TRITON_MLA")
    monkeypatch.setattr(made, "forward", mock.Mock(side_effect=ValueError))
    made.runner.capture_model()
    assert max(made.sizes("PIECEWISE")) == 512 and made.hooks.fallbacks == {"wide-graphs"}


@pytest.mark.parametrize(("free_gib", "widest"), [(10, 1024), (9, 512)])
def test_beside_a_cache_of_the_users_size_wide_graphs_leave_room_for_the_fullest_step(
    engine, monkeypatch, free_gib, widest
):
    """The graph keeps 1 GiB, a step of eight times its tokens takes 8, and 1 is spare."""
    made, in_use = engine(cache_bytes=1), dict.fromkeys(("memory_allocated", "memory_reserved"), 0)
    readings = in_use | {"max_memory_allocated": 1 << 30, "get_memory_info": (free_gib << 30, 0)}
    for name, value in (readings | {"reset_peak_memory_stats": None}).items():
        monkeypatch.setattr(torch.accelerator, name, mock.Mock(return_value=value))
    made.runner.capture_model()
    assert max(made.sizes("FULL")) == widest
    assert any("1.0 GiB more" in row.reason for row in made.hooks.decisions) == (widest == 512)


@pytest.mark.parametrize(
    ("method", "varies", "adapts", "qualifies"),
    [
        ("draft_model", False, False, True),
        ("mtp", False, False, True),
        ("draft_model", True, False, False),
        ("eagle3", False, True, False),
        ("dflash", False, False, False),
    ],
)
def test_only_a_fixed_number_of_drafts_qualifies(method, varies, adapts, qualifies):
    from vllm_cc.engine.graphs.eligibility import _has_fixed_drafts_or_none

    speculation = SimpleNamespace(
        method=method,
        uses_dynamic_speculative_decoding=lambda: varies,
        enable_adaptive_verification=adapts,
    )
    assert _has_fixed_drafts_or_none(speculation) == qualifies


@pytest.mark.parametrize(
    "name", ["NONE", "PIECEWISE", "FULL", "FULL_DECODE_ONLY", "FULL_AND_PIECEWISE"]
)
def test_a_mode_that_vllm_narrowed_stands(name):
    from vllm.config import CUDAGraphMode

    from vllm_cc.engine.graphs.mixed import choose_whole_graphs

    mode, seen = CUDAGraphMode[name], []
    manager = SimpleNamespace(cudagraph_mode=mode, max_num_reqs=8)
    whole = choose_whole_graphs(lambda m: seen.append(m.cudagraph_mode.mixed_mode()), manager)
    assert whole == (name == "FULL_AND_PIECEWISE")
    assert seen == [CUDAGraphMode.FULL if whole else mode.mixed_mode()]
    assert manager.cudagraph_mode is mode
