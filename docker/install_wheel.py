"""Installs our wheel beside the image's vLLM, without resolving vLLM's dependencies anew."""

import subprocess
import sys
from importlib import metadata

from packaging.requirements import Requirement


def install(*arguments: str) -> None:
    command = ["uv", "pip", "install", "--no-cache", "--system", "--python", sys.executable]
    subprocess.run([*command, *arguments], check=True)


def unmet(requirements: list[str]) -> list[Requirement]:
    needed = (Requirement(text) for text in requirements)
    return [
        need
        for need in needed
        if (need.marker is None or need.marker.evaluate({"extra": ""})) and not _is_met(need)
    ]


def _is_met(need: Requirement) -> bool:
    try:
        return need.specifier.contains(metadata.version(need.name), prereleases=True)
    except metadata.PackageNotFoundError:
        return False


def main(wheel: str) -> None:
    install("--no-deps", wheel)
    missing = unmet(metadata.requires("vllm-cc") or [])
    for need in missing:
        if need.name == "vllm":
            sys.exit(
                f"vllm-cc needs {need}, which this image lacks. Set VLLM_IMAGE to one with it."
            )
    if missing:
        install(*map(str, missing))


if __name__ == "__main__":
    main(sys.argv[1])
