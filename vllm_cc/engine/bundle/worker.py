"""A worker's part: it takes up the tuning, and says what the bundle did not spare it."""

import json
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from vllm_cc.engine.bundle import caches, capturing, dummy_weights, facts, frontend, seams
from vllm_cc.engine.bundle.warm_ups import Sparing
from vllm_cc.engine.startup import cache_key
from vllm_cc.engine.startup import seams as startup

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu_worker import Worker
    from vllm.v1.worker.worker_base import WorkerWrapperBase

logger = logging.getLogger("vllm.cc")

_KEY_FILE = f"{caches.COMPILED_MODEL.folders[0]}/key.json"


@contextmanager
def starting(wrapper: "WorkerWrapperBase", note: dict[str, str]) -> Iterator[None]:
    """Around the opening of the worker's device."""
    vllm_config = wrapper.vllm_config
    cache_key.install()
    folder, began_ns = folder_here(note, vllm_config), time.time_ns()
    yield
    worker, is_warming = wrapper.worker, "digest" not in note
    speaks = wrapper.global_rank == 0 and not vllm_config.parallel_config.data_parallel_index
    notes = None
    if speaks and startup.CACHE_KEY.check():
        if is_warming:
            _save_key(folder / _KEY_FILE, vllm_config)
        if is_warming or _has_same_key(folder / _KEY_FILE, vllm_config):
            notes = capturing.notes_for(worker, folder, is_warming)
    if notes is not None:
        capturing.install(worker, notes)
    if seams.DUMMY_WEIGHTS.check():
        _after_loading(worker, dummy_weights.save if is_warming else dummy_weights.compare, folder)
    if is_warming or not seams.IN_WORKER.check():
        return
    warm_up: Callable[[], object] = getattr(worker, seams.FINISH_START.name)

    def finish_start() -> object:
        if not load_tuning(worker, folder) and isinstance(notes, Sparing):
            notes.forget()  # Untuned kernels make other graphs.
        times = warm_up()
        if speaks:
            _log_compiled(folder, began_ns)
        return times

    setattr(worker, seams.FINISH_START.name, finish_start)


def folder_here(note: dict[str, str], vllm_config: "VllmConfig") -> Path:
    """Ray's workers inherit only some variables, and may be on another host."""
    folder = Path(note["folder"])
    if os.environ.get("TRITON_CACHE_DIR") == caches.variables(folder)["TRITON_CACHE_DIR"]:
        return folder
    if "digest" not in note:
        os.environ.update(caches.variables(folder))
        return folder
    bundle = frontend.open_here(Path(note["path"]), note["digest"])
    bundle.keep_what_fits(facts.of_model(vllm_config.model_config))
    return bundle.folder.path


def key_of(vllm_config: "VllmConfig") -> dict[str, str]:
    factors = startup.CONFIG_FACTORS.get()(vllm_config) | startup.VARIABLE_FACTORS.get()()
    return dict(facts.fingerprints(factors))


def _save_key(file: Path, vllm_config: "VllmConfig") -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(key_of(vllm_config)))


def _has_same_key(file: Path, vllm_config: "VllmConfig") -> bool:
    if not file.exists():
        return False
    theirs, ours = json.loads(file.read_bytes()), key_of(vllm_config)
    if differing := facts.differing(theirs, ours):
        message = "The bundle was made with other settings, so its compiled model is unused: %s."
        logger.warning(message, ", ".join(differing))
    return not differing


def _after_loading(worker: "Worker", then: Callable[["Worker", Path], None], folder: Path) -> None:
    load: Callable[..., None] = getattr(worker, seams.LOAD_WEIGHTS.name)

    def load_and_go_on(*args: object, **named: object) -> None:
        load(*args, **named)
        then(worker, folder)

    setattr(worker, seams.LOAD_WEIGHTS.name, load_and_go_on)


def load_tuning(worker: "Worker", folder: Path) -> bool:
    """The plan turns FlashInfer's autotuner off, and vLLM then reads no earlier results either.

    False if the bundle has some that can't be used.
    """
    tunes = worker.vllm_config.kernel_config.enable_flashinfer_autotune is not False
    if tunes or not any(caches.files_of(caches.TUNING, folder)):
        return True
    if not seams.TUNING.check():
        return False
    if seams.USES_STORE.get()(worker.model_runner):
        root = os.environ[caches.TUNING_VARIABLE]
        with seams.ATTACH_STORE.get()(mode="replay", cache_root=root):
            pass  # The store stays attached.
        return True
    file = seams.TUNING_FILE.get()(worker.model_runner)
    if file.exists() and seams.TUNER.get().get().load_configs(str(file)):
        return True
    logger.warning(
        "The bundle's FlashInfer tuning was made with other settings or libraries, so this "
        "rank serves with untuned kernels. Warm with the flags that you serve with."
    )
    return False


def _log_compiled(folder: Path, began_ns: int) -> None:
    try:
        compiled = caches.compiled_since(folder, began_ns)
    except FileNotFoundError:
        return  # Another rank is still compiling, and has just renamed a file.
    counts = ", ".join(f"{name} {len(paths)}" for name, paths in compiled.items())
    logger.info("Compiled or tuned beyond the bundle: %s.", counts or "nothing")
