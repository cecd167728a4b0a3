import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from benchmarks.identity.check import Replay
from benchmarks.identity.script import SCENARIOS
from vllm_cc.engine.bundle import caches
from vllm_cc.engine.bundle.archive import write_bundle
from vllm_cc.engine.bundle.facts import FACTS_FILE
from vllm_cc.engine.bundle.folder import Folder
from vllm_cc.engine.bundle.options import WARMING_VARIABLE
from vllm_cc.harness.arms import Arm

REQUESTS_ON_GPU, REQUESTS_ON_CPU = 600, 24
ONE_BY_ONE, BUNDLED = "gold-one-by-one", "bundled"


class Replays:
    """Runs each replay once, and as many side by side as there are cores to spare.

    An arm may end in a colon and names from altered_replay.py.
    """

    def __init__(self, folder, seeded_model):
        self._folder, self._seeded_model = folder, seeded_model
        self.pool = ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) - 1))
        self._started = {}

    def start(self, scenario, arm, on_cpu):
        key = scenario, arm, on_cpu
        if key not in self._started:
            model = self._seeded_model(SCENARIOS[scenario].shape)
            self._started[key] = self.pool.submit(self._run, model, *key)
        return self._started[key]

    def _run(self, model, scenario, arm, on_cpu):
        stem = self._folder / f"{scenario}-{arm}-{'cpu' if on_cpu else 'gpu'}"
        requests = REQUESTS_ON_CPU if on_cpu else REQUESTS_ON_GPU
        if not on_cpu and SCENARIOS[scenario].steady:
            # Ranks that share a GPU wait for each other's turn on it, which is slow.
            requests = 240 if SCENARIOS[scenario].ranks == SCENARIOS[scenario].engines == 1 else 60
        arm, _, alterations = arm.partition(":")
        options = {}
        if alterations:
            variables = {"ALTERATIONS": alterations.replace(",", " ")}
            options = {"module": "tests.identity.altered_replay", "variables": variables}
        elif arm == ONE_BY_ONE:
            arm, options = "gold", {"more_flags": ("--max-num-seqs", "1")}
        elif arm == "gold-again":
            arm = "gold"
        elif arm == BUNDLED:
            return from_bundle(scenario, model, requests, stem)
        elif arm == "patched":
            arm, options = "stock@none", patched_vllm(self._folder / "patched")
        return Replay(Arm.parse(arm), scenario, model, requests, stem, on_cpu, **options).result(
            500
        )


def from_bundle(scenario, model, requests, stem):
    """Warmed with no emulation, and served under it."""
    folder, bundle = Folder(), Path(f"{stem}.bundle")
    warming = caches.variables(folder.path) | {WARMING_VARIABLE: str(folder.path)}
    try:
        warm = Replay(Arm("cc-aware"), scenario, model, 4, f"{stem}-warm", False, variables=warming)
        warm.result(500)
        files = [file for cache in caches.CACHES for file in caches.files_of(cache, folder.path)]
        made_for = json.loads((folder.path / FACTS_FILE).read_bytes())
        write_bundle(bundle, folder.path, files, made_for)
    finally:
        folder.remove()
    arm, flags = Arm("cc-aware", "h200"), ("--cc-cache", str(bundle))
    replay = Replay(arm, scenario, model, requests, stem, False, more_flags=flags)
    return replay.result(500) | {"log": replay.output()}


def patched_vllm(folder):
    subprocess.run([sys.executable, "-m", "patches.tool", "apply", "--to", folder], check=True)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    whole_graphs = {"cudagraph_mode": "FULL", "cudagraph_separate_decode": True}
    return {"variables": {"PYTHONPATH": path}, "compilation": whole_graphs}


@pytest.fixture(scope="session")
def replays(tmp_path_factory, seeded_model):
    started = Replays(Path(tmp_path_factory.mktemp("replays")), seeded_model)
    yield started
    started.pool.shutdown(cancel_futures=True)


@pytest.fixture
def on_cpu(replays):
    return lambda scenario, arm: replays.start(scenario, arm, on_cpu=True).result()


@pytest.fixture(scope="session")
def on_gpu(replays, request):
    # An engine takes a minute to start, so those of all the selected tests start now.
    for item in request.session.items:
        wanted = getattr(item, "callspec", None) and item.callspec.params
        if "on_gpu" in item.fixturenames and wanted:
            for arm in ("gold", wanted["arm"], *[ONE_BY_ONE] * ("one_by_one" in item.fixturenames)):
                replays.start(wanted["scenario"], arm, on_cpu=False)
    return lambda scenario, arm: replays.start(scenario, arm, on_cpu=False).result()


@pytest.fixture
def one_by_one(on_gpu, scenario):
    """Stock's answers when it serves one request at a time."""
    return on_gpu(scenario, ONE_BY_ONE)
