"""Finds the programs and libraries that the install built from csrc/."""

from pathlib import Path

from vllm_cc.errors import CcError

NATIVE_DIR = Path(__file__).parent / "_native"


def native_file(name: str, needs: str = "a C compiler") -> Path:
    path = NATIVE_DIR / name
    if not path.exists():
        raise CcError(
            f"{name} was not built when vllm-cc was installed. It needs {needs}: "
            "install that where vllm-cc or its wheel is built, then build and install it again."
        )
    return path
