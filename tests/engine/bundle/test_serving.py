"""A bundle from `vllm-cc warm`, in real servers on the CPU preview."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.sandbox import confined
from tests.servers import preview_environment, serving
from vllm_cc.engine.bundle.archive import read_bundle

pytestmark = [pytest.mark.heavy, pytest.mark.slow]
ROOT = Path(__file__).parents[3]
FLAGS = ["--max-model-len", "128", "--tensor-parallel-size", "2", "--served-model-name", "tiny"]
# So that the C++ compiler's work fits the sandbox's /tmp.
SMALL = {"TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS": "0"}
QUESTION = {"model": "tiny", "prompt": [5, 6, 7], "max_tokens": 8, "temperature": 0, "logprobs": 1}
SERVE_ONCE = """
import json, os, sys, time, httpx
from pathlib import Path
from vllm_cc.attest.form import MANIFEST_PATH
from vllm_cc.harness.server import VLLM_MODULE, Server
question, *flags = sys.argv[1:]
command = lambda listen: [sys.executable, "-m", VLLM_MODULE, "serve", *flags, *listen]
server = Server(command, os.environ, Path("/tmp/server.log"))
server.wait_until_healthy(time.monotonic() + 400)
answer = httpx.post(server.url + "/v1/completions", json=json.loads(question), timeout=120).json()
manifest = httpx.get(server.url + MANIFEST_PATH, timeout=120).json()
sockets = [c.laddr.port for p in server.family()[1:] for c in p.net_connections()]
server.stop(60)
print(json.dumps({
    "choice": answer["choices"][0], "manifest": manifest, "log": server.output(),
    "status": server.process.returncode, "killed": server.was_killed(),
    "engine_holds_port": int(server.url.rpartition(":")[2]) in sockets,
    "left": list(map(str, Path("/tmp").glob("vllm-cc-cache-*"))),
}))
"""


@pytest.fixture(scope="module")
def warmed(tmp_path_factory, seeded_model):
    path = tmp_path_factory.mktemp("warmed") / "cache.bundle"
    command = [sys.executable, "-m", "vllm_cc", "warm", "--output", path, "--", "vllm", "serve"]
    command += [seeded_model(), *FLAGS, "--load-format", "dummy", "--api-key", "hush"]
    done = subprocess.run(command, env=preview_environment(**SMALL), capture_output=True, text=True)
    assert done.returncode == 0 and "Left out" not in done.stderr, done.stderr
    return read_bundle(path, done.stdout.strip())


def test_two_ranks_start_from_it_locked_down_and_say_what_they_say_without(
    warmed, seeded_model, tmp_path, monkeypatch
):
    if os.geteuid() != 0:
        pytest.skip("only root can become another user")
    monkeypatch.setenv("SANDBOX_SHM_SIZE", "2g")  # For the ranks' queues.
    model = seeded_model()
    subprocess.run(["chmod", "-R", "a+rX", model, warmed.path.parent], check=True)
    variables = ["HOME=/tmp", f"PATH={os.environ['PATH']}", "OMP_NUM_THREADS=1", "VLLM_CC_CPU=1"]
    variables += map("=".join, SMALL.items())
    flags = [model, *FLAGS, "--cc-mode=on", "--cc-attest=manifest", "--cc-cache", warmed.path]
    command = ["env", "-i", *variables, "VLLM_HOST_IP=127.0.0.1", sys.executable, "-c", SERVE_ONCE]
    command += [json.dumps(QUESTION), *flags, "--cc-cache-digest", warmed.digest]
    readable = [sys.base_prefix, ROOT, model, warmed.path.parent]
    readable += [] if Path(sys.prefix).is_relative_to(ROOT) else [sys.prefix]
    done = subprocess.run(confined(command, readable), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    log, manifest = seen.pop("log"), seen.pop("manifest")
    assert manifest["digests"]["cache"] == warmed.digest and len(manifest["workers"]) == 2
    assert "beyond the bundle: nothing" in log and not re.search(
        "made (for|with)|afresh|vLLM again", log
    )
    # With two ranks, even the preview has torch.compile build a few functions.
    held = "\n".join(entry.path for entry in warmed.index.files)
    assert re.search(r"(?m)^inductor/.*\.so$", held) and "vllm/modelinfos/" in held

    with serving(tmp_path, *FLAGS, "--cc-mode=on", model=model) as plain:
        url = plain.url + "/v1/completions"
        choice = httpx.post(url, json=QUESTION, timeout=120, trust_env=False).json()["choices"][0]
    ending = {"status": 0, "killed": False, "engine_holds_port": False, "left": []}
    assert seen == {"choice": choice, **ending}


def test_other_settings_are_named_and_several_api_servers_share_one_folder(
    warmed, seeded_model, tmp_path
):
    flags = ["--cc-mode=on", "--max-model-len", "64", "--api-server-count", "2"]
    with serving(tmp_path, *flags, model=seeded_model(), VLLM_CC_CACHE=str(warmed.path)) as server:
        phases = {s.labels["phase"] for s in server.metrics() if s.name.endswith("startup_seconds")}
        log = server.output()
    assert {"imports", "bundle", "weights"} <= phases
    assert log.count("Starting from the bundle") == 1
    assert re.search("other settings.*model.max_model_len.*parallel.tensor_parallel_size", log)
