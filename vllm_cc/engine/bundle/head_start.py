"""Starts the engine's interpreter early, so that it imports vLLM while the API server does.

It is a fresh process, since a forked engine crashed in an H200's driver. When `multiprocessing`
comes to spawn the engine, that interpreter takes the job instead. `early_engine.py` is its side.
It needs one engine, one API server, and `--cc-cache` given as a flag or variable. Workers in
processes of their own still import in turn.
"""

import atexit
import gc
import logging
import os
import pickle
import resource
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import spawn, util
from typing import NamedTuple

from vllm_cc.policy.settings import VARIABLES, parse_bool, read_variable

logger = logging.getLogger("vllm.cc")

SWITCH_VARIABLE = "VLLM_CC_HEAD_START"
# The early interpreter keeps the descriptors below this free, for the job to have its own numbers.
RESERVED_DESCRIPTORS = 250
# Imports make millions of lasting objects, which Python would search for garbage again and again.
IMPORTING_GC_THRESHOLD = 200_000

_ENGINE_MODULE = "vllm.v1.engine.core"
_SPAWNED = "--multiprocessing-fork"


class Job(NamedTuple):
    """What a spawned process would have been started with."""

    command: list[str]
    descriptors: list[int]
    environ: dict[str, str]


def is_wanted(words: Sequence[str], environ: Mapping[str, str]) -> bool:
    """By a glance at the command line, since vLLM's parser comes after the imports."""
    flags = {word.partition("=")[0].replace("_", "-") for word in words}
    has_bundle = "--cc-cache" in flags or bool(environ.get(VARIABLES["cache"]))
    is_server = list(words[1:2]) == ["serve"]
    return (
        is_server
        and has_bundle
        and read_variable(environ, SWITCH_VARIABLE, parse_bool) is not False
    )


class HeadStart:
    def __init__(self, module: str) -> None:
        self._socket, theirs = socket.socketpair()
        program = (
            f"import sys; sys.path[:] = {sys.path!r}; "
            "from vllm_cc.engine.bundle.early_engine import await_job; "
            f"exec(await_job({theirs.fileno()}, {module!r}))"
        )
        python = os.fsencode(spawn.get_executable())
        self._interpreter = spawn.get_command_line()[:-2]
        self._spawn, self._thresholds = util.spawnv_passfds, gc.get_threshold()
        with theirs:
            command = [*self._interpreter, program, _SPAWNED]
            self._pid = self._spawn(python, command, [theirs.fileno()])
        self._is_waiting = True
        util.spawnv_passfds = self._start_process  # type: ignore[assignment]
        gc.set_threshold(IMPORTING_GC_THRESHOLD)
        atexit.register(self.dismiss)

    def _start_process(self, path: bytes, args: list[str], passfds: list[int]) -> int:
        if _SPAWNED in args:
            # For NUMA binding, vLLM puts numactl in the interpreter's place.
            is_plain = args[:-2] == self._interpreter and max(passfds) < RESERVED_DESCRIPTORS
            if is_plain and self._hand_over(Job(args, sorted(set(passfds)), dict(os.environ))):
                return self._pid
            logger.info("The engine starts afresh, since it can't use its early interpreter.")
            self.dismiss()
        return self._spawn(path, args, passfds)

    def _hand_over(self, job: Job) -> bool:
        try:
            # vLLM has raised its limit on open files by now.
            files = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.prlimit(self._pid, resource.RLIMIT_NOFILE, files)
            socket.send_fds(self._socket, [b"\0"], job.descriptors)
            self._socket.sendall(pickle.dumps(job))
        except OSError:
            return False
        gc.freeze()  # As vLLM does once the server is up.
        self._end_waiting()
        return True

    def dismiss(self) -> None:
        if self._is_waiting:
            self._end_waiting()
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)

    def _end_waiting(self) -> None:
        self._is_waiting = False
        self._socket.close()
        util.spawnv_passfds = self._spawn
        gc.set_threshold(*self._thresholds)


_begun: list[HeadStart] = []


def begin() -> None:
    # A spawned process is given its parent's `argv`, and a plugin may be called twice.
    if not _begun and _SPAWNED not in sys.orig_argv and is_wanted(sys.argv, os.environ):
        _begun.append(HeadStart(_ENGINE_MODULE))


def dismiss() -> None:
    """For a server that turns out to spawn no engine from a bundle."""
    for head_start in _begun:
        head_start.dismiss()
