"""From --cc-cache to vLLM's config, its variables and its compile cache's key."""

import json
import os
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest

from tests.conftest import has_gpu
from tests.engine.test_preflight import config_for  # noqa: F401
from vllm_cc.engine.bundle import caches, facts
from vllm_cc.engine.bundle.archive import write_bundle
from vllm_cc.engine.bundle.folder import Folder
from vllm_cc.engine.bundle.options import WORKER_KEY
from vllm_cc.errors import CcError
from vllm_cc.host.preflight import read_at_start

pytestmark = pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview")
ON = ("--cc-mode", "on")


@pytest.fixture
def make(config_for, monkeypatch, tmp_path):  # noqa: F811
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return config_for


@pytest.fixture
def bundle(make, tmp_path):
    made_for = facts.of_host(read_at_start()) | facts.of_model(make().model_config)
    folder = Folder()
    (file := folder.path / "inductor/code.so").parent.mkdir()
    file.touch()
    path = tmp_path / "my cache.bundle"
    digest = write_bundle(path, folder.path, [file], made_for)
    folder.remove()
    return SimpleNamespace(path=str(path), digest=digest, file=file, folder=folder.path)


@pytest.mark.parametrize("way", ["flag", "variable", "file"])
def test_each_way_of_asking_points_the_libraries_at_the_bundle(make, bundle, tmp_path, way):
    import triton
    from torch._inductor.runtime.cache_dir_utils import cache_dir
    from vllm import envs

    flags = ["--cc_cache", bundle.path, f"--cc-cache-digest={bundle.digest}"]
    if way == "variable":
        os.environ.update(VLLM_CC_CACHE=bundle.path, VLLM_CC_CACHE_DIGEST=bundle.digest)
        flags = []
    elif way == "file":
        text = f"cc-cache: {bundle.path}\ncc_cache_digest: {bundle.digest}\n"
        (tmp_path / "serve.yaml").write_text(text)
        flags = ["--config", str(tmp_path / "serve.yaml")]
    os.environ["TRITON_CACHE_DIR"] = str(tmp_path / "unchecked")
    assert make("--cc-aware", *flags).additional_config[WORKER_KEY]["digest"] == bundle.digest
    assert bundle.file.exists()
    for folder in (envs.VLLM_CACHE_ROOT, triton.knobs.cache.dir, cache_dir()):
        assert Path(folder).parent == bundle.folder


def test_another_model_starts_without_the_compiled_one(make, bundle):
    make(*ON, "--cc-cache", bundle.path, "--hf-overrides", '{"rms_norm_eps": 0.1}')
    assert bundle.folder.exists() and not bundle.file.exists()


@pytest.mark.parametrize(("flags", "is_warned"), [(("--cc-aware",), True), (ON, False)])
def test_without_a_plan_the_log_says_how_to_get_one(make, bundle, monkeypatch, flags, is_warned):
    monkeypatch.setattr("vllm_cc.engine.bundle.frontend.logger", logger := mock.Mock())
    make(*flags, "--cc-cache", bundle.path)
    assert ("add --cc-mode on" in str(logger.warning.call_args)) == is_warned


def test_stock_opens_no_bundle(make, own_environ):
    own_environ.update(VLLM_CC_AWARE="1", VLLM_CC_CACHE="/absent")
    assert make("--no-cc-aware").additional_config == {}
    with pytest.raises(CcError, match="cannot read the bundle /absent"):
        make()


def test_near_misses_are_refused_and_other_plugins_settings_are_not(make, own_environ):
    assert make("--additional-config", '{"cache": 1}').additional_config == {"cache": 1}
    with pytest.raises(CcError, match="Write vllm-cc's settings as"):
        make("--additional-config", '{"cc_cache": "b"}')
    own_environ.update(CCACHE_DIR="/c", VLLM_CACHE_ROOT=os.path.expanduser("~/.cache/vllm"))
    make()
    own_environ["VLLM_CC_CACHE_DIR"] = "/b"
    with pytest.raises(CcError, match="Did you mean VLLM_CC_CACHE"):
        make()


def test_the_key_is_the_same_when_warming_and_when_serving(make, bundle, own_environ, monkeypatch):
    from vllm import envs

    from vllm_cc.engine.bundle.worker import key_of
    from vllm_cc.engine.startup import cache_key

    cache_key.install()
    warming = key_of(make(*ON, "--load-format", "dummy", "--enable-flashinfer-autotune"))
    own_environ.update(VLLM_ALLREDUCE_USE_SYMM_MEM="0", VLLM_ENGINE_READY_TIMEOUT_S="3600")
    monkeypatch.setitem(envs.environment_variables, "VLLM_CC_CACHE", lambda: bundle.path)
    config = make(*ON, "--cc-cache", bundle.path, "--served-model-name", "other")
    config.additional_config |= {"vllm_cc_attest": True, "vllm_cc_log_requests": True}
    assert key_of(config) == warming
    shorter = key_of(make(*ON, "--max-model-len", "64"))
    assert "model.max_model_len" in dict(shorter.items() - warming.items())


def test_a_worker_that_inherited_nothing_opens_the_same_bundle_or_none(make, bundle, own_environ):
    from vllm_cc.engine.bundle.worker import folder_here

    config = make(*ON, "--cc-cache", bundle.path)
    note = config.additional_config[WORKER_KEY]
    assert folder_here(note, config) == bundle.folder
    del own_environ["TRITON_CACHE_DIR"]
    with pytest.raises(CcError, match="pins"):
        folder_here(note | {"digest": "blake3:" + "0" * 64}, config)
    own = folder_here(note, config)
    assert own != bundle.folder and (own / "inductor/code.so").exists()
    assert caches.variables(own).items() <= own_environ.items()


@pytest.mark.parametrize("offline", [None, "1"])
def test_warming_is_offline_only_if_serving_would_be(own_environ, tmp_path, offline):
    from vllm_cc.commands.warm import server_environment

    own_environ.pop("HF_HUB_OFFLINE", None)
    own_environ.update({"HF_HUB_OFFLINE": offline} if offline else {})
    assert server_environment(tmp_path).get("HF_HUB_OFFLINE") == offline


@pytest.mark.parametrize(("flags", "is_kept"), [((), True), (("--data-parallel-size", "2"), False)])
def test_only_a_lone_engine_keeps_its_head_start(
    make, bundle, own_environ, monkeypatch, flags, is_kept
):
    from vllm_cc.engine.bundle import head_start

    monkeypatch.setattr(head_start, "_begun", [early := mock.Mock()])
    own_environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
    make(*ON, "--cc-cache", bundle.path, *flags)
    assert early.dismiss.called != is_kept


def test_a_ranks_tuning_is_loaded_although_the_plan_tunes_nothing(make, tmp_path, monkeypatch):
    from flashinfer.autotuner import AutoTuner

    from vllm_cc.engine.bundle import seams
    from vllm_cc.engine.bundle.worker import load_tuning, logger

    (file := tmp_path / "tuning/rank0.json").parent.mkdir()
    file.write_text(json.dumps({"('gemm', 'Runner', ((8, 8),))": ["Runner", 7]}))
    monkeypatch.setattr(AutoTuner, "_instance", None)
    monkeypatch.setattr(seams.USES_STORE.owner, seams.USES_STORE.name, lambda runner: False)
    monkeypatch.setattr(seams.TUNING_FILE.owner, seams.TUNING_FILE.name, lambda runner: file)
    monkeypatch.setattr(logger, "warning", warn := mock.Mock())
    worker = SimpleNamespace(vllm_config=make(*ON), model_runner=None)
    warn.reset_mock()
    assert load_tuning(worker, tmp_path)
    assert list(AutoTuner.get()._file_configs.values()) == [("Runner", 7)] and not warn.called
    file.rename(file.with_name("for other settings.json"))
    assert not load_tuning(worker, tmp_path)
    assert "untuned kernels" in warn.call_args.args[0]


def test_nodes_must_agree_on_the_bundle_in_the_manifest(vllm_loaded):
    from vllm_cc.engine.attest.manifest import agreed_cache

    assert agreed_cache([{"cache": "a"}] * 2) == "a" and agreed_cache([{"cache": None}]) is None
    with pytest.raises(CcError, match="same --cc-cache"):
        agreed_cache([{"cache": "a"}, {"cache": None}])
