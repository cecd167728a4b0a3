"""Data and expert parallelism, as real servers on the CPU preview, against transformers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.engine.cluster import ISOLATED, NEW_TOKENS, PROMPTS
from tests.servers import preview_environment

LAYOUTS = {
    "data": ("tiny", "-dp 2"),
    "data, ray": ("tiny", "-dp 2 --data-parallel-backend ray"),
    "experts": ("tiny-moe", "-tp 2 --enable-expert-parallel"),
    "experts over engines": ("tiny-moe", "-dp 2 --enable-expert-parallel"),
    "experts, ray": ("tiny-moe", "-tp 2 -ep --distributed-executor-backend ray"),
}


@pytest.mark.slow
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_it_gives_transformers_tokens_and_fails_with_a_killed_worker(
    layout, seeded_model, tmp_path
):
    model, flags = seeded_model(LAYOUTS[layout][0]), LAYOUTS[layout][1].split()
    prefix = ISOLATED if "ray" in flags else []
    if prefix and subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("Ray needs a network namespace, and this user can't make one")
    flags += ["--cc-mode", "on", "--max-model-len", "128", "--kv-cache-memory-bytes", "64M"]
    program = [*prefix, sys.executable, "-m", "tests.engine.cluster", tmp_path, model, *flags]
    subprocess.run(program, env=preview_environment(), cwd=Path(__file__).parents[2], check=True)
    seen = json.loads((tmp_path / "seen.json").read_text())

    reference = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    greedy = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "eos_token_id": None}
    expected = [reference.generate(torch.tensor([p]), **greedy)[0, len(p) :] for p in PROMPTS]
    assert seen["tokens"] == [tokens.tolist() for tokens in expected]
    assert [name for name, *_ in seen["metrics"]].count("vllm_cc:info") == 2
    assert seen["exit_code"] != 0
