"""Which of our graphs a config gets. tests/commands/test_plan.py has the production models."""

import functools
from types import SimpleNamespace

import pytest

from tests.conftest import has_gpu
from vllm_cc.engine import seams
from vllm_cc.policy.switches import DEFAULT, Switch

pytestmark = pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview")
ALL = "mixed-graphs wide-graphs whole-steps"


@pytest.fixture
def config(config_for):
    """As on a GPU, where vLLM would have chosen these graphs."""
    from vllm.config import CUDAGraphMode

    config = config_for("--max-num-batched-tokens", "2048")
    config.compilation_config.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE
    config.compilation_config.prefill_cudagraph_capture_token_sizes = [1, 512]
    return config


def rows_of(config, switches=DEFAULT, obstacle=None):
    from vllm_cc.engine.graphs.attention import Attention
    from vllm_cc.engine.graphs.eligibility import Loaded, predict

    loaded = Loaded(config.compilation_config.cudagraph_mode, Attention(obstacle))
    return {row.setting: row for row in predict(config, switches, loaded)}


def off_in(rows):
    return " ".join(name for name, row in rows.items() if row.value == "off")


@pytest.mark.parametrize(
    ("setting", "value", "off", "cause"),
    [
        ("parallel_config.pipeline_parallel_size", 2, ALL, "pipeline"),
        ("parallel_config.decode_context_parallel_size", 2, ALL, "context"),
        ("kv_transfer_config", SimpleNamespace(kv_connector="Nixl"), ALL, "this KV connector"),
        ("cache_config.kv_sharing_fast_prefill", True, "mixed-graphs wide-graphs", "fast prefill"),
        ("model_config.model_arch_config.rswa_window", 128, "mixed-graphs wide-graphs", "window"),
        ("parallel_config.enable_eplb", True, "whole-steps", "load balancing"),
        ("kernel_config.monokernel", True, ALL, "specialized"),
        ("model_config.logits_processors", ["x:Y"], "whole-steps", "logits processor"),
        ("lora_config", object(), "whole-steps", "LoRA"),
        ("scheduler_config.max_num_batched_tokens", 512, "wide-graphs", "512 tokens, are wide"),
    ],
)
def test_a_setting_turns_off_only_what_it_must_and_says_why(config, setting, value, off, cause):
    assert off_in(rows_of(config)) == ""
    *path, name = setting.split(".")
    setattr(functools.reduce(getattr, path, config), name, value)
    rows = rows_of(config)
    assert off_in(rows) == off and cause in rows[off.split()[0]].reason


def test_tensor_parallelism_and_kv_offload_keep_every_graph(config):
    config.parallel_config.tensor_parallel_size = config.parallel_config.world_size = 8
    config.kv_transfer_config = SimpleNamespace(kv_connector="OffloadingConnector")
    assert off_in(rows_of(config)) == ""


@pytest.mark.parametrize("why", ["experts", "external_launcher"])
def test_data_parallel_engines_lose_only_whole_steps_and_only_in_lockstep(config, monkeypatch, why):
    config.parallel_config.data_parallel_size = 2
    assert off_in(rows_of(config)) == ""
    if why == "experts":
        monkeypatch.setattr(type(config.model_config), "is_moe", True)
    else:
        config.parallel_config.distributed_executor_backend = why
    assert off_in(rows_of(config)) == "whole-steps"
    assert rows_of(config)["whole-steps"].reason.endswith("without --data-parallel-size")


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        (
            "parallel_config.all2all_backend",
            "deepep_v2",
            "--all2all-backend allgather_reducescatter",
        ),
        ("parallel_config.enable_elastic_ep", True, "a changing set of engines"),
        ("parallel_config.enable_fault_tolerance", True, "a changing set of engines"),
        ("model_config.hf_text_config.index_topk", 2048, "sparse MLA"),
    ],
)
def test_some_settings_rule_our_graphs_out_only_in_lockstep(
    config, monkeypatch, setting, value, cause
):
    *path, name = setting.split(".")
    monkeypatch.setattr(functools.reduce(getattr, path, config), name, value, raising=False)
    monkeypatch.setattr(type(config.model_config), "is_moe", True)
    assert off_in(rows_of(config)) == ""
    config.parallel_config.data_parallel_size = 2
    assert off_in(rows_of(config)) == ALL and cause in rows_of(config)["mixed-graphs"].reason


def test_a_row_names_the_flag_to_drop_and_each_such_flag_exists(config, parser):
    from tests.test_docs import flags_of
    from vllm_cc.engine.graphs.eligibility import _FLAGS

    config.lora_config = object()
    assert rows_of(config)["whole-steps"].reason.endswith("a server without --enable-lora")
    assert set(_FLAGS.values()) - flags_of(parser) == set()


def test_only_whole_mixed_graphs_need_a_particular_attention(config):
    rows = rows_of(config, obstacle="it plans on the host")
    assert off_in(rows) == "mixed-graphs" and rows["wide-graphs"].reason.endswith("in pieces")


def test_a_switch_is_off_without_those_that_it_stands_on(config):
    assert rows_of(config, DEFAULT - {Switch.DRAIN})["whole-steps"].reason == "it needs v10c"


def test_a_setting_that_vllm_has_renamed_turns_our_graphs_off(config, monkeypatch):
    [seam] = [seam for seam in seams.ELIGIBILITY.seams if seam.name == "ModelConfig"]
    monkeypatch.delattr(seam.get(), "is_hybrid")
    rows = rows_of(config)
    assert off_in(rows) == ALL
    assert "no field is_hybrid" in rows["whole-steps"].reason
