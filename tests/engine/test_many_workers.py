"""Real multiprocess and Ray servers on the CPU preview, on a stand-in B300 partition."""

import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.engine.cluster import ISOLATED, NEW_TOKENS, PROMPTS
from tests.host.nvml_stand_in import b300s, build_nvml
from tests.servers import preview_environment

# The first test waits for two engines to start, which a busy machine makes slow.
pytestmark = pytest.mark.timeout(1500)

ROOT = Path(__file__).parents[2]
SMALL = ["--max-model-len", "128", "--kv-cache-memory-bytes", str(64 << 20)]
LAYOUTS = {
    "mp": ["-tp", "2", "--cc-ready-timeout", "10m"],
    "ray": ["-pp", "2"],
}
ONE_PROCESS = """
import json, sys, vllm
model, prompts, count, output = json.loads(sys.argv[1])
llm = vllm.LLM(model, max_model_len=128, kv_cache_memory_bytes=64 << 20)
greedy = vllm.SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
replies = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], greedy)
open(output, "w").write(json.dumps([list(reply.outputs[0].token_ids) for reply in replies]))
"""


@pytest.fixture(scope="module")
def one_process(seeded_model, tmp_path_factory):
    """The tokens of stock vLLM, with its engine and its only worker in one process."""
    output = tmp_path_factory.mktemp("one") / "tokens.json"
    job = json.dumps([str(seeded_model()), PROMPTS, NEW_TOKENS, str(output)])
    environ = preview_environment(VLLM_ENABLE_V1_MULTIPROCESSING="0")
    subprocess.run([sys.executable, "-c", ONE_PROCESS, job], env=environ, check=True)
    return json.loads(output.read_text())


@pytest.fixture(scope="module", params=LAYOUTS)
def run(request, seeded_model, tmp_path_factory):
    executor, folder = request.param, tmp_path_factory.mktemp(request.param)
    prefix = ISOLATED if executor == "ray" else []
    if prefix and subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("Ray needs a network namespace, and this user can't make one")
    # One link is down, for a warning. The multiprocess server also has to wait for its GPUs.
    ready = f'exists("{folder}/ready")' if executor == "mp" else 1
    machine = b300s(2) | {"READY": ready, "LINK_UP": "gpu || link"}
    flags = ["--cc-aware", "--distributed-executor-backend", executor, *LAYOUTS[executor], *SMALL]
    program = [sys.executable, "-m", "tests.engine.cluster", folder, seeded_model(), *flags]
    environ = preview_environment(**build_nvml(folder, **machine))
    subprocess.run([*prefix, *program], env=environ, cwd=ROOT, check=True)
    seen = json.loads((folder / "seen.json").read_text())
    return SimpleNamespace(**seen, executor=executor, log=(folder / "server.log").read_text())


def series(run, name):
    return {labels["rank"]: (labels, value) for n, labels, value in run.metrics if n == name}


def test_the_tokens_are_those_of_one_process(run, one_process):
    assert len({token for reply in one_process for token in reply}) > NEW_TOKENS
    assert run.tokens == one_process


def test_each_worker_reports_its_plan_and_its_own_gpu(run):
    for rank, links in (("0", 17), ("1", 18)):
        assert series(run, "vllm_cc:info")[rank][0]["mode"] == "on"
        assert series(run, "vllm_cc:steps_total")[rank][1] >= NEW_TOKENS
        assert series(run, "vllm_cc:host_info")[rank][0]["driver"] == "580.95.05"
        fabric = {"gpu": rank, "state": "completed", "health": "healthy", "clique": "7"}
        assert fabric.items() <= series(run, "vllm_cc:fabric_info")[rank][0].items()
        assert series(run, "vllm_cc:nvlinks_active")[rank][1] == links
        for name in ("cc_enabled", "gpu_ready", "nvlink_encrypted", "fabric_healthy"):
            assert series(run, f"vllm_cc:{name}")[rank][1] == 1


def test_the_log_has_the_wait_the_warning_and_the_plan_once_each(run):
    assert run.log.count("Waiting up to 600 s") == (run.executor == "mp")
    assert run.log.count("Fewer than 18 NVLinks are active on GPU 0") == 1
    assert run.log.count("plan:") == 1
    assert ("  custom all-reduce  " in run.log) == (run.executor == "mp")


def test_a_killed_worker_ends_the_server_with_an_error(run):
    assert run.exit_code != 0
    assert "died unexpectedly" in run.log
