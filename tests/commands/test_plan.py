"""`vllm-cc plan`, for the models that operators run, on hosts that are not here."""

import json
import os
import subprocess
import sys

import pytest

from benchmarks.shapes import write_shape
from tests.conftest import has_gpu
from tests.servers import preview_environment
from vllm_cc.engine.rehearsal.launch import pretending
from vllm_cc.host.kinds import parse_kind
from vllm_cc.policy.forecast import ON_THE_GPU

MTP = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}']
# The real models with latent attention have heads enough for eight GPUs.
HEADS = ["--hf-overrides", '{"num_attention_heads": 32, "num_key_value_heads": 32}']
MODELS = {
    "hybrid with MTP": ["hybrid-moe", *MTP],
    "gpt-oss": ["sinks-moe", "--quantization", "mxfp4"],
    "Gemma 4": ["windowed-moe"],
    "MLA at 4": ["mla-moe", "-tp", "4", "--enable-expert-parallel"],
    "MLA at 8": ["mla-moe", "-tp", "8", *HEADS],
}
# The rows mixed-graphs, wide-graphs, whole-steps and one-downloader. None where there is no row.
SPEED_ROWS = {
    "hybrid with MTP": ["off", ON_THE_GPU, ON_THE_GPU, None],
    "gpt-oss": [ON_THE_GPU, ON_THE_GPU, ON_THE_GPU, None],
    "Gemma 4": [ON_THE_GPU, ON_THE_GPU, ON_THE_GPU, None],
    "MLA at 4": [ON_THE_GPU, ON_THE_GPU, ON_THE_GPU, "on"],
    "MLA at 8": [ON_THE_GPU, ON_THE_GPU, ON_THE_GPU, "on"],
    "Triton's GDN": [ON_THE_GPU, ON_THE_GPU, ON_THE_GPU, None],
    "slow": [None, None, "off", None],
    "KV offload": [ON_THE_GPU, ON_THE_GPU, ON_THE_GPU, "off"],
}
OTHERS = {
    "Triton's GDN": ["hybrid-moe", *MTP, "--gdn-prefill-backend", "triton"],
    "KV offload": ["mla-moe", "-tp", "2", "--kv-offloading-size", "1"],
    "offloaded": ["mla-moe", "-tp", "4", "-pp", "2", "--offload-group-size", "2"],
    "odd heads": ["mla-moe", "-tp", "8"],
    "slow": ["mla-moe", "--load-format", "runai_streamer", "--enforce-eager"],
    "declined": ["mla-moe", "--no-cc-aware"],
    "misspelt": ["mla-moe", "--cc-mod-e"],
}
# Many plans in one process, since importing vLLM takes far longer than making one.
PROGRAM = """
import json, os, sys
from unittest import mock
from vllm_cc.engine.rehearsal.launch import Request
from vllm_cc.engine.rehearsal.startup import rehearse
from vllm_cc.host.kinds import parse_kind
from vllm_cc.policy.forecast import as_data
from vllm_cc.engine.startup.seams import cc_answer
cc_answer().get().cache_clear()  # As a worker on a GPU does. Its module loads only here.
kind, plans = parse_kind(sys.argv[1]), {}
for name, words in json.loads(sys.argv[2]).items():
    with mock.patch.dict(os.environ):
        plans[name] = as_data(rehearse(Request(str(kind), kind.machine(), words)))
print(json.dumps(plans))
"""


def run_plan(*words, environ=os.environ):
    command = [sys.executable, "-m", "vllm_cc", "plan", *map(str, words)]
    return subprocess.run(command, env=environ, capture_output=True, text=True)


def values(plan):
    return {row["setting"]: row["value"] for row in plan["decisions"]}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    parent = tmp_path_factory.mktemp("shapes")
    return {shape: str(write_shape(shape, parent)) for shape, *_ in MODELS.values()}


@pytest.fixture(scope="module", params=["8xh200", "8xb300"])
def plans(request, folders):
    cases = {name: [folders[shape], *flags] for name, (shape, *flags) in (MODELS | OTHERS).items()}
    cases |= {"no model": ["--cc-aware"], "no folder": ["/absent/model"]}
    for name in MODELS:
        cases[name] += ["--cc-mode", "require"]
    with pretending(parse_kind(request.param), os.environ) as environ:
        environ.pop("TRITON_INTERPRET", None)
        command = [sys.executable, "-c", PROGRAM, request.param, json.dumps(cases)]
        done = subprocess.run(command, env=environ, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.heavy
@pytest.mark.parametrize("model", MODELS)
def test_each_model_gets_its_rows_on_hopper_and_on_blackwell(plans, model):
    plan, rows = plans[model], values(plans[model])
    assert plan["applies"] and plan["refusals"] == []
    is_hopper = plan["host"] == "8xH200"
    assert rows["CC mode"] == ("ppcie" if is_hopper else "on")
    assert (rows["confidential GPUs"], rows["load format"]) == ("required", "cc_pool")
    assert (rows["FlashInfer autotune"], rows["upload route"]) == ("off", "on the GPU")
    assert all(row["settled"] == (row["value"] != "on the GPU") for row in plan["decisions"])
    fast_path = None if "MLA" not in model else "off" if is_hopper else "vLLM's choice"
    assert rows.get("custom all-reduce") == rows.get("fuse_allreduce_rms") == fast_path
    if model == "MLA at 4":
        assert rows["all2all_backend"] == ("allgather_reducescatter" if is_hopper else fast_path)


@pytest.mark.heavy
@pytest.mark.parametrize("case", SPEED_ROWS)
def test_the_rows_that_the_workers_add_are_foreseen(plans, case):
    rows, settings = values(plans[case]), ("mixed-graphs", "wide-graphs", "whole-steps")
    expected = SPEED_ROWS[case]
    if plans[case]["host"] != "8xH200" and expected[0] is not None:
        # Blackwell's default attention is FlashInfer, and vLLM's own graphs are wide there.
        expected = ["off", "off", *expected[2:]]
    assert [rows.get(name) for name in (*settings, "one-downloader")] == expected
    assert len(rows) == len(plans[case]["decisions"])


@pytest.mark.heavy
def test_a_refusal_is_shown_beside_the_plan(plans):
    for name, cause in (("offloaded", "--offload-group-size: "), ("odd heads", "divisible")):
        [refusal] = plans[name]["refusals"]
        assert cause in refusal and not plans[name]["can_serve"] and plans[name]["decisions"]
    [misspelt] = plans["misspelt"]["refusals"]
    assert "--cc-mod-e" in misspelt and misspelt.count("would refuse") == 1
    assert plans["no model"]["refusals"][0].startswith("no model was given")
    assert plans["no folder"]["refusals"] == ["the model's folder /absent/model does not exist"]
    is_hopper = plans["offloaded"]["host"] == "8xH200"
    assert (values(plans["offloaded"])["VLLM_PP_TRANSPORT"] == "nccl") == is_hopper


@pytest.mark.heavy
def test_what_costs_speed_is_named(plans):
    said = " ".join(plans["slow"]["warnings"])
    assert "13.7 s" in said and "--enforce-eager" in said and "lack --cc-aware" in said
    assert plans["slow"]["can_serve"]
    assert (plans["declined"]["applies"], plans["declined"]["decisions"]) == (False, [])


@pytest.mark.heavy
def test_the_command_exits_with_1_where_the_gpus_are_too_few(folders):
    words = ["vllm", "serve", folders["mla-moe"], "-tp", "4", "--cc-mode", "require"]
    done = run_plan("--host", "2 B300s", "--", *words)
    assert done.returncode == 1 and "--tensor-parallel-size 4 does not fit" in done.stdout
    assert "confidential GPUs" in done.stdout and "lack --cc-aware" not in done.stdout
    assert done.stdout.endswith("Serving would be refused on 2xB300.\n")


@pytest.mark.heavy
def test_its_settled_rows_are_those_that_a_real_server_logs(served):
    words = [served.model, "--cc-mode", "on", "--dtype", "float32", "--max-model-len", "2048"]
    done = run_plan("--json", "--", *words, environ=preview_environment())
    assert done.returncode == 0, done.stdout + done.stderr
    rows, log = json.loads(done.stdout)["decisions"], " ".join(served.log.read_text().split())
    assert {"mixed-graphs", "whole-steps", "load format"} < {row["setting"] for row in rows}
    for row in rows:
        assert (f"{row['setting']} {row['value']} " if row["settled"] else row["setting"]) in log


@pytest.mark.skipif(has_gpu(), reason="this machine has a driver")
def test_with_no_gpu_it_says_how_to_name_a_host():
    done = run_plan("--json", "model", environ=os.environ | {"VLLM_CC_CPU": "0"})
    assert done.returncode == 1 and "--host 8xh200" in json.loads(done.stdout)["refusals"][-1]


@pytest.mark.parametrize(
    ("words", "cause"), [([], "vllm-cc plan -- MODEL"), (["--host", "4xh200", "m"], "8xh200")]
)
def test_a_bad_option_is_named(words, cause):
    done = run_plan(*words)
    assert done.returncode == 2 and cause in done.stderr
