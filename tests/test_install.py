"""The package as users get it, serving from outside the checkout."""

import json
import os
import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

from tests.sandbox import confined

ROOT = Path(__file__).parents[1]
UV = shutil.which("uv", path=Path(sys.executable).parent)
pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="installs from git")


def run(*command, **options):
    return subprocess.run(command, check=True, capture_output=True, text=True, **options).stdout


@pytest.fixture
def environment(tmp_path):
    """A new environment that sees this one's vLLM, but not its editable vllm-cc."""
    borrowed = tmp_path / "borrowed"
    borrowed.mkdir()
    for entry in Path(site.getsitepackages()[0]).iterdir():
        if "vllm_cc" not in entry.name:
            (borrowed / entry.name).symlink_to(entry)
    venv.create(tmp_path / "env", symlinks=True)
    [packages] = (tmp_path / "env").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(f"{borrowed}\n")
    return tmp_path / "env/bin"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_the_wheel_installs_offline_and_verifies_in_a_locked_down_container(
    environment, tmp_path, seeded_model
):
    """A user with no name or capabilities, a read-only root, no network and no compiler."""
    python, model = environment / "python", seeded_model()
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", f"git+file://{ROOT}", cwd=tmp_path)
    [wheel] = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", "--no-index", "--no-deps", wheel, cwd=tmp_path)
    location = run(python, "-c", "import vllm_cc; print(vllm_cc.__file__)", cwd=tmp_path)
    assert location.startswith(str(tmp_path / "env"))

    (environment / "lscpu").symlink_to(shutil.which("lscpu"))  # vLLM's CPU worker runs it.
    variables = ["HOME=/tmp", "USER=vllm", f"PATH={environment}", "OMP_NUM_THREADS=1"]
    command = ["env", "-i", *variables, "VLLM_CC_CPU=1", "VLLM_API_KEY=hush-4417", "vllm-cc"]
    command += ["verify", "--json", "--untrained", "-o", "/tmp/report.json", "--", model]
    command += ["--kv-cache-memory-bytes", "64M"]
    run("chmod", "-R", "a+rX", tmp_path, model)
    command = confined(command, [sys.base_prefix, sys.prefix, tmp_path, model])
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["verdict"] == "pass" and report["doctor"]["can_serve"]
    assert report["answers"]["cc_aware"]["tokens_compared"] > 0
    [speed] = report["speed"]
    assert speed["vs_stock"] > 0 < speed["cc_aware"]["own_downloads_per_step"][0]
    assert all(server["start_s"] > 0 for server in report["servers"])


@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler"])
def test_a_wheel_is_whole_with_or_without_a_compiler(tmp_path, monkeypatch, compiler):
    """Built from the sdist, so that a file missing from that shows too."""
    monkeypatch.setenv("CC", compiler)
    run("git", "clone", "-q", ROOT, tmp_path / "source")
    run(UV, "build", "-q", "--python", sys.executable, "--out-dir", tmp_path, tmp_path / "source")
    [wheel] = tmp_path.glob("*.whl")
    packed = set(zipfile.ZipFile(wheel).namelist())
    assert set(run("git", "ls-files", "vllm_cc", cwd=tmp_path / "source").split()) <= packed
    assert ("vllm_cc/_native/emulator/libcuda.so.1" in packed) == (compiler == "cc")
