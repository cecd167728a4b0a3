"""vLLM's own choice of collectives under a plan, up to the point where it would need GPUs."""

import functools
import inspect
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.conftest import has_gpu
from vllm_cc.engine.repairs import collectives, seams
from vllm_cc.host.kinds import parse_kind
from vllm_cc.policy.collectives import FLASHINFER, SYMMETRIC_MEMORY, Parallelism
from vllm_cc.policy.plan import UserChoices, make_plan
from vllm_cc.policy.settings import read_settings

pytestmark = pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview")
WRAPPED = "NEW_COMMUNICATOR CHOOSE_ALL_REDUCE NEW_WORKSPACE EXCHANGE_TOPOLOGY"


@pytest.fixture
def worker_on(vllm_loaded, monkeypatch, own_environ):
    """Returns vLLM's module for FlashInfer's all-reduce, as a worker on that host has it."""
    from vllm import envs
    from vllm.platforms.interface import DeviceCapability

    def create(backend, **named):
        if backend == "mnnvl":
            raise ValueError("it requires multicast")
        return SimpleNamespace(backend=backend, **named)

    def start(host, is_repaired=True, nodes=1, **environ):
        kind, module = parse_kind(host), seams.NEW_WORKSPACE.owner
        user = UserChoices(parallelism=Parallelism(kind.count), environ=environ)
        plan = make_plan(read_settings({"aware": True}, {}), kind.machine().cc, user)
        own_environ.update(environ | plan.environ)
        envs.disable_envs_cache()
        platform = mock.Mock(get_device_capability=lambda: DeviceCapability(*kind.gpu.capability))
        monkeypatch.setattr(module, "current_platform", platform)
        monkeypatch.setattr(module, "_node_count", lambda group: nodes)
        monkeypatch.setattr(module, "TorchDistBackend", mock.Mock())
        monkeypatch.setattr(module.flashinfer_comm, "create_allreduce_fusion_workspace", create)
        for name in ("workspace", "quant_workspace", "workspace_failed", "quant_workspace_failed"):
            monkeypatch.setattr(module, f"_fi_ar_{name}", None)
        if is_repaired:
            collectives.install(plan)
            with pytest.raises(TypeError, match="cpu_group"):
                seams.NEW_COMMUNICATOR.owner()
        return module

    for seam in (getattr(seams, name) for name in WRAPPED.split()):
        monkeypatch.setattr(seam.owner, seam.name, inspect.unwrap(seam.get()))
    for name in ("_wrap_communicator", "_wrap_choices"):
        unused = functools.cache(inspect.unwrap(getattr(collectives, name)))
        monkeypatch.setattr(collectives, name, unused)
    return start


def workspace_in(module, hidden=4096, kind="get_fi_ar_workspace"):
    return getattr(module, kind)(8, 0, 128, hidden, torch.bfloat16, None)


@pytest.mark.parametrize("host", ["8xb200", "8xb300"])
@pytest.mark.parametrize("is_repaired", [False, True])
def test_trtllms_third_buffer_is_within_reach_of_its_32_bit_offset(worker_on, host, is_repaired):
    made = workspace_in(worker_on(host, is_repaired))
    buffer_bytes = made.world_size * made.max_token_num * made.hidden_dim * 2
    assert made.backend == "trtllm" and (2 * buffer_bytes < 2**31) == is_repaired


def test_a_group_that_spans_hosts_is_not_given_trtllm_which_would_refuse_it(worker_on):
    assert worker_on("8xb200", nodes=2)._resolve_fi_ar_backend(None) == ("mnnvl", False)


@pytest.mark.parametrize("kind", ["get_fi_ar_workspace", "get_fi_ar_quant_workspace"])
@pytest.mark.parametrize(("environ", "is_made"), [({}, False), ({FLASHINFER: "1"}, True)])
def test_under_protected_pcie_no_model_gets_a_workspace_unasked(worker_on, kind, environ, is_made):
    assert (workspace_in(worker_on("8xh200", **environ), kind=kind) is not None) == is_made


def test_a_later_engine_in_the_process_follows_its_own_plan(worker_on):
    assert workspace_in(worker_on("8xh200")) is None
    assert workspace_in(worker_on("8xh200", **{FLASHINFER: "1"})).backend == "trtllm"


@pytest.mark.parametrize(
    ("host", "environ", "is_direct"),
    [("8xh200", {}, False), ("8xh200", {SYMMETRIC_MEMORY: "1"}, True), ("8xb200", {}, True)],
)
def test_attention_maps_its_peers_memory_only_where_it_can(
    worker_on, monkeypatch, host, environ, is_direct
):
    module = seams.EXCHANGE_TOPOLOGY.owner
    seams.EXCHANGE_TOPOLOGY.set(lambda group: module.SymmetricMemoryTopology.INTRA_NODE)
    monkeypatch.setattr(module, "current_platform", mock.Mock())
    worker_on(host, **environ)
    assert module.direct_cp_enabled(mock.Mock(), torch.bfloat16, None) == is_direct
