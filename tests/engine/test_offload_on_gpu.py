"""Restores with the caches and routes that the CPU preview does not have."""

import json
import sys
import time
import urllib.request

import pytest

from tests.engine.offloading import Offloading, new_prompt
from tests.servers import serving
from vllm_cc.harness.server import VLLM_MODULE, total

pytestmark = pytest.mark.gpu

PROMPT_TOKENS = 1025
FIXED_CACHE = ["--kv-cache-memory-bytes", "64M", "--gpu-memory-utilization", "0.01"]
SETUPS = {
    "emulated": ("tiny", FIXED_CACHE),
    "stock-route": ("tiny", [*FIXED_CACHE, "--cc-variant", "no-kv-route"]),
    # vLLM's default, in which each layer's pages are mapped as they are needed.
    "extensible": ("tiny", ["--enable-extensible-kv-cache", "--gpu-memory-utilization", "0.06"]),
    "mla": ("tiny-mla", FIXED_CACHE),
    "mamba": ("tiny-mamba", [*FIXED_CACHE, "--enable-prefix-caching"]),
    "speculation": ("tiny", FIXED_CACHE),
}


def empty_the_gpus_cache(engine):
    # Stores end between steps, and vLLM keeps their blocks until then.
    time.sleep(1)
    engine.ask(new_prompt(8))
    reset = urllib.request.Request(engine.server.url + "/reset_prefix_cache", method="POST")
    urllib.request.urlopen(reset).close()
    # So that a restore which wrote nothing can't find the old contents.
    engine.ask(new_prompt(PROMPT_TOKENS))


@pytest.mark.parametrize("setup", SETUPS)
def test_a_restore_gives_the_tokens_and_logprobs_of_a_cache_hit(setup, seeded_model, tmp_path):
    shape, flags = SETUPS[setup]
    model, vllm = seeded_model(shape), [sys.executable, "-m", VLLM_MODULE]
    flags = [*flags, "--cc-mode", "on", "--kv-offloading-size", "0.125"]
    flags += ["--max-model-len", "1100", "--max-num-seqs", "4"]
    if setup == "speculation":
        draft = {"method": "draft_model", "model": str(model), "num_speculative_tokens": 3}
        flags += ["--speculative-config", json.dumps(draft)]
    if setup == "emulated":
        vllm = [sys.executable, "-m", "vllm_cc", "emulate", "--profile", "h200", "--", *vllm]
    environ = {"VLLM_CC_CPU": "0", "VLLM_SERVER_DEV_MODE": "1"}
    with serving(tmp_path, *flags, model=model, vllm=vllm, **environ) as server:
        engine, prompts = Offloading(server, None), [new_prompt(PROMPT_TOKENS) for _ in range(3)]
        for prompt in prompts:
            engine.ask(prompt)
        on_a_hit = [engine.ask(prompt) for prompt in prompts]
        empty_the_gpus_cache(engine)
        on_a_restore = [engine.ask(prompt) for prompt in prompts]
        restored = total(server.metrics(), "vllm:external_prefix_cache_hits_total")
        assert restored >= 0.7 * len(prompts) * PROMPT_TOKENS
        assert on_a_restore == on_a_hit
        assert (engine.counts()["restored"] > 0) == (setup != "stock-route")
        assert len({tuple(tokens) for tokens, _ in on_a_hit}) > 1
