"""What the proof of mixed graphs takes for rounding, and what for a fault."""

import random
from contextlib import ExitStack

import pytest
import torch

from tests.conftest import has_gpu
from tests.servers import MODEL

pytestmark = [
    pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview"),
    pytest.mark.usefixtures("vllm_loaded"),
]


def test_the_proof_allows_rounding_and_one_rerouted_token_but_no_stale_input():
    from vllm_cc.engine.graphs.proof import judge

    states = torch.randn(9, 256, generator=torch.Generator().manual_seed(0))

    def off_by(share):
        return {"a prompt": states + share * states.roll(1, 1)}

    rerouted = {"a prompt": torch.cat([-states[:1], states[1:]])}
    for noise, actual in ((0, off_by(0.02)), (0.04, off_by(0.1)), (0, rerouted)):
        assert judge(off_by(0), off_by(noise), actual) is None
    broken = {"a prompt": states * torch.nan}
    for noise, actual in ((0, off_by(0.05)), (0.04, off_by(0.2)), (0.9, off_by(0.9)), (0, broken)):
        assert "in a prompt" in judge(off_by(0), off_by(noise), actual)


@pytest.mark.heavy
def test_with_fp8_activations_the_proof_tells_a_change_of_rounding_from_stale_positions(config_for):
    from transformers import AutoModel

    from vllm_cc.engine.graphs.proof import judge, least_allowed

    model, config = AutoModel.from_pretrained(MODEL, dtype=torch.float32), config_for()
    tokens = torch.tensor([random.Random(0).choices(range(49152), k=70)])

    def states(jitter=0.0, **named):
        def quantize(layer, given):
            values = given[0] * (1 + jitter * torch.randn_like(given[0]))
            scale = values.abs().amax(-1, keepdim=True) / 448
            return (values / scale).to(torch.float8_e4m3fn).float() * scale

        torch.manual_seed(0)
        with ExitStack() as hooks, torch.no_grad():
            for layer in model.modules():
                if isinstance(layer, torch.nn.Linear):
                    hooks.enter_context(layer.register_forward_pre_hook(quantize))
            return {"a prompt": model(tokens, **named).last_hidden_state[0]}

    exact, rounded, stale = states(), states(1e-3), states(position_ids=tokens * 0)
    assert judge(exact, exact, rounded, least_allowed(config, 4)) is not None
    config.model_config.quantization = "fp8"
    assert judge(exact, exact, rounded, least_allowed(config, 4)) is None
    assert judge(exact, exact, stale, least_allowed(config, 4)) is not None
