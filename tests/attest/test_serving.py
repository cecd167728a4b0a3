"""Real servers on the CPU preview, in a stand-in VM."""

import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
from cryptography.hazmat.primitives.serialization import Encoding

from benchmarks.pacer.process import PacerProcess, make_certificate
from tests.attest import stand_in
from tests.attest.vm import failures, flipped, nvml_of, outcomes, running_vm
from tests.servers import API_KEY, START_TIMEOUT_S, importing_from, launch, serving
from vllm_cc.attest import form
from vllm_cc.attest.digests import folder_digests
from vllm_cc.attest.fetch import check_server
from vllm_cc.errors import CcError

pytestmark = pytest.mark.heavy
SMALL = ["--max-model-len", "128", "--served-model-name", "tiny"]
# A Python 3.12 that has nearai-inference-sdk.
NEAR_PYTHON = os.getenv("ATTEST_NEAR_PYTHON")


@pytest.fixture(scope="module")
def attesting(tmp_path_factory, seeded_model):
    folder, model = tmp_path_factory.mktemp("attesting"), seeded_model()
    certificate, key = make_certificate(folder)
    with running_vm() as vm:
        flags = ["--cc-aware", "--cc-attest", "--cc-attest-source", str(vm.path), *SMALL]
        flags += ["--cc-attest-tls-cert", str(certificate), "--api-key", API_KEY]
        flags += ["--hf-token", "hf_hush"]
        # As in our image, which does not have the `attest` extra.
        (folder / "sitecustomize.py").write_text("import sys; sys.modules['dcap_qvl'] = None")
        with (
            serving(folder, *flags, model=model, **importing_from(folder), **nvml_of(vm)) as server,
            PacerProcess(server.url, "--tls-cert", certificate, "--tls-key", key) as pacer,
            httpx.Client(base_url=server.url, trust_env=False, timeout=120) as client,
        ):
            client.headers["Authorization"] = f"Bearer {API_KEY}"
            yield SimpleNamespace(**locals())


def check(url, **options):
    return check_server(url, **{"api_key": API_KEY, "trust": stand_in.trust()} | options)


def with_one_weight_changed(model, folder):
    shutil.copytree(model, folder)
    content = (folder / "model.safetensors").read_bytes()
    (folder / "model.safetensors").write_bytes(flipped(content, len(content) * 4))
    return folder


def test_it_passes_through_the_pacer_with_the_folders_digests(attesting, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(attesting.certificate))
    expected = folder_digests(attesting.model) | {"gpus": 2, "gpu_mode": "Protected PCIe"}
    verdict = check(attesting.pacer.url + "/v1", expected=expected)
    assert verdict.ok, verdict.failures
    for name in (*expected, "tls key", "nonce", "manifest", "settings.logs_requests"):
        assert outcomes(verdict)[name] == "passed"
    assert None not in expected.values() and verdict.facts["plan"]["mode"] == "ppcie"
    assert [gpu["fabric"]["health"] for gpu in verdict.facts["nodes"][0]["gpus"]] == ["healthy"] * 2
    assert "copied and hashed" in attesting.server.output()


def test_one_changed_weight_is_refused(attesting, tmp_path):
    expected = folder_digests(with_one_weight_changed(attesting.model, tmp_path / "changed"))
    assert list(failures(check(attesting.server.url, expected=expected))) == ["weights"]


def test_a_proxy_with_another_tls_key_is_refused(attesting, tmp_path, monkeypatch):
    certificate, key = make_certificate(tmp_path)
    with PacerProcess(attesting.server.url, "--tls-cert", certificate, "--tls-key", key) as other:
        with pytest.raises(CcError, match="API key was not sent"):
            check(other.url)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert list(failures(check(other.url))) == ["tls key"]


def test_the_command_refuses_the_test_roots(attesting):
    (collateral := attesting.folder / "collateral.json").write_bytes(stand_in.collateral())
    command = [sys.executable, "-m", "vllm_cc", "attest", attesting.server.url]
    command += ["--api-key", API_KEY, "--collateral", collateral]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "root is not Intel's" in done.stdout, done.stderr


def test_the_manifest_is_canonical_and_holds_no_secret(attesting):
    text = attesting.client.get(form.MANIFEST_PATH).text
    assert text == form.canonical(json.loads(text))
    assert text == attesting.client.get(form.REPORT_PATH).json()["manifest"]
    assert [word for word in (API_KEY, "hf_hush", str(attesting.model)) if word in text] == []


def test_bad_requests_and_failing_hardware_get_errors(attesting):
    get = attesting.client.get
    for query in ({"nonce": "12"}, {"nonce": "x" * 64}, {"signing_algo": "ecdsa"}):
        assert get(form.REPORT_PATH, params=query).status_code == 400
    assert get(form.REPORT_PATH, headers={"Authorization": ""}).status_code == 401
    attesting.vm.status = 500
    try:
        assert get(form.REPORT_PATH).status_code == 503
    finally:
        attesting.vm.status = 200


def test_it_serves_while_quotes_hang_and_turns_a_flood_away(attesting):
    client, body = attesting.client, {"prompt": [5, 6], "max_tokens": 1, "model": "tiny"}
    client.post("/v1/completions", json=body)  # The first is slow.
    attesting.vm.is_answering.clear()
    with ThreadPoolExecutor(9) as threads:
        asked = [threads.submit(client.get, form.REPORT_PATH) for _ in range(9)]
        try:
            assert next(as_completed(asked)).result().status_code == 429
            assert client.post("/v1/completions", json=body).status_code == 200
        finally:
            attesting.vm.is_answering.set()
    assert sorted(each.result().status_code for each in asked) == [200] * 8 + [429]


@pytest.mark.skipif(not NEAR_PYTHON, reason="ATTEST_NEAR_PYTHON names no Python with their SDK")
def test_near_ais_client_accepts_the_report(attesting):
    root = stand_in.INTEL.certificate.public_bytes(Encoding.DER).hex()
    command = [NEAR_PYTHON, Path(__file__).with_name("near_client.py")]
    command += [attesting.server.url + "/v1", API_KEY, stand_in.collateral(), root]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {"gpus": 2, "model": "tiny", "tcb": "UpToDate"}


@pytest.mark.slow
def test_two_engines_and_two_api_servers_with_their_own_tls(tmp_path, seeded_model):
    changed = with_one_weight_changed(seeded_model(), tmp_path / "changed")
    certificate, key = make_certificate(tmp_path)
    flags = ["--data-parallel-size", "2", "--api-server-count", "2", "--enable-log-requests"]
    flags += ["--ssl-certfile", str(certificate), "--ssl-keyfile", str(key), *SMALL]
    with running_vm() as vm:
        asking = {"VLLM_CC_ATTEST": "1", "VLLM_CC_ATTEST_SOURCE": str(vm.path)}
        server = launch(tmp_path, *flags, model=changed, **asking, **nvml_of(vm))
        server.is_healthy = lambda: server.output().count("Application startup complete") == 2
        try:
            server.wait_until_healthy(time.monotonic() + START_TIMEOUT_S)
            url, expected = server.url.replace("http", "https"), folder_digests(seeded_model())
            with ThreadPoolExecutor(6) as threads:
                asked = [
                    threads.submit(check, url, api_key=None, expected=expected) for _ in range(18)
                ]
        finally:
            server.stop()
    verdicts = [each.result() for each in asked]
    assert len({verdict.facts["signing_address"] for verdict in verdicts}) == 2
    for verdict in verdicts:
        assert list(failures(verdict)) == ["settings.logs_requests", "weights"]
        assert verdict.facts["weights"] == folder_digests(changed)["weights"]
        assert [worker["engine"] for worker in verdict.facts["workers"]] == [0, 1]


@pytest.mark.slow
def test_the_manifest_alone_needs_no_hardware_and_covers_two_ranks(tmp_path, seeded_model):
    (tmp_path / "serve.yaml").write_text("cc-attest: manifest\ntensor-parallel-size: 2\n")
    model = seeded_model("tiny-moe")
    flags = ["--config", "serve.yaml", "--enable-expert-parallel", "--enable-ep-weight-filter"]
    with serving(tmp_path, *flags, *SMALL, model=model) as server:
        manifest = httpx.get(server.url + form.MANIFEST_PATH, trust_env=False, timeout=120).json()
        assert httpx.get(server.url + form.REPORT_PATH, trust_env=False).status_code == 404
    assert folder_digests(model).items() <= manifest["digests"].items()
    assert [worker["rank"] for worker in manifest["workers"]] == [0, 1]


@pytest.mark.slow
def test_start_up_refuses_where_the_gpus_give_no_evidence(tmp_path, seeded_model):
    with running_vm() as vm, pytest.raises(CcError, match="NVML gave no GPU evidence"):
        flags, variables = ["--cc-attest", "--cc-attest-source", str(vm.path)], nvml_of(vm)
        vm.gpus.clear()
        with serving(tmp_path, *flags, *SMALL, model=seeded_model(), **variables):
            pass
