"""What the results say of the machine, and how the arms share its GPU."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pynvml

from vllm_cc.errors import CcError
from vllm_cc.harness.arms import Arm
from vllm_cc.host.cc import detect_cc
from vllm_cc.host.nvml import nvml_open
from vllm_cc.policy.profile import load_profile
from vllm_cc.policy.settings import CPU_PREVIEW_VARIABLE, parse_bool, read_variable

_SHARED_GPU_FRACTION = 0.85
_KV_CACHE_BYTES = 4 << 30


def on_cpu_preview() -> bool:
    return bool(read_variable(os.environ, CPU_PREVIEW_VARIABLE, parse_bool))


def describe_device() -> dict[str, Any]:
    if on_cpu_preview():
        return {"gpu": "the CPU preview"}
    try:
        with nvml_open():
            name = pynvml.nvmlDeviceGetName(pynvml.nvmlDeviceGetHandleByIndex(0))
            driver = pynvml.nvmlSystemGetDriverVersion()
    except pynvml.NVMLError as error:
        raise CcError(f"no GPU was found ({error}). VLLM_CC_CPU=1 runs without one.") from None
    return {"gpu": name, "driver": driver, "cc_mode": detect_cc().mode.value}


def read_profiles(arms: Iterable[Arm]) -> dict[str, Any]:
    names = {arm.profile for arm in arms if arm.profile and arm.profile != "none"}
    return {Path(name).stem: dataclasses.asdict(load_profile(name)) for name in sorted(names)}


def memory_arguments(given: list[str], num_arms: int) -> list[str]:
    """A fixed KV cache: servers that start side by side would upset each other's profiling."""
    flags = {word.partition("=")[0].replace("_", "-") for word in given}
    defaults = {
        "--gpu-memory-utilization": f"{_SHARED_GPU_FRACTION / num_arms / 2:.3f}",
        "--kv-cache-memory-bytes": str(_KV_CACHE_BYTES),
        "--max-model-len": "auto",
    }
    if on_cpu_preview():
        return []
    return [word for flag, value in defaults.items() if flag not in flags for word in (flag, value)]
