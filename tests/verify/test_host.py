"""What verify checks before it starts a server. The probe runs on the stand-in driver."""

import json
import sys

import pytest

from tests.bridge.emulator.harness import run_on_stand_in, write_profile
from tests.conftest import has_gpu
from vllm_cc.errors import CcError
from vllm_cc.verify.host import require_download, run_probe

PROGRAM = """
import json, pathlib, sys
from vllm_cc.verify import host, privacy
print(json.dumps(privacy.scrub(host.run_probe(sys.argv[1], pathlib.Path(sys.argv[2]), 300), [])))
"""


@pytest.mark.heavy
def test_the_profile_of_an_emulated_bridge_reaches_the_report(tmp_path):
    profile = write_profile(tmp_path, max_contexts=2)
    result = run_on_stand_in(sys.executable, "-c", PROGRAM, profile, tmp_path)
    found = json.loads(result.stdout)
    assert "emulating test" in found["description"] and str(tmp_path) not in result.stdout
    assert found["measurements"]["measured_context_limit"] == 2


@pytest.mark.skipif(has_gpu(), reason="expects the probe to find no GPU")
def test_an_older_profile_is_not_taken_for_a_failed_probes(tmp_path):
    (tmp_path / "probe.toml").write_text('name = "old"')
    with pytest.raises(CcError, match="saved no profile"):
        run_probe(None, tmp_path, 300)


@pytest.mark.parametrize("absent", ["nobody/no-such-model", "models/of/ours"])
def test_a_model_that_is_not_downloaded_is_named_before_a_server_starts(
    absent, tmp_path, monkeypatch
):
    from huggingface_hub import constants

    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    for present in (str(tmp_path), "s3://bucket/model"):
        require_download({"model": present})
    with pytest.raises(CcError, match=f"{absent} is neither a folder nor a downloaded model"):
        require_download({"model": absent})
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    require_download({"model": absent})
