"""vLLM's entry points. vLLM swallows a plugin's import error, so the imports wait for the calls."""

import os

from vllm_cc.host.kinds import KIND_VARIABLE
from vllm_cc.policy.settings import CPU_PREVIEW_VARIABLE, parse_bool, read_variable


def register() -> None:
    """Adds the flags. Nothing else changes unless they are used."""
    from vllm_cc.engine.startup import attach

    attach.install()


def cpu_preview_platform() -> str | None:
    """This is the first call that vLLM makes to a plugin, early in its imports."""
    from vllm_cc.engine.bundle import head_start

    platform = _choose_platform()
    head_start.begin()
    return platform


def _choose_platform() -> str | None:
    if KIND_VARIABLE in os.environ:
        return "vllm_cc.engine.rehearsal.platform.NamedPlatform"
    if not read_variable(os.environ, CPU_PREVIEW_VARIABLE, parse_bool):
        return None
    # Both must be set before Triton is imported. With no visible device, vLLM keeps Triton on
    # although it finds no driver.
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")
    # vLLM sets this with its config, by when an early engine has read it.
    os.environ["TORCHINDUCTOR_CPP_DYNAMIC_THREADS"] = "1"
    return "vllm_cc.engine.cpu_preview.platform.PreviewPlatform"
