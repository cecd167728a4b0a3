import inspect
import pkgutil
from types import SimpleNamespace

import pytest

from tests.conftest import has_gpu
from vllm_cc.engine.runner import RunnerHooks
from vllm_cc.policy.switches import DEFAULT

pytestmark = pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview")
WRAPPED = ["load_model", "execute_model", "prepare_inputs", "shutdown"]


@pytest.mark.parametrize("name", WRAPPED)
@pytest.mark.parametrize("by_position", range(4))
def test_a_subclass_may_call_the_runner_by_position_or_by_name(vllm_loaded, name, by_position):
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    from vllm_cc.engine.decode.step import Step

    signature, calls = inspect.signature(getattr(GPUModelRunner, name)), []
    runner = SimpleNamespace(**dict.fromkeys(WRAPPED, lambda *a, **k: calls.append((a, k))))
    hooks = RunnerHooks(SimpleNamespace(switches=set()), None)
    Step(runner, SimpleNamespace(hooks=hooks, drain=None, uploader=None, switches=set(), steps=0))
    names = [p.name for p in signature.parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD][1:]
    getattr(runner, name)(*names[:by_position], **{n: n for n in names[by_position:]})
    [(args, named)] = calls
    assert signature.bind("self", *args, **named).arguments == {n: n for n in ["self", *names]}


@pytest.mark.parametrize(
    "name", ["diffusion_gemma:DiffusionSampler", "nemotron_dllm:MaskedDiffusionSampler"]
)
def test_a_models_own_sampler_gets_its_uploads_unheld_and_no_whole_steps(vllm_loaded, name):
    from vllm_cc.engine.decode.step import Step
    from vllm_cc.engine.steady.steps import _foreign_part

    kind = pkgutil.resolve_name(f"vllm.model_executor.models.{name}")
    runner = SimpleNamespace(**dict.fromkeys([*WRAPPED, "add_requests"], lambda: None))
    vars(runner).update(sampler=object.__new__(kind), model_state=None, speculator=None, model=None)
    hooks = RunnerHooks(SimpleNamespace(switches=set()), None)
    path = SimpleNamespace(hooks=hooks, switches=DEFAULT, indices=None, decisions=[])
    Step(runner, path)
    runner.load_model()
    [row] = path.decisions
    assert row.value == "sent one by one" and kind.__name__ in row.reason
    assert kind.__name__ in _foreign_part(runner)
