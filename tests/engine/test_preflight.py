"""Start-up on stand-in machines, from the command line to vLLM's config and a worker."""

import inspect
import threading
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.conftest import has_gpu
from tests.host.nvml_stand_in import ONE_H200, PLAIN_H200, PPCIE_H200S, b300s, build_nvml
from vllm_cc.errors import CcError

pytestmark = pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview")
FAST_PATHS = ("VLLM_ALLREDUCE_USE_SYMM_MEM", "VLLM_ALLREDUCE_USE_FLASHINFER")


@pytest.fixture
def on_host(own_environ, tmp_path):
    own_environ.pop("CUDA_VISIBLE_DEVICES", None)
    return lambda machine: own_environ.update(build_nvml(tmp_path, **machine))


@pytest.fixture
def logged(vllm_loaded, monkeypatch):
    from vllm_cc.engine.startup.config import logger

    lines = []
    for method in ("info", "info_once", "warning", "warning_once"):
        monkeypatch.setattr(logger, method, lambda text, *words: lines.append(text % words))
    return lines


@pytest.fixture
def config_for(parser, own_environ, seeded_model):
    from vllm import EngineArgs

    def make(*flags):
        args = parser.parse_args(["serve", str(seeded_model()), *flags])
        args.model = args.model_tag
        return EngineArgs.from_cli_args(args).create_engine_config()

    return make


def decisions(config):
    from vllm_cc.engine.startup.config import plan_of

    return {row.setting: row for row in plan_of(config).decisions}


class DeviceReachedError(Exception):
    pass


def start_worker(config, rank):
    """Runs our part of a worker's start, as far as vLLM's own."""
    from vllm_cc.engine.startup import workers

    def init_device(wrapper):
        raise DeviceReachedError

    wrapper = SimpleNamespace(vllm_config=config, global_rank=rank)
    wrapper.worker = mock.Mock(local_rank=rank)
    workers.start_worker(init_device, wrapper)


def test_a_gpu_that_becomes_ready_is_waited_for(config_for, on_host, logged, tmp_path):
    on_host(ONE_H200 | {"READY": f'exists("{tmp_path}/ready")'})

    def attest():
        while not logged and not done.wait(0.05):
            pass
        (tmp_path / "ready").touch()

    done = threading.Event()
    threading.Thread(target=attest).start()
    try:
        assert decisions(config_for("--cc-aware"))["CC mode"].value == "on"
    finally:
        done.set()
    [line] = logged
    assert "Waiting up to 120 s" in line and "error 802" in line


@pytest.mark.parametrize(
    ("machine", "timeout", "cause"),
    [
        (ONE_H200 | {"READY": 0}, "0.3s", r"not ready within 0.3 s \(--cc-ready-timeout\).* 802"),
        (b300s(2) | {"FABRIC_STATE": 2}, "0", "within 0 s.*registration is in progress"),
        # These are refused at once: waiting for an hour would end the test.
        (b300s(2) | {"FABRIC_STATUS": 10}, "60m", "can't serve. The fabric of GPU 0 has failed"),
        (b300s(2) | {"SUMMARY": 2, "READY": 0}, "3600", "can't serve.* is unhealthy"),
    ],
)
def test_a_host_that_cannot_serve_is_refused(config_for, on_host, machine, timeout, cause):
    on_host(machine)
    with pytest.raises(CcError, match=cause):
        config_for("--cc-aware", "--cc-ready-timeout", timeout)


def test_a_ready_state_of_0_means_nothing_with_cc_off(config_for, on_host, logged):
    on_host(PLAIN_H200)
    config = config_for("--cc-mode", "on", "--cc-ready-timeout", "0")
    with pytest.raises(DeviceReachedError):
        start_worker(config, 0)
    assert logged == []


def test_a_worker_checks_the_gpu_that_is_its_own(config_for, on_host):
    on_host(b300s(4) | {"SUMMARY": "gpu == 3 ? 2 : 1"})
    config = config_for("--cc-aware", "-tp", "2")
    config.parallel_config.assigned_physical_gpu_ids = [2, 3]
    with pytest.raises(DeviceReachedError):
        start_worker(config, 0)
    with pytest.raises(CcError, match=r"rank 1 can't serve\. The fabric of GPU 3 is unhealthy"):
        start_worker(config, 1)


@pytest.mark.parametrize(
    ("engine", "worker"), [(PLAIN_H200 | {"GPUS": 2}, ONE_H200), (PPCIE_H200S, PLAIN_H200)]
)
def test_mixed_hosts_fail_and_name_the_rank_unless_the_mode_is_forced(
    config_for, on_host, engine, worker
):
    for flags, outcome in (
        (
            ["--cc-aware"],
            pytest.raises(CcError, match=r"mixed: the worker of rank 1 .*--cc-mode on"),
        ),
        (["--cc-mode", "on"], pytest.raises(DeviceReachedError)),
        ([], pytest.raises(DeviceReachedError)),
    ):
        on_host(engine)
        config = config_for("-tp", "2", *flags)
        on_host(worker)
        with outcome:
            start_worker(config, 1)


NOT_CONFIDENTIAL = {
    "mode is off": PLAIN_H200 | {"CPU_CAPS": 2},
    "mode is devtools": ONE_H200 | {"DEVTOOLS": 1},
    "mode is unknown": ONE_H200 | {"SETTINGS": 999, "STATE": 999},
    "only emulated": ONE_H200 | {"ENVIRONMENT": 1},
    "no NVIDIA driver": {"INIT": 9},
}


@pytest.mark.parametrize("cause", NOT_CONFIDENTIAL)
def test_require_is_refused_by_the_engine_and_by_a_worker(config_for, on_host, own_environ, cause):
    on_host(ONE_H200)
    config = config_for("--cc-mode", "require")
    with pytest.raises(DeviceReachedError):
        start_worker(config, 0)
    on_host(NOT_CONFIDENTIAL[cause])
    with pytest.raises(CcError, match=rf"rank 0 can't serve.*{cause}.*not attestation"):
        start_worker(config, 0)
    own_environ["VLLM_CC_MODE"] = "require"
    with pytest.raises(CcError, match=rf"this host can't serve.*{cause}.*not attestation"):
        config_for()


def test_require_on_a_head_with_no_gpu_is_left_to_the_workers(config_for, on_host, monkeypatch):
    from vllm_cc.engine.startup import preflight

    monkeypatch.setattr(preflight, "_is_under_ray", lambda: True)
    on_host({"INIT": 9})
    config = config_for("--cc-mode", "require")
    with pytest.raises(CcError, match="rank 0 can't serve"):
        start_worker(config, 0)
    on_host(ONE_H200)
    with pytest.raises(DeviceReachedError):
        start_worker(config, 0)


@pytest.mark.parametrize(
    ("machine", "confidential"), [(ONE_H200, 1), (ONE_H200 | {"DEVTOOLS": 1}, 0)]
)
def test_only_the_new_gauge_tells_devtools_from_cc(config_for, on_host, machine, confidential):
    from vllm_cc.engine.metrics.hosts import collect_hosts
    from vllm_cc.engine.startup import config, preflight

    on_host(machine | {"PERSISTENT": 0})
    wrapper = SimpleNamespace(vllm_config=config_for("--cc-aware"), worker=mock.Mock(local_rank=0))
    plan = config.plan_of(wrapper.vllm_config)
    host = preflight.await_worker_host(config.read_at_start(), wrapper, plan, "it")
    shown = {s.name: s.value for f in collect_hosts({("0", "0"): host}) for s in f.samples}
    assert (shown["vllm_cc:cc_enabled"], shown["vllm_cc:gpu_confidential"]) == (1, confidential)
    assert any("Persistence mode is off" in warning for warning in host["warnings"])


@pytest.mark.parametrize(
    ("flags", "timer", "tunes"),
    [
        ([], "", False),
        ([], "cuda_event", False),
        ([], "globaltimer", True),
        (["--enable-flashinfer-autotune"], "", True),
        (["--kernel-config", '{"enable_flashinfer_autotune": true}'], "", True),
    ],
)
def test_flashinfer_tunes_only_if_asked_or_with_its_safe_clock(
    config_for, own_environ, flags, timer, tunes
):
    own_environ["FLASHINFER_AUTOTUNE_TIMER"] = timer
    assert config_for("--cc-mode", "on", *flags).kernel_config.enable_flashinfer_autotune is tunes


def test_only_what_changes_compiled_code_is_in_the_cache_key(config_for, own_environ, monkeypatch):
    from vllm import envs
    from vllm.compilation.caching import compute_env_and_config_hashes

    from vllm_cc.engine.startup import cache_key

    def key(*flags):
        return compute_env_and_config_hashes(config_for("--cc-mode", "on", *flags))[:2]

    cache_key.install()
    plain = key()
    monkeypatch.setitem(envs.environment_variables, "VLLM_CC_READY_TIMEOUT", lambda: "9")
    assert key("--cc-drain-timeout", "7", "--cc-variant", "no-pool-loader") == plain
    assert key("--additional-config", '{"mine": 1}') != plain
    assert key("-cc.pass_config.fuse_norm_quant=true") != key(
        "-cc.pass_config.fuse_norm_quant=false"
    )


def test_many_workers_without_cc_get_one_line_and_no_change(
    config_for, on_host, own_environ, logged
):
    on_host(PLAIN_H200 | {"GPUS": 2})
    config = config_for("--cc-aware", "-tp", "2")
    with pytest.raises(DeviceReachedError):
        start_worker(config, 1)
    assert len(logged) == 1 and config.additional_config == {}
    assert not set(FAST_PATHS) & own_environ.keys()


@pytest.mark.parametrize("machine", [ONE_H200, PLAIN_H200])
def test_further_api_servers_get_the_flags_and_repeat_nothing(
    parser, on_host, logged, seeded_model, machine
):
    from vllm import EngineArgs

    on_host(machine)
    args = parser.parse_args(["serve", str(seeded_model()), "--cc-aware"])
    args.model = str(seeded_model())
    parents = EngineArgs.from_cli_args(args).create_engine_config()
    # A new process runs vLLM's own function, which only then loads the plugins.
    child = inspect.unwrap(EngineArgs.from_cli_args)(EngineArgs, args)
    child._api_process_count, child._api_process_rank = 2, 1
    assert child.create_engine_config().additional_config == parents.additional_config
    assert len(logged) == (machine is PLAIN_H200)


@pytest.mark.slow
def test_our_series_are_served_by_one_of_several_api_servers(own_environ, tmp_path):
    from fastapi import FastAPI
    from fastapi.testclient import TestClient

    from vllm_cc.engine import metrics, seams

    own_environ["PROMETHEUS_MULTIPROC_DIR"] = str(tmp_path)
    metrics.install()
    seams.METRICS_ROUTE.get()(app := FastAPI())
    app.state.engine_client = None
    assert "# TYPE vllm_cc:fabric_info gauge" in TestClient(app).get("/metrics").text


def test_a_worker_of_another_version_does_not_even_read_the_plan(config_for):
    from vllm_cc.engine.startup.config import PLAN_KEY

    config = config_for("--cc-mode", "on")
    config.additional_config[PLAN_KEY] |= {"version": "9.0", "a_new_field": 1}
    with pytest.raises(CcError, match=r"rank 1 has vllm-cc .*, and the engine has 9\.0"):
        start_worker(config, 1)


def test_under_nvlink_encryption_the_fast_paths_are_stocks(
    config_for, on_host, own_environ, monkeypatch
):
    from vllm.platforms import current_platform

    monkeypatch.setattr(type(current_platform), "use_custom_allreduce", lambda _: True)
    on_host(b300s(4))
    config = config_for("--cc-aware", "-tp", "2", "-pp", "2")
    assert not config.parallel_config.disable_custom_all_reduce
    assert not {"VLLM_ALLREDUCE_USE_FLASHINFER", "VLLM_PP_TRANSPORT"} & own_environ.keys()


def test_under_protected_pcie_several_gpus_take_nccl(config_for, on_host, own_environ):
    from vllm import envs

    on_host(PPCIE_H200S)
    config = config_for("--cc-aware", "-tp", "2", "-pp", "2")
    assert envs.VLLM_PP_TRANSPORT == "nccl"
    assert config.compilation_config.pass_config.fuse_allreduce_rms is False
    assert [own_environ[name] for name in FAST_PATHS] == ["0", "0"]
    assert "Protected PCIe" in decisions(config)["custom all-reduce"].reason


@pytest.mark.parametrize("source", ["flag", "old flag", "file", "variable", None])
def test_custom_all_reduce_comes_back_on_the_users_word(
    config_for, own_environ, tmp_path, monkeypatch, source
):
    from vllm.platforms import current_platform

    # vLLM turns it off on a CPU, whatever the arguments say.
    monkeypatch.setattr(type(current_platform), "use_custom_allreduce", lambda _: True)
    (tmp_path / "c.yaml").write_text("disable_custom_all_reduce: false")
    own_environ["VLLM_CC_CUSTOM_ALL_REDUCE"] = "yes" * (source == "variable")
    flags = {
        "flag": ["--enable-custom-all-reduce"],
        "old flag": ["--no-disable-custom-all-reduce"],
        "file": ["--config", f"{tmp_path}/c.yaml"],
    }
    config = config_for("--cc-mode", "on", "-tp", "2", *flags.get(source, []))
    assert config.parallel_config.disable_custom_all_reduce == (source is None)
    assert ("you set it" in decisions(config)["custom all-reduce"].reason) == (source is not None)


def test_that_flag_changes_nothing_when_we_are_not_asked_for(config_for):
    assert config_for("--no-disable-custom-all-reduce").additional_config == {}


def test_the_other_fast_paths_come_back_too(config_for, own_environ):
    own_environ.update(dict.fromkeys(FAST_PATHS, "true"))
    fusion = '{"pass_config": {"fuse_allreduce_rms": true}}'
    config = config_for("--cc-mode", "on", "-tp", "2", "--compilation-config", fusion)
    assert config.compilation_config.pass_config.fuse_allreduce_rms
    assert [own_environ[name] for name in FAST_PATHS] == ["1", "1"]
    for setting in (*FAST_PATHS, "fuse_allreduce_rms"):
        assert "you set it" in decisions(config)[setting].reason


@pytest.mark.parametrize("flags", [["--enforce-eager"], ["--cpu-offload-gb", "1"]])
def test_a_costly_setting_is_warned_of(config_for, logged, flags):
    config_for("--cc-mode", "on", *flags)
    [line] = logged
    assert line.startswith(flags[0])


def test_a_feature_that_cannot_work_is_refused_only_under_the_plan(config_for):
    with pytest.raises(CcError, match=r"--offload-group-size: .* Use --cpu-offload-gb"):
        config_for("--cc-mode", "on", "--offload-group-size", "2")
    assert config_for("--cc-aware", "--offload-group-size", "2").additional_config == {}
