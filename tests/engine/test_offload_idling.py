from types import SimpleNamespace
from unittest import mock

from hypothesis import given
from hypothesis import strategies as st

from vllm_cc.bridge.kv.lane import Channel
from vllm_cc.engine.offload.idling import Idling
from vllm_cc.engine.offload.step import OffloadStep
from vllm_cc.engine.runner import RunnerHooks
from vllm_cc.policy.switches import Switch


def pauses(tokens_by_step, in_flight, engines=1, kind="pause_for_restore", stalls=False):
    parallel = SimpleNamespace(data_parallel_size=engines)
    idling = Idling(SimpleNamespace(parallel_config=parallel, max_concurrent_batches=in_flight))
    paused, mover = [], mock.Mock(channel=Channel())
    mover.channel.copies_stall_launches = stalls
    for number, tokens in enumerate(tokens_by_step):
        setattr(mover, kind, lambda *_, number=number: paused.append(number))
        idling.before(SimpleNamespace(total_num_scheduled_tokens=tokens), mover)
        assert not (tokens and mover.channel.is_engine_idle)
    return paused


def test_an_engine_with_nothing_to_run_pauses():
    assert pauses([8, 0, 0, 0, 0, 8, 0], in_flight=2) == [3, 4]


@given(st.lists(st.sampled_from([0, 0, 0, 8]), max_size=40), st.integers(1, 5))
def test_no_idle_pause_holds_up_a_step_that_is_in_flight_or_another_engine(steps, in_flight):
    for number in pauses(steps, in_flight):
        assert not any(steps[number - in_flight : number + 1])
    assert pauses(steps, in_flight, engines=2) == []


def test_a_busy_engine_lets_slices_pass_unless_they_stall_it_or_others_wait_for_it():
    steps, kind = [8, 0, 8, 8, 0], "pause_before_step"
    assert pauses(steps, 2, kind=kind) == [0, 2, 3]
    assert pauses(steps, 2, kind=kind, stalls=True) == []
    assert pauses(steps, 2, kind=kind, engines=2) == []


def test_slices_yield_to_both_halves_of_a_step_but_not_to_an_empty_one(monkeypatch):
    monkeypatch.setattr("vllm_cc.engine.offload.step.flush_before_overwrite", lambda step: None)
    parallel = SimpleNamespace(data_parallel_size=1)
    config = SimpleNamespace(parallel_config=parallel, max_concurrent_batches=2)
    hooks, channel = RunnerHooks(SimpleNamespace(switches=()), config), Channel()
    channel.copies_stall_launches = True
    methods = dict.fromkeys(("execute_model", "sample_tokens"), lambda _: channel._is_launching)
    hooks.bind(runner := SimpleNamespace(**methods))
    OffloadStep(hooks).mover = SimpleNamespace(channel=channel)
    assert runner.execute_model(SimpleNamespace(total_num_scheduled_tokens=8))
    assert runner.sample_tokens(None)
    assert not runner.execute_model(SimpleNamespace(total_num_scheduled_tokens=0))


def test_the_wait_for_the_gpu_before_a_sleep_ends_our_transfers_first(vllm_loaded):
    from vllm_cc.engine.startup.assembly import attach_worker

    calls, worker = mock.Mock(), mock.Mock(model_runner=mock.Mock())
    worker.synchronize_device = calls.synchronize
    hooks = RunnerHooks(SimpleNamespace(switches=[Switch.KV_ROUTE]), mock.MagicMock())
    hooks.bind(worker.model_runner)
    hooks.add(OffloadStep(hooks)).mover = calls.mover
    attach_worker(worker)
    worker.synchronize_device()
    assert calls.mock_calls == [mock.call.mover.wait_for_all(), mock.call.synchronize()]
