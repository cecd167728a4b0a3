"""The parts of whole steps that need no engine. tests/identity has the rest."""

import pkgutil
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from tests.conftest import has_gpu
from vllm_cc.errors import CcError

pytestmark = [
    pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview"),
    pytest.mark.usefixtures("vllm_loaded"),
]


@pytest.fixture
def kind_of(monkeypatch):
    """The kind of a decode step of requests with these options, by vLLM's own sampling states."""
    from vllm import SamplingParams
    from vllm.v1.core.sched.output import SchedulerOutput
    from vllm.v1.worker.gpu.sample.states import SamplingStates

    from vllm_cc.engine.steady.kinds import Kinds

    monkeypatch.setattr("vllm.v1.worker.gpu.buffer_utils.is_uva_available", lambda: False)

    def find(*options, query=1, drafts=None, has_prefill=False, after=(), **of_step):
        rows, states = range(len(options)), SamplingStates(8, 1000)
        flags = np.zeros(8, bool)
        sampler = SimpleNamespace(sampling_states=states, use_flashinfer=True)
        sampler.needs_logits_processing = sampler.may_mask_logits = flags
        sampler.penalties_state = SimpleNamespace(use_penalty=flags)
        names = SimpleNamespace(req_id_to_index=dict(zip(rows, rows, strict=True)))
        runner = SimpleNamespace(max_num_reqs=8, sampler=sampler, req_states=names)
        runner.encoder_cache = SimpleNamespace(mm_features={"text": [], "image": ["an image"]})
        kinds = Kinds(runner)
        for row, each in enumerate(options):
            states.add_request(row, params := SamplingParams(**each))
            kinds.note([SimpleNamespace(req_id=row, mm_features=[], sampling_params=params)])
        step = SchedulerOutput.make_empty()
        vars(step).update(of_step)

        def batch_with(prompt):
            batch = SimpleNamespace(idx_mapping_np=np.array(rows), has_prefill=bool(prompt))
            batch.req_ids, batch.is_prefilling_np = [prompt], np.array([bool(prompt)])
            batch.num_draft_tokens_np = None if drafts is None else np.array(drafts)
            return batch

        for prompt in after:
            kinds.of(step, batch_with(prompt), query)
        return kinds.of(step, batch_with("text" if has_prefill else None), query)

    return find


def test_values_share_a_tape_but_the_samplers_branches_do_not(kind_of):
    assert kind_of({"temperature": 0.5, "top_k": 5}) == kind_of({"temperature": 2, "top_k": 50})
    assert kind_of({"stop": ["x"], "max_tokens": 3}) == kind_of({}) is not None
    options = [{}, {"temperature": 0}, {"temperature": 2}, {"top_k": 5}, {"top_p": 0.5}]
    options += [{"min_p": 0.1}, {"logprobs": 1}, {"logprobs": 2}]
    kinds = {kind_of(each) for each in options} | {kind_of({}, {})}
    assert len(kinds - {None}) == len(options) + 1


@pytest.mark.parametrize(
    "options",
    [
        {"logit_bias": {1: 2.0}},
        {"allowed_token_ids": [1]},
        {"bad_words": ["x"]},
        {"min_tokens": 2},
        {"prompt_logprobs": 0},
        {"prompt_logprob_token_ids": np.array([[1, 2], [3, 4]])},
        {"logprobs": 21},
        {"logprobs": -1},
        {"extra_args": {"x": 1}},
    ],
    ids=str,
)
def test_one_request_that_needs_the_host_keeps_its_batch_off_tapes(kind_of, options):
    assert kind_of({}, options, {}) is None


def test_only_a_step_in_which_all_decode_alike_is_steady(kind_of):
    assert kind_of({}, {}, query=3, drafts=[2, 2]).query == 3
    assert kind_of({}, {}, query=3, drafts=[2, 0]) is None
    assert kind_of({}, query=3) is None
    assert kind_of({}, query=None) is None
    assert kind_of({}, has_prefill=True) is None
    assert kind_of({}, has_structured_output_requests=True) is None
    assert kind_of({}, scheduled_encoder_inputs={"0": [0]}) is None


def test_the_step_after_an_image_takes_the_ordinary_path_and_the_next_is_steady(kind_of):
    assert kind_of({}, after=["image"]) is None
    for earlier in (["text"], ["image", None], ["image", "text"]):
        assert kind_of({}, after=earlier) == kind_of({}) is not None


def test_the_transformers_back_end_clears_an_image_in_the_next_steps_python():
    from vllm.model_executor.models.transformers.multimodal import MultiModalMixin

    model = SimpleNamespace(deepstack_input_embeds=torch.ones(1, 1, 4), deepstack_num_tokens=4)
    MultiModalMixin._set_deepstack_input_embeds(model, None, None)
    assert model.deepstack_input_embeds.sum() == model.deepstack_num_tokens == 0


@pytest.mark.parametrize("kinds", [20, 2000])
def test_the_shelf_is_bounded_and_does_not_record_for_ever(kinds):
    from vllm_cc.engine.steady.shelf import MOST_TAPES, SIGHTINGS, Shelf

    rng, shelf, recorded, steps = random.Random(0), Shelf(), [], 50_000
    shelf.refuse(0)
    for kind in (rng.randrange(kinds) for _ in range(steps)):
        if (tape := shelf.take(kind)) is not None:
            assert tape == f"tape of {kind}"
        elif shelf.has_earned(kind):
            shelf.put(kind, f"tape of {kind}")
            recorded.append(kind)
    assert len(shelf) == len(recorded) == min(kinds - 1, MOST_TAPES) and 0 not in recorded
    fresh = Shelf()
    assert [fresh.has_earned(1) for _ in range(SIGHTINGS)] == [False] * (SIGHTINGS - 1) + [True]


@pytest.mark.parametrize(
    ("again", "actual", "differs"),
    [
        ([1.0, 2.0], [1.0, 2.0], False),
        ([1.0, 2.0], [1.0, 2.001], True),
        ([1.0, 2.001], [1.002, 2.0], False),
        ([1.0, 2.001], [1.0, 2.1], True),
        ([1.0, 2.001], [1.0, float("nan")], True),
        ([1.0, 2.001], [1.0], True),
        ([1.0, 2.0], None, True),
    ],
)
def test_a_replay_may_differ_only_as_the_ordinary_path_does(again, actual, differs):
    from vllm_cc.engine.steady.proof import beyond_noise

    runs = ({"x": torch.tensor(run)} if run else {} for run in ([1.0, 2.0], again, actual))
    assert beyond_noise(*runs) == ["x"] * differs


def test_a_counter_that_the_host_keeps_in_a_builder_is_named():
    from vllm_cc.engine.steady.host_state import host_state
    from vllm_cc.engine.steady.proof import _host_work

    builder = type("Builder", (), {"__module__": "vllm.new_backend"})()
    builder.pages = np.zeros(2)
    groups = [[SimpleNamespace(metadata_builders=[builder])]]
    absent = dict.fromkeys(["req_states", "block_tables", "model_state", "speculator"])
    runner = SimpleNamespace(attn_groups=groups, **absent)
    before = host_state(runner)
    assert _host_work([before, host_state(runner)], []) == []
    builder.pages[1] += 1
    [reason] = _host_work([before, host_state(runner)], [])
    assert "the host changes Builder.pages in every step" in reason


@pytest.mark.parametrize(("flipped", "is_noisy"), [(0, False), (2, False), (3, True), (12, True)])
def test_no_proof_is_taken_from_runs_whose_tokens_differ_widely(flipped, is_noisy):
    from vllm_cc.engine.steady.proof import is_too_noisy

    # Half are the padding of drafts that were not accepted.
    tokens = torch.tensor([*range(12), *[-1] * 12])
    runs = (tokens, tokens + (torch.arange(24) < flipped))
    assert is_too_noisy(*({"the tokens at step 1": run} for run in runs)) == is_noisy


@pytest.mark.parametrize("base", ["default:Default", "mamba_hybrid:MambaHybrid"])
def test_a_model_state_with_steps_of_its_own_is_refused(base):
    from vllm_cc.engine.proving.models import takes_part_in_steps

    base = pkgutil.resolve_name(f"vllm.v1.worker.gpu.model_states.{base}ModelState")
    sets_up = type("State", (base,), {"__module__": "vllm.models.x", "__init__": lambda _: None})
    plans = type("State", (base,), {"__module__": "vllm.models.x", "prepare_attn": lambda _: None})
    inherits = type("State", (plans,), {"__module__": "vllm.models.y"})
    found = [takes_part_in_steps(kind) for kind in (base, sets_up, plans, inherits)]
    assert found == [False, False, True, True]


def test_flashinfers_own_decode_is_refused_with_its_remedy():
    from vllm_cc.engine.steady.steps import _host_planner

    def reason_with(**attributes):
        group = SimpleNamespace(metadata_builders=[SimpleNamespace(**attributes)])
        return _host_planner(SimpleNamespace(attn_groups=[[group]]))

    assert reason_with() is reason_with(use_trtllm_decode_attention=True) is None
    assert "flashinfer-cubin" in reason_with(use_trtllm_decode_attention=False)


def test_ranks_fall_back_together_but_one_alone_ends_the_start(monkeypatch):
    from vllm_cc.engine.proving import ranks as steps
    from vllm_cc.policy.switches import Switch

    store, groups = torch.distributed.HashStore(), threading.local()
    monkeypatch.setattr(steps, "_peers", lambda: groups.own)
    monkeypatch.setattr(steps, "_PEERS_PATIENCE", timedelta(seconds=1))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(torch.distributed, "barrier", lambda group, async_op: group.barrier())

    def join(rank):
        return torch.distributed.ProcessGroupGloo(store, rank, 2, timedelta(seconds=3))

    def fail(group):
        groups.own = SimpleNamespace(world_size=2, cpu_group=group)
        steps.await_peers_failure(Switch.WHOLE_STEPS, "no room")

    with ThreadPoolExecutor(2) as pool:
        ranks = list(pool.map(join, range(2)))
        assert list(pool.map(fail, ranks)) == [None, None]
    with pytest.raises(CcError, match=r"only some ranks.*no room.*no-whole-steps"):
        fail(ranks[1])
