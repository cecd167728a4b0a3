"""What a bundle is made for."""

import json
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import TYPE_CHECKING

from vllm_cc.attest.digests import digest
from vllm_cc.engine.attest.settings import plain
from vllm_cc.engine.bundle.caches import GPU, MODEL, PACKAGES
from vllm_cc.host.machine import Machine

if TYPE_CHECKING:
    from vllm.config import ModelConfig

# In this, a server that is being warmed leaves the facts for `vllm-cc warm`.
FACTS_FILE = "made_for.json"


def of_host(machine: Machine) -> dict[str, str]:
    names = sorted({gpu.name for gpu in machine.gpus or () if gpu.name})
    return {GPU: ", ".join(names) or "none"} | {name: version_of(name) for name in PACKAGES}


def of_model(model: "ModelConfig") -> dict[str, str]:
    """Its weights are no part of it, so that dummy ones will do."""
    shape = digest(json.dumps(plain(model.hf_config.to_diff_dict()), sort_keys=True).encode())[-12:]
    parts = (model.hf_config.model_type, model.dtype, model.quantization, f"config {shape}")
    return {MODEL: ", ".join(str(part).removeprefix("torch.") for part in parts if part)}


def fingerprints(factors: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Each is long enough to show a change, and too short to give a value away."""
    for name, value in factors.items():
        if isinstance(value, dict):
            yield from fingerprints(value, f"{prefix}{name}.")
        else:
            yield prefix + name, digest(json.dumps(value, sort_keys=True).encode())[-4:]


def differing(theirs: Mapping[str, str], ours: Mapping[str, str]) -> list[str]:
    return sorted({name for name, _ in theirs.items() ^ ours.items()})


def version_of(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "none"
