"""The results file that every benchmark writes, and the docs are generated from."""

import json
import os
import platform
import shlex
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from vllm_cc.errors import CcError

FORMAT_VERSION = 1
RESULTS_DIR = Path(__file__).parent / "results"


def write_results(
    path: Path, headline: dict[str, Any], hardware: dict[str, Any] | None = None, **body: Any
) -> None:
    """Replace `path` in one step, so that an interrupted run leaves its last whole file."""
    document = {
        "format_version": FORMAT_VERSION,
        "command": command_line(),
        "hardware": {"cpu": _cpu_model(), "cores": len(os.sched_getaffinity(0))} | (hardware or {}),
        "versions": _versions(),
        "headline": headline,
        **body,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps(document, indent=1) + "\n")
    draft.replace(path)


def read_results(path: Path) -> dict[str, Any]:
    try:
        document: dict[str, Any] = json.loads(path.read_text())
        version = document.get("format_version")
    except (OSError, ValueError, AttributeError) as error:
        raise CcError(f"cannot read the results file {path}: {error}") from None
    if version != FORMAT_VERSION:
        raise CcError(f"{path} has format version {version}; this release reads {FORMAT_VERSION}")
    return document


def command_line() -> str:
    """The command line, without the folders of the machine that ran it."""
    words = [Path(word).name if word.startswith("/") else word for word in sys.argv[1:]]
    return shlex.join(["python", "-m", f"benchmarks.{Path(sys.argv[0]).stem}", *words])


def _cpu_model() -> str:
    for line in Path("/proc/cpuinfo").read_text().splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.machine()


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in ("vllm-cc", "vllm", "torch", "triton"):
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return versions
