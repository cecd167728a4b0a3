"""A model that was compiled with dummy weights serves only real ones that give the same code."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from vllm_cc.engine.bundle import caches, dummy_weights

pytestmark = pytest.mark.usefixtures("vllm_loaded")


def worker_with(load_format, rank=0, is_compiled=True, **set_by_loading):
    draft = torch.nn.Sequential(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    draft[0].do_not_compile = not is_compiled
    state = {"has_mask": False, "scale": 1.0, "order": None, "_k_scale_float": 1.0, "at": 1 << 40}
    for name, value in (state | set_by_loading).items():
        setattr(draft[0][0], name, value)
    config = SimpleNamespace(
        load_config=SimpleNamespace(load_format=load_format),
        parallel_config=SimpleNamespace(rank=rank, data_parallel_index=0),
    )
    return SimpleNamespace(
        vllm_config=config, get_model=torch.nn.Identity, get_draft_model=lambda: draft
    )


@pytest.fixture
def serve(tmp_path, own_environ, monkeypatch):
    """Returns the warning, if the bundle's compiled model goes unused."""
    from vllm import envs

    monkeypatch.setattr(dummy_weights, "logger", logger := mock.Mock())
    own_environ["VLLM_CACHE_ROOT"] = bundles = str(tmp_path / "vllm")

    def serve(warmed, served):
        dummy_weights.save(warmed, tmp_path)
        dummy_weights.compare(served, tmp_path)
        assert logger.warning.called == (bundles != envs.VLLM_CACHE_ROOT)
        # What is compiled again still counts as compiled beyond the bundle.
        compiled = os.path.relpath(f"{envs.VLLM_CACHE_ROOT}/torch_compile_cache/model", tmp_path)
        assert caches.cache_of(compiled) is caches.COMPILED_MODEL
        return logger.warning.call_args and logger.warning.call_args.args[1]

    return serve


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("has_mask", True),
        ("scale", 0.5),
        ("order", torch.ones(2)),
        ("bias", torch.nn.Parameter(torch.ones(3))),
        ("new", 4),
    ],
)
def test_what_loading_changed_is_named_and_compiled_again(serve, name, value):
    assert serve(worker_with("dummy"), worker_with("auto", **{name: value})) == f"draft.0.0.{name}"


def test_other_values_addresses_and_the_caches_scales_fit(serve):
    assert not serve(worker_with("dummy"), worker_with("auto", _k_scale_float=0.1, at=1 << 41))


def test_a_model_that_is_not_compiled_fits(serve):
    served = worker_with("auto", is_compiled=False, has_mask=True)
    assert not serve(worker_with("dummy", is_compiled=False), served)


def test_a_rank_compares_itself_only_with_the_same_rank(serve):
    assert not serve(worker_with("dummy"), worker_with("auto", rank=1, has_mask=True))


def test_a_bundle_holds_no_number_from_real_weights(serve, tmp_path):
    assert not serve(worker_with("auto"), worker_with("auto", has_mask=True))
    assert list(tmp_path.iterdir()) == []
