"""One server, started as the image starts it, on a vLLM with the series and an operator's patch."""

import json
import os
import subprocess
import sys
import urllib.request

import pytest

from patches.tool.scratch import installed_root, write_scratch
from patches.tool.series import FOLDER, changes_of, read_series
from tests.servers import API_KEY, serving
from vllm_cc.harness.server import total

HEALTHCHECK = FOLDER.parent / "docker" / "healthcheck.py"
PROMPT, NEW_TOKENS = list(range(100, 140)), 8


def add_operators_patch(changes):
    """A new parameter and a log line, in a function that is one of our seams."""
    path = "vllm/v1/worker/gpu/model_runner.py"
    head, name, rest = changes[path].partition("    def execute_model(\n")
    parameters, _, rest = rest.partition("    ) -> ")
    result, _, body = rest.partition("\n")
    changes[path] = (
        f"{head}{name}{parameters}        note='the operator was here',\n    ) -> {result}\n"
        f"        logger.warning_once(note)\n{body}"
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory, seeded_model):
    folder, root = tmp_path_factory.mktemp("patched"), installed_root()
    changes = changes_of(read_series(), root)
    add_operators_patch(changes)
    write_scratch(root, changes, folder / "site")
    flags = ["--cc-mode", "on", "--max-model-len", "256", "--api-key", API_KEY]
    environ = {"PYTHONPATH": str(folder / "site"), "VLLM_CC_AWARE": "1"}
    with serving(folder, *flags, model=seeded_model(), **environ) as server:
        server.log_file = folder / "server.log"
        yield server


def check_health(server, key):
    command = [sys.executable, HEALTHCHECK, server.url]
    environ = os.environ | {"VLLM_API_KEY": key}
    return subprocess.run(command, env=environ, capture_output=True, text=True)


def test_our_path_runs_and_gives_transformers_tokens(server):
    import torch
    from transformers import AutoModelForCausalLM

    body = {"prompt": PROMPT, "max_tokens": NEW_TOKENS, "temperature": 0, "return_token_ids": True}
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {API_KEY}"}
    request = urllib.request.Request(
        f"{server.url}/v1/completions", json.dumps(body).encode(), headers
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        tokens = json.load(reply)["choices"][0]["token_ids"]

    reference = AutoModelForCausalLM.from_pretrained(server.model, dtype=torch.float32)
    expected = reference.generate(torch.tensor([PROMPT]), max_new_tokens=NEW_TOKENS)
    assert tokens == expected[0, len(PROMPT) :].tolist()
    assert "the operator was here" in server.log_file.read_text()
    assert "vllm-cc goes on without" not in server.log_file.read_text()
    samples = server.metrics()
    for direction in ("upload", "download"):
        assert total(samples, "vllm_cc:crossings_total", direction=direction) > 0


def test_catch_up_steps_aside(server):
    assert "This vLLM catches up by itself" in server.log_file.read_text()


def test_the_health_check_generates_one_token(server):
    before = total(server.metrics(), "vllm:generation_tokens_total")
    assert check_health(server, API_KEY).returncode == 0
    assert total(server.metrics(), "vllm:generation_tokens_total") == before + 1


def test_the_health_check_reports_a_refusal(server):
    done = check_health(server, "another key")
    assert done.returncode == 1 and "401" in done.stderr
