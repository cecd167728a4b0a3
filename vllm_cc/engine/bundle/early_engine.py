"""The early interpreter: it imports the engine's modules, and then becomes the engine.

The server goes on to change its variables, and a module may read one as it is imported. So each
read is noted. If one was out of date, this process is replaced by the one that stock would spawn.
"""

import fcntl
import gc
import importlib
import os
import pickle
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from vllm_cc.engine.bundle import caches
from vllm_cc.engine.bundle.head_start import IMPORTING_GC_THRESHOLD, RESERVED_DESCRIPTORS, Job
from vllm_cc.policy.settings import CPU_PREVIEW_VARIABLE, parse_bool, read_variable

_THREADS = "OMP_NUM_THREADS"
# torch reads the first again at each use, and is told of the second. OpenCV's import adds a folder
# of its own to the third; vLLM's change to it comes before this process is started.
_MAY_CHANGE = {"TORCHINDUCTOR_CACHE_DIR", _THREADS, "LD_LIBRARY_PATH"}
# The server is likely to set these, so an import that reads one waits for the job.
_UNSETTLED = {
    *caches.variables(Path()),
    "FLASHINFER_CONFIDENTIAL_COMPUTE",
    "VLLM_CONFIDENTIAL_COMPUTE",
    "VLLM_USE_BREAKABLE_CUDAGRAPH",
    "VLLM_WORKER_MULTIPROC_METHOD",
} - _MAY_CHANGE
# The system's loader reads this, where we can't see it.
_READ_AT_LAUNCH = "LD_PRELOAD"


def await_job(descriptor: int, module: str) -> str:
    """Returns the program that `multiprocessing` wants run."""
    thresholds, on_interrupt = gc.get_threshold(), signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.set_threshold(IMPORTING_GC_THRESHOLD)
    early = _Early(descriptor)
    try:
        importlib.import_module(module)
    except Exception:
        early.start_afresh(f"it could not import {module}")
    job = early.take_job()
    signal.signal(signal.SIGINT, on_interrupt)
    gc.freeze()  # Start-up collects garbage many times, and need not search the modules.
    gc.set_threshold(*thresholds)
    if (torch := sys.modules.get("torch")) and job.environ.get(_THREADS, "").isdigit():
        torch.set_num_threads(max(1, int(job.environ[_THREADS])))
    return job.command[-2]


class _Early:
    def __init__(self, descriptor: int) -> None:
        moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, RESERVED_DESCRIPTORS)
        os.close(descriptor)
        self._socket, self._reserved = socket.socket(fileno=moved), _reserve_descriptors()
        self._job: Job | None = None
        for name in _UNSETTLED:
            os.environ.pop(name, None)
        self._at_launch = dict(os.environ)
        self._read = {_READ_AT_LAUNCH: os.environ.get(_READ_AT_LAUNCH)}
        self._plain_environ = type(os.environ)
        self._watch_variables()

    def _watch_variables(self) -> None:
        read = self._plain_environ.__getitem__

        def get(environ: "os._Environ[str]", name: str) -> str:
            if name in _UNSETTLED:
                self.take_job()
            elif isinstance(name, str) and name not in self._read:
                self._read[name] = None  # It stays so if the next line finds none.
                self._read[name] = read(environ, name)
            return read(environ, name)

        os.environ.__class__ = type("_Environ", (self._plain_environ,), {"__getitem__": get})

    def take_job(self) -> Job:
        if self._job is not None:
            return self._job
        job = self._receive()
        if why := self._obstacle(job):
            self.start_afresh(why)
        for descriptor in self._reserved - set(job.descriptors):
            os.close(descriptor)
        for name in self._at_launch.keys() - job.environ.keys():
            os.environ.pop(name, None)
        os.environ.update(job.environ)
        return job

    def _receive(self) -> Job:
        os.environ.__class__ = self._plain_environ
        with self._socket, self._socket.makefile("rb") as stream:
            sent, received, _, _ = socket.recv_fds(self._socket, 1, RESERVED_DESCRIPTORS)
            if not sent:
                os._exit(0)  # The server has ended.
            job = self._job = pickle.load(stream)
        for descriptor, wanted in zip(received, job.descriptors, strict=True):
            os.dup2(descriptor, wanted)
            os.close(descriptor)
        return job

    def _obstacle(self, job: Job) -> str | None:
        if read_variable(job.environ, CPU_PREVIEW_VARIABLE, parse_bool):
            del self._read[_READ_AT_LAUNCH]  # There vLLM adds libraries that are only for speed.
        # An import that sets a variable here has set it in the server too.
        if stale := [
            name
            for name, value in self._read.items()
            if name not in _MAY_CHANGE and job.environ.get(name) not in (value, os.getenv(name))
        ]:
            return f"{', '.join(stale)} changed too late"
        if not self._reserved.issuperset(job.descriptors):
            return "a descriptor that it needs is taken"
        if (cuda := sys.modules.get("torch.cuda")) and cuda.is_initialized():
            return "an import started CUDA"
        return None

    def start_afresh(self, why: str) -> NoReturn:
        job = self._job or self._receive()
        print(f"vllm-cc: the engine imports vLLM again, since {why}.", file=sys.stderr, flush=True)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        os.execve(job.command[0], job.command, job.environ)


def _reserve_descriptors() -> set[int]:
    reserved = set()
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) < RESERVED_DESCRIPTORS:
        reserved.add(descriptor)
    os.close(descriptor)
    return reserved
