"""What `doctor` and `probe` say of this machine."""

import json
import os
import subprocess
import sys
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_cc.engine.rehearsal.launch import plan_here
from vllm_cc.errors import CcError
from vllm_cc.harness.arms import GOLD, Arm
from vllm_cc.harness.children import Child
from vllm_cc.harness.machine import on_cpu_preview
from vllm_cc.host.findings import errors_in
from vllm_cc.host.persistence import read_with_care
from vllm_cc.host.report import as_data, examine
from vllm_cc.policy import forecast


def run_doctor(tensor_parallel_size: int | None = None) -> dict[str, Any]:
    machine = read_with_care(lambda text: print(text, file=sys.stderr))
    report = examine(machine, os.environ, tensor_parallel_size, on_cpu_preview())
    # A server waits for the others, such as a GPU that is not yet ready.
    if lasting := [error for error in errors_in(report.findings) if not error.transient]:
        raise CcError("this host can't serve. " + "\n".join(map(str, lasting)))
    return json.loads(json.dumps(as_data(report)))


def require_download(options: Mapping[str, Any]) -> None:
    """The servers start offline, where vLLM says only that its cache lacks a snapshot."""
    from huggingface_hub import constants, errors, snapshot_download

    model = options["model"]
    is_online = "HF_HUB_OFFLINE" in os.environ and not constants.HF_HUB_OFFLINE
    if is_online or "VLLM_USE_MODELSCOPE" in os.environ or os.path.exists(model) or "://" in model:
        return
    revision = options.get("revision")
    try:
        snapshot_download(model, revision=revision, local_files_only=True, ignore_patterns="*")
    except (errors.LocalEntryNotFoundError, errors.HFValidationError):
        raise CcError(
            f"{model} is neither a folder nor a downloaded model. Get it with `hf download`, "
            "or set HF_HUB_OFFLINE=0 so that the first server does"
        ) from None


def run_plan(serve_words: list[str]) -> list[dict[str, Any]]:
    """The rows of `vllm-cc plan`, for the server that is compared with stock."""
    words = [*serve_words, "--cc-aware", "--cc-mode", "on"]
    environ = {"HF_HUB_OFFLINE": "1", **os.environ}
    return forecast.as_data(plan_here(words, environ, print))["decisions"]


def run_probe(profile: str | None, folder: Path, timeout_s: float) -> dict[str, Any]:
    """The profile that it saves. In a process of its own, so that its contexts end with it."""
    saved = folder / "probe.toml"
    saved.unlink(missing_ok=True)
    command = [sys.executable, "-m", "vllm_cc", "probe", "--output", str(saved)]
    command = Arm(GOLD, profile).emulated(command, folder / "probe.ledger")
    probe = Child(command, os.environ, folder / "probe.log")
    try:
        probe.process.wait(timeout_s)
        return tomllib.loads(saved.read_text(encoding="utf-8"))
    except (subprocess.TimeoutExpired, OSError, ValueError):
        raise CcError(f"the probe saved no profile:\n{probe.last_words()}") from None
    finally:
        probe.stop()
