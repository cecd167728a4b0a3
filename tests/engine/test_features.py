"""The table of features, against vLLM's real config, and its source and FlashInfer's."""

import copy
import functools
import importlib.util
import os
import re
from fnmatch import fnmatch
from inspect import get_annotations
from pathlib import Path
from types import SimpleNamespace
from typing import get_args
from unittest import mock

import pytest

from tests.conftest import has_gpu
from vllm_cc.errors import CcError
from vllm_cc.host.kinds import parse_kind
from vllm_cc.policy import engine_config
from vllm_cc.policy.features import FEATURES, Need, Outcome, check_features

CALLS = {
    Need.UVA: r"is_uva_available\(|get_accelerator_view_from_cpu_tensor\(|ostGetDevicePointer\(",
    Need.HOST_REGISTRATION: r"\.cudaHostRegister\(|\bhost_register\(|\bpin_tensor\b",
    Need.EVENT_TIMING: r"\.elapsed_time\(",
    Need.MULTICAST: r"multicast_ptr|has_multicast_support|is_multicast_supported|cuMulticastCr",
    Need.IS_PINNED: r"\.is_pinned\(\)",
}
NO_FEATURE = {
    # Bindings, benchmarks, other vendors' GPUs, and a kernel library's own tuner.
    "vllm": ["*/cuda_wrapper.py", "benchmarks/", "*rocm", "third_party/", "vllm_flash_attn/"],
    # What vLLM does not import, which a test below checks.
    "flashinfer": [
        "testing/",
        "experimental/b12x/",
        "experimental/cake_mok_bf16/",
        "experimental/kimi_k3_tp12_tail/",
        "comm/mixed_comm",
        "comm/fp8_rowwise_gemm_allreduce/",
    ],
}
on_preview = pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview")


def is_under(path, patterns):
    return any(fnmatch(path, pattern + "*") for pattern in patterns)


@functools.cache
def sources_of(library):
    root = Path(importlib.util.find_spec(library).origin).parent
    return {str(path.relative_to(root)): path.read_text() for path in root.rglob("*.py")}


def listed_in(library):
    return [source for f in FEATURES if f.library == library for source in f.sources.split()]


@pytest.mark.parametrize("need", CALLS)
@pytest.mark.heavy
def test_the_table_covers_every_place_where_a_library_has_that_need(need):
    places = [
        (library, path)
        for library in NO_FEATURE
        for path, text in sources_of(library).items()
        if re.search(CALLS[need], text) and not is_under(path, NO_FEATURE[library])
    ]
    assert places and [(lib, p) for lib, p in places if not is_under(p, listed_in(lib))] == []


@pytest.mark.parametrize("library", NO_FEATURE)
def test_every_listed_source_exists(library):
    for source in listed_in(library):
        assert any(is_under(path, [source]) for path in sources_of(library)), source


@pytest.mark.parametrize("folder", NO_FEATURE["flashinfer"])
def test_vllm_does_not_import_what_the_table_leaves_out(folder):
    module = "flashinfer." + folder.strip("/").replace("/", ".")
    ours = {p: text for p, text in sources_of("vllm").items() if not p.startswith("third_party/")}
    assert [path for path, text in ours.items() if module in text] == []


def test_the_manual_has_every_feature_with_its_outcome():
    page = (Path(__file__).parents[2] / "docs/doctor.md").read_text().replace("`", "").lower()
    for outcome in Outcome:
        listed = re.search(rf"^\| {outcome}[^|]*\| (.*) \|$", page, re.MULTILINE)[1].split("; ")
        assert set(listed) == {f.name.lower() for f in FEATURES if f.outcome is outcome}


def uses():
    """For each feature that start-up looks for, the fields of vLLM's config that select it."""
    from vllm import config

    def connector(name, **extra):
        made = config.KVTransferConfig(
            kv_connector=name, kv_role="kv_both", kv_connector_extra_config=extra
        )
        return {"kv_transfer_config": made}

    # Only its constructor needs a draft model.
    adaptive = object.__new__(config.SpeculativeConfig)
    assert adaptive.enable_adaptive_verification is False
    adaptive.enable_adaptive_verification = True
    peers = {"parallel_config.tensor_parallel_size": 2}
    pool = config.EngramConfig(cpu_offload=False, peer_group_size=2, peer_group_store="store")
    simple = [{"kv_connector": "SimpleCPUOffloadConnector"}]
    return {
        "--cpu-offload-gb": {"offload_config.uva.cpu_offload_gb": 1},
        "Engram tables in host memory": {"engram_config": config.EngramConfig()},
        "Engram tables split over data-parallel GPUs": {
            "engram_config": config.EngramConfig(cpu_offload=False),
            "parallel_config.data_parallel_size": 4,
            "model_config._architecture": "DeepseekV41ForCausalLM",
        },
        "VLLM_ALLREDUCE_USE_FLASHINFER_PCIE_IPC": peers,
        "Engram peer groups": {"engram_config": pool},
        "--offload-group-size": {"offload_config.prefetch.offload_group_size": 2},
        "SimpleCPUOffloadConnector": connector("MultiConnector", connectors=simple),
        "HiSparse": connector("HiSparseConnector"),
        "Other specs of the offloading connector": connector("OffloadingConnector"),
        "--enable-sleep-mode": {"model_config.enable_sleep_mode": True},
        "--load-format ipc_cache": {"load_config.load_format": "ipc_cache"},
        "sharded_rdt weight updates": {
            "weight_transfer_config": config.WeightTransferConfig(backend="sharded_rdt")
        },
        "Adaptive verification": {"speculative_config": adaptive},
        "VLLM_FLASHINFER_ALLREDUCE_BACKEND=mnnvl": peers
        | {"compilation_config.pass_config.fuse_allreduce_rms": True},
        "--monokernel with tensor parallelism": peers | {"kernel_config.monokernel": True},
    }


@pytest.fixture(scope="module")
def plain_config(vllm_loaded, seeded_model):
    from vllm import EngineArgs

    # Making a config sets variables, which must not reach other tests' servers.
    with mock.patch.dict(os.environ):
        return EngineArgs(model=str(seeded_model())).create_engine_config()


def changed(config, fields):
    config = copy.deepcopy(config)
    for path, value in fields.items():
        *parents, name = path.split(".")
        owner = functools.reduce(getattr, parents, config)
        assert hasattr(owner, name), path
        setattr(owner, name, value)
    return config


@on_preview
@pytest.mark.parametrize("feature", [f for f in FEATURES if f.in_use], ids=lambda f: f.name)
def test_each_feature_is_refused_or_warned_of_with_its_advice(plain_config, feature):
    environ = {"VLLM_FLASHINFER_ALLREDUCE_BACKEND": "mnnvl"}
    if feature.name.endswith("PCIE_IPC"):
        environ[feature.name] = "1"
    assert check_features(plain_config, environ) == []
    config = changed(plain_config, uses()[feature.name])
    if feature.outcome is Outcome.REFUSED:
        with pytest.raises(CcError) as refusal:
            check_features(config, environ)
        [said] = str(refusal.value).splitlines()
    else:
        [said] = check_features(config, environ)
    assert said.startswith(feature.name) and said.endswith(feature.advice)


def absent_fields(protocol, real):
    declared = {name: kind for base in real.__mro__ for name, kind in get_annotations(base).items()}
    for name, kind in protocol.__annotations__.items():
        if name not in declared and not hasattr(real, name):
            yield f"{real.__name__}.{name}"
        elif (part := (get_args(kind) or [kind])[0]).__module__ == protocol.__module__:
            yield from absent_fields(part, (get_args(declared[name]) or [declared[name]])[0])


@on_preview
def test_vllm_has_every_field_that_the_table_reads(vllm_loaded):
    from vllm.config import VllmConfig

    assert list(absent_fields(engine_config.EngineConfig, VllmConfig)) == []


def test_no_refusal_is_without_a_way_to_detect_it():
    assert all(f.in_use for f in FEATURES if f.outcome in (Outcome.REFUSED, Outcome.WARNED))


@on_preview
def test_the_advice_on_engram_tables_is_accepted(plain_config):
    from vllm.config import EngramConfig

    config = changed(plain_config, {"engram_config": EngramConfig(cpu_offload=False)})
    assert check_features(config, {}) == []


@on_preview
def test_engram_tables_are_split_only_where_peers_memory_can_be_mapped(plain_config):
    fields = uses()["Engram tables split over data-parallel GPUs"]
    blackwell, hopper = (parse_kind(name).machine().cc for name in ("8xb300", "8xh200"))
    assert check_features(changed(plain_config, fields), {}, blackwell) == []
    with pytest.raises(CcError, match="--tensor-parallel-size 2"):
        check_features(changed(plain_config, fields), {}, hopper)
    advised = changed(plain_config, fields | {"parallel_config.tensor_parallel_size": 2})
    assert check_features(advised, {}, hopper) == []


@on_preview
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("name", ["NixlConnector", "MooncakeConnector", "SomebodysOwnConnector"])
def test_a_connector_that_may_leave_the_guest_is_warned_of(plain_config, name, nested):
    from vllm.config import KVTransferConfig

    given = {"kv_connector": name}
    if nested:
        given = {
            "kv_connector": "MultiConnector",
            "kv_connector_extra_config": {"connectors": [given]},
        }
    transfer = KVTransferConfig(kv_role="kv_both", **given)
    [said] = check_features(changed(plain_config, {"kv_transfer_config": transfer}), {})
    assert said.startswith(f"{name} is unproven") and "out of the guest" in said


@on_preview
def test_a_slow_loader_is_warned_of_only_where_ours_could_load(plain_config):
    streamed = {"load_config.load_format": "runai_streamer"}
    [said] = check_features(changed(plain_config, streamed), {})
    assert "13.7 s" in said and "2.2 s" in said
    remote = changed(plain_config, streamed | {"model_config.model_weights": "s3://models/one"})
    assert check_features(remote, {}) == []


@on_preview
def test_kimi_k3_is_told_that_there_is_no_symmetric_memory(plain_config):
    from vllm.models.kimi_k3.nvidia import latent_moe_runner as kimi

    from vllm_cc.engine.repairs import multicast

    model = SimpleNamespace(architecture="KimiK3ForConditionalGeneration")
    fields = {"model_config": model, "parallel_config.tensor_parallel_size": 8}
    multicast.steer_model(changed(plain_config, fields))
    assert kimi.get_symmetric_memory_topology(None) is kimi.SymmetricMemoryTopology.UNSUPPORTED


@on_preview
@pytest.mark.parametrize("given", [{}, {"decode_backend": "auto"}])
def test_glm_5_next_is_kept_off_the_decode_that_it_takes_by_default(
    plain_config, given, monkeypatch
):
    from vllm.models.glm5next.nvidia.specialized_decode import runtime

    from vllm_cc.engine.repairs import multicast

    monkeypatch.setattr(runtime, "unsupported", lambda config: [])  # As with its real checkpoint.
    model = SimpleNamespace(architecture="Glm5NextForConditionalGeneration", max_model_len=64)
    fields = {"model_config": model, "parallel_config.tensor_parallel_size": 4}
    config = changed(plain_config, fields | {"additional_config": dict(given)})
    assert runtime.specialized_decode_config(config) is not None
    multicast.steer_model(config)
    assert runtime.specialized_decode_config(config) is None
