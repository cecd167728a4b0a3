"""Adds the native programs under csrc/ to the package. The rest is in pyproject.toml."""

import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent


class BuildWithNativeParts(build_py):
    def run(self) -> None:
        super().run()
        package_root = ROOT if self.editable_mode else Path(self.build_lib).resolve()
        destination = package_root / "vllm_cc" / "_native"
        destination.mkdir(parents=True, exist_ok=True)
        for script in sorted(ROOT.glob("csrc/*/build.sh")):
            # Serving needs none of them, so a missing compiler must not stop the install.
            if subprocess.run(["sh", script, destination], check=False).returncode != 0:
                self.warn(f"csrc/{script.parent.name} was not built; its command will say so")


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


setup(cmdclass={"build_py": BuildWithNativeParts}, distclass=PlatformDistribution)
