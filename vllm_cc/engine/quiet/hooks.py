"""Quiets each process as its start ends, so that an error at start-up keeps its whole message."""

import functools
import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vllm import envs

from vllm_cc.engine.quiet import records, seams, streams
from vllm_cc.engine.startup.config import PLAN_KEY

if TYPE_CHECKING:
    from fastapi import FastAPI
    from vllm import EngineArgs
    from vllm.config import VllmConfig
    from vllm.v1.engine.core import EngineCoreProc
    from vllm.v1.engine.input_processor import InputProcessor
    from vllm.v1.worker.worker_base import WorkerWrapperBase

logger = logging.getLogger("vllm.cc")

# In additional_config, which reaches every process.
LOG_REQUESTS_KEY = "vllm_cc_log_requests"


@dataclass
class _State:
    # Loggers whose names begin with this are redacted: all for "", and none for None.
    prefix: str | None = None
    routes: Iterable[records.Route] = ()
    # A worker in the engine's own process leaves the quieting to that engine.
    engine_pid: int | None = None


_state = _State()


def before_start() -> None:
    """Lets a program's second LLM() log its start-up in full, as its first did."""
    if _state.prefix:
        _state.prefix = None


def install_in_frontend(args: "EngineArgs", vllm_config: "VllmConfig") -> None:
    seams.IN_CALLER.check()
    # LLM() has plain EngineArgs, which lack that flag.
    logs_requests = isinstance(args, seams.ASKED_TO_LOG.get()) and args.enable_log_requests
    if logs_requests or envs.VLLM_DEBUG_LOG_API_SERVER_RESPONSE:
        vllm_config.additional_config[LOG_REQUESTS_KEY] = True
    if _is_wanted(vllm_config):
        _wrap_frontend()
    else:
        logger.warning("You asked to log requests, so this log may hold any part of them.")


def install_in_engine(vllm_config: "VllmConfig") -> None:
    _state.engine_pid = os.getpid()
    if _is_wanted(vllm_config):
        _wrap_engine()


def install_in_worker(wrapper: "WorkerWrapperBase") -> None:
    if _is_wanted(wrapper.vllm_config) and _state.engine_pid != os.getpid():
        seams.IN_WORKER_PROCESS.check()
        name = seams.WARM_UP.name
        setattr(wrapper.worker, name, functools.partial(_warm_up, getattr(wrapper.worker, name)))


def quiet_this_process(routes: Iterable[records.Route] = ()) -> None:
    """Redacts every logger and closes the streams. Only for a process that vLLM owns."""
    if _state.prefix != "":
        _wrap_records()
        _state.prefix, _state.routes = "", routes
        streams.close_to_all_but_the_log()


def _is_wanted(vllm_config: "VllmConfig") -> bool:
    extra = vllm_config.additional_config
    return isinstance(extra, dict) and PLAN_KEY in extra and extra.get(LOG_REQUESTS_KEY) is not True


@functools.cache
def _wrap_frontend() -> None:
    seams.NEW_REQUEST.wrap(_process_inputs)
    # An offline engine has no server, and importing one is slow.
    if seams.SERVE_HTTP.is_imported:
        seams.IN_SERVER_PROCESS.check()
        seams.SERVE_HTTP.wrap(_serve)


@functools.cache
def _wrap_engine() -> None:
    seams.IN_ENGINE.check()
    seams.READ_REQUESTS.wrap(_read_requests)


@functools.cache
def _wrap_records() -> None:
    make = logging.Logger.makeRecord

    def make_redacted(*args: object, **named: object) -> logging.LogRecord:
        record = make(*args, **named)  # type: ignore[arg-type]
        if _state.prefix is not None and record.name.startswith(_state.prefix):
            records.redact(record, _state.routes)
        return record

    logging.Logger.makeRecord = make_redacted  # type: ignore[method-assign]


def _serve(
    original: Callable[..., object], app: "FastAPI", *args: object, **named: object
) -> object:
    logger.info("From here on, whatever might come from a client is logged as <withheld>.")
    quiet_this_process([route for route in app.routes if isinstance(route, records.Route)])
    return original(app, *args, **named)


def _read_requests(
    original: Callable[..., None], core: "EngineCoreProc", *args: object, **named: object
) -> None:
    if _is_wanted(core.vllm_config):
        quiet_this_process()
    original(core, *args, **named)


def _warm_up(original: Callable[..., object], *args: object, **named: object) -> object:
    result = original(*args, **named)
    quiet_this_process()
    return result


def _process_inputs(
    original: Callable[..., object], processor: "InputProcessor", *args: object, **named: object
) -> object:
    """In a program that calls `LLM()`, the streams and the other loggers are the program's."""
    if _state.prefix is None and _is_wanted(processor.vllm_config):
        _wrap_records()
        _state.prefix = "vllm."
    return original(processor, *args, **named)
