"""Real servers on the CPU preview."""

import os
import sys
import time
from contextlib import contextmanager

from vllm_cc.harness.arms import Arm
from vllm_cc.harness.server import VLLM_MODULE, Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
API_KEY = "test-key"
START_TIMEOUT_S = 420


def preview_environment(**more):
    inherited = Arm("gold").environment()
    inherited.pop("TRITON_INTERPRET", None)  # The preview must set it by itself.
    return inherited | {"VLLM_CC_CPU": "1", "OMP_NUM_THREADS": "1"} | more


def importing_from(folder):
    """The variable that puts `folder` in front of what is already importable."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


def launch(folder, *flags, model=MODEL, vllm=(sys.executable, "-m", VLLM_MODULE), **environ):
    """`vllm serve`, started in `folder` and not yet waited for."""
    server = Server(
        lambda listen: [*map(os.fspath, vllm), "serve", str(model), *flags, *listen],
        preview_environment(**environ),
        folder / "server.log",
        cwd=folder,
    )
    server.model, server.api_key = str(model), API_KEY
    return server


@contextmanager
def serving(folder, *flags, **options):
    server = launch(folder, *flags, **options)
    try:
        server.wait_until_healthy(time.monotonic() + START_TIMEOUT_S)
        yield server
    finally:
        server.stop()
