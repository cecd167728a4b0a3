"""The requests that `vllm-cc warm` sends."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vllm_cc.harness import exercise
from vllm_cc.harness.client import Refusal, Target


@settings(max_examples=20)
@given(st.integers(1, 3000), st.integers(1, 70))
def test_the_waves_reach_the_limits_and_stay_within_them(longest, most):
    waves = list(exercise.waves(longest, most))
    lengths = {len(body["prompt"]) for wave in waves for body in wave}
    assert (min(lengths), max(lengths)) == (1, longest)
    assert all(len(b["prompt"]) + b["max_tokens"] <= longest + 6 for w in waves for b in w)
    assert most / 2 < max(map(len, waves)) <= most


@pytest.mark.parametrize("served", ["/v1/completions", "/pooling"])
def test_it_goes_on_past_the_kinds_that_a_model_refuses(monkeypatch, served):
    answered, said = [], []

    async def call(session, path, body=None):
        if path == "/v1/models":
            return {"data": [{"max_model_len": 22}]}
        if path != served or "logprobs" in body:
            raise Refusal(path, 500 if path == served else 404, "no")
        answered.append(len(body.get("prompt") or body["input"]))

    monkeypatch.setattr(exercise, "call", call)
    count = exercise.exercise(Target("http://127.0.0.1:1"), 999, 4, said.append)
    generates = served != "/pooling"
    assert count == len(answered) - generates and max(answered) == 16
    assert said == ["Left out, since /v1/completions answered 500: no"] * generates
