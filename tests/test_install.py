"""The package as users get it, serving from outside the checkout."""

import shutil
import site
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import openai
import pytest

from tests.servers import serving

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


def test_installed_from_git_it_serves(environment, tmp_path, seeded_model):
    python = environment / "python"
    run(python, "-m", "pip", "install", "--no-deps", f"git+file://{ROOT}", cwd=tmp_path)
    location = run(python, "-c", "import vllm_cc; print(vllm_cc.__file__)", cwd=tmp_path)
    assert location.startswith(str(tmp_path / "env"))
    vllm = (python, "-m", "vllm.entrypoints.cli.main")
    with serving(
        tmp_path, "--cc-aware", "--cc-mode", "on", model=seeded_model(), vllm=vllm
    ) as server:
        client = openai.OpenAI(base_url=server.url + "/v1", api_key="none")
        reply = client.completions.create(model=server.model, prompt=[5, 6, 7], max_tokens=3)
        assert reply.usage.completion_tokens == 3
        assert any(sample.name == "vllm_cc:info" for sample in server.metrics())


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
