"""Builds the emulator and a stand-in driver, and runs commands on them."""

import atexit
import functools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from vllm_cc.native import NATIVE_DIR

ROOT = Path(__file__).parents[3]
SOURCES = ROOT / "csrc" / "emulator"
STAND_IN = Path(__file__).parent / "stand_in"
VLLM_CC = [sys.executable, "-m", "vllm_cc"]
COMPILER = os.environ.get("CC", "cc").split()


@functools.cache
def build_emulator():
    library = NATIVE_DIR / "emulator" / "libcuda.so.1"
    newest = max(path.stat().st_mtime for path in SOURCES.rglob("*"))
    if not library.exists() or library.stat().st_mtime < newest:
        subprocess.run(["sh", SOURCES / "build.sh", NATIVE_DIR], check=True)


@functools.cache
def stand_in_environment():
    build_emulator()
    folder = tempfile.mkdtemp(prefix="stand-in-driver-")
    atexit.register(shutil.rmtree, folder)
    libraries = {"libcuda.so.1": ["forms.c", "state.c"], "libnvidia-ml.so.1": ["nvml.c"]}
    for name, sources in libraries.items():
        flags = ["-std=gnu11", "-D_GNU_SOURCE", "-shared", "-fPIC", f"-I{SOURCES}"]
        linking = [f"-Wl,-soname,{name},-Bsymbolic", "-ldl", "-o", f"{folder}/{name}"]
        subprocess.run([*COMPILER, *flags, *sources, *linking], cwd=STAND_IN, check=True)
    return os.environ | {"LD_LIBRARY_PATH": folder, "PYTHONPATH": str(ROOT)}


def run_on_stand_in(*command, **options):
    options = {"env": stand_in_environment(), "timeout": 120} | options
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)


def write_profile(folder, **costs):
    """h200 with free contexts, which keeps tests quick, and whatever else is given."""
    costs = {"context_create_s": 0, "context_destroy_s": 0} | costs
    lines = [f"{key} = {json.dumps(value)}" for key, value in costs.items()]
    path = folder / "test.toml"
    path.write_text("\n".join(["format_version = 1", 'base = "h200"', *lines]))
    return path


def emulated(*flags, profile=None, **costs):
    """Makes a test of a function that runs under `vllm-cc emulate` and is given a `Driver`."""

    def decorate(scenario):
        def test(tmp_path):
            ledger = tmp_path / "ledger"
            chosen = profile or write_profile(tmp_path, **costs)
            options = ["--profile", chosen, "--ledger", ledger, *flags]
            target = [scenario.__code__.co_filename, scenario.__name__, ledger]
            program = [sys.executable, "-m", "tests.bridge.emulator.driver", *target]
            result = run_on_stand_in(*VLLM_CC, "emulate", *options, "--", *program)
            assert result.returncode == 0, result.stdout + result.stderr

        test.scenario = scenario
        test.__doc__ = scenario.__doc__
        return test

    return decorate
