"""Fetches a vLLM release from the package index that uv is configured with."""

import hashlib
import re
import subprocess
import sys
import tomllib
import urllib.request
from pathlib import Path

from vllm_cc.errors import CcError

_TIMEOUT_S = 180


def fetch_sdist(version: str, folder: Path) -> Path:
    """`pip download` would run the sdist's setup.py, which needs torch and a CUDA toolkit."""
    lock = _uv_pip(version, "compile", "--format", "pylock.toml", "-")
    sdist = tomllib.loads(lock)["packages"][0].get("sdist", {})
    if "url" not in sdist:
        raise CcError(f"the index has no sdist of vLLM {version}. Name a checkout with --from.")
    with urllib.request.urlopen(sdist["url"], timeout=_TIMEOUT_S) as response:
        content = response.read()
    if hashlib.sha256(content).hexdigest() != sdist["hashes"].get("sha256"):
        raise CcError(f"the sdist of vLLM {version} does not match the index's SHA-256")
    file = folder / f"vllm-{version}.tar.gz"
    file.write_bytes(content)
    return file


def unpack_wheel(version: str, folder: Path) -> None:
    _uv_pip(version, "install", "--no-build", "--target", str(folder), "-r", "-")


def _uv_pip(version: str, command: str, *arguments: str) -> str:
    if not re.fullmatch(r"\d[\w.+]*", version):
        raise CcError(f"{version!r} is not a version, such as 0.35.0")
    options = ["--quiet", "--no-deps", "--python", sys.executable]
    done = subprocess.run(
        [sys.executable, "-m", "uv", "pip", command, *options, *arguments],
        input=f"vllm=={version}",
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise CcError(f"uv could not fetch vLLM {version}:\n{done.stderr.strip()}")
    return done.stdout
