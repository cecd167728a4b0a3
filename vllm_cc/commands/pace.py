"""vllm-cc pace: a proxy whose packets say nothing about the text of its replies."""

import argparse
import asyncio
import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from vllm_cc.errors import CcError
from vllm_cc.units import format_duration, format_size, parse_duration, parse_size
from vllm_cc.valve.pacer.addresses import parse_listen, parse_upstream
from vllm_cc.valve.pacer.certificates import Certificates
from vllm_cc.valve.pacer.listener import bind, reserve_files
from vllm_cc.valve.pacer.logs import log_to_stderr
from vllm_cc.valve.pacer.routes import Routes, parse_allowed
from vllm_cc.valve.pacer.server import serve
from vllm_cc.valve.pacer.settings import KIB, MAX_FRAME_SIZE, MIB, MIN_FRAME_SIZE, Settings
from vllm_cc.valve.pacer.turns import new_loop

T = TypeVar("T")

_DAY = 24 * 3600.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Durations look like 25ms, 2s or 10min; a bare number is seconds, but milliseconds for "
        "--tick. Sizes look like 1200, 64KiB or 16MB; MB is 1000^2 bytes, and MiB and M are "
        "1024^2. SIGTERM drains, and SIGHUP reloads the certificate. Requests take at most "
        "--request-memory, plus 256KiB for each connection, plus one body in a child process."
    )
    parser.add_argument(
        "--upstream",
        required=True,
        type=_flag_type(parse_upstream),
        metavar="URL",
        help="the server or proxy to forward to: http://HOST:PORT, https://... or unix:PATH",
    )
    parser.add_argument(
        "--listen",
        required=True,
        type=_flag_type(parse_listen),
        metavar="HOST:PORT",
        help="where clients connect; PORT alone is loopback, and :PORT is every interface",
    )
    parser.add_argument(
        "--tls-cert",
        type=Path,
        metavar="FILE",
        help="PEM chain, reloaded when it changes; without one, the pacer speaks plain HTTP",
    )
    parser.add_argument("--tls-key", type=Path, metavar="FILE", help="the certificate's PEM key")
    parser.add_argument(
        "--allow",
        action="append",
        nargs="+",
        default=[],
        type=_flag_type(parse_allowed),
        metavar="ROUTE",
        help="also forward these routes, such as /v1/embeddings or /metrics",
    )

    parser.add_argument(
        "--metrics-listen",
        type=_flag_type(parse_listen),
        metavar="HOST:PORT",
        help="a private address for the pacer's own /metrics, and for /health",
    )

    shape = parser.add_argument_group("what the network sees")
    _add_size(shape, "--frame-size", MIN_FRAME_SIZE, MAX_FRAME_SIZE, "size of a stream's frames")
    _add_duration(shape, "--tick", 0.001, 1, "time between frames", bare_unit="ms")
    _add_duration(shape, "--first-step", 0.001, 3600, "shortest reply; each further step doubles")
    _add_duration(
        shape, "--status-wait", 0, _DAY, "wait for a stream's status; later errors come as events"
    )
    shape.add_argument(
        "--interim-frames",
        choices=("auto", "always", "never"),
        default=Settings.interim_frames,
        help="send 100 Continue as frames during that wait (default: auto, to clients known to "
        "skip them)",
    )
    shape.add_argument(
        "--filler",
        choices=("auto", "spaces"),
        default=Settings.filler,
        help="what fills a stream's frames (default: auto, which is empty gzip blocks for clients "
        "that accept gzip, and spaces for the rest)",
    )

    limits = parser.add_argument_group("limits")
    _add_size(limits, "--max-request-size", KIB, 1024 * MIB, "largest request body")
    _add_size(limits, "--request-memory", KIB, 65536 * MIB, "for all large request bodies together")
    _add_size(limits, "--max-reply-size", KIB, 1024 * MIB, "largest unstreamed reply, or event")
    _add_size(limits, "--buffer-size", 16 * KIB, 1024 * MIB, "unsent text that pauses the upstream")
    _add_number(limits, "--max-connections", "N", _parse_count, str, 1, 10**6, "open, even idle")
    _add_duration(limits, "--upstream-timeout", 0.01, _DAY, "give up on a silent upstream")
    _add_duration(limits, "--client-timeout", 0.1, _DAY, "give up on an idle or stalled client")
    _add_duration(limits, "--drain-timeout", 0, _DAY, "time for replies to end after SIGTERM")


def run(args: argparse.Namespace) -> int:
    if bool(args.tls_cert) != bool(args.tls_key):
        raise CcError("--tls-cert and --tls-key go together; both may name the same file")
    settings = Settings(**{f.name: getattr(args, f.name) for f in dataclasses.fields(Settings)})
    routes = Routes(route for flag in args.allow for word in flag for route in word)
    certificates = None
    if args.tls_cert:
        certificates = Certificates(args.tls_cert.expanduser(), args.tls_key.expanduser())
    reserve_files(settings.max_connections)
    sockets = bind(*args.listen)
    metrics_sockets = bind(*args.metrics_listen) if args.metrics_listen else []
    log_to_stderr()
    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(serve(sockets, args.upstream, routes, certificates, settings, metrics_sockets))
    return 0


def _flag_type(parse: Callable[[str], T]) -> Callable[[str], T]:
    """Has argparse put the flag's name before the parser's message."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except CcError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


def _parse_count(text: str) -> int:
    try:
        return int(text)
    except ValueError:
        raise CcError(f"{text!r} is not a whole number") from None


def _add_size(group: argparse._ArgumentGroup, flag: str, low: int, high: int, about: str) -> None:
    _add_number(group, flag, "SIZE", parse_size, format_size, low, high, about)


def _add_duration(
    group: argparse._ArgumentGroup,
    flag: str,
    low: float,
    high: float,
    about: str,
    bare_unit: str = "s",
) -> None:
    parse = functools.partial(parse_duration, bare_unit=bare_unit)
    _add_number(group, flag, "TIME", parse, format_duration, low, high, about)


def _add_number(
    group: argparse._ArgumentGroup,
    flag: str,
    metavar: str,
    parse: Callable[[str], float],
    show: Callable[[Any], str],
    low: float,
    high: float,
    about: str,
) -> None:
    """A flag for the field of Settings that has its name."""

    def parse_in_range(text: str) -> float:
        if not low <= (value := parse(text)) <= high:
            raise CcError(f"{show(value)} is not between {show(low)} and {show(high)}")
        return value

    default = getattr(Settings, flag.removeprefix("--").replace("-", "_"))
    group.add_argument(
        flag,
        type=_flag_type(parse_in_range),
        default=default,
        metavar=metavar,
        help=f"{about} (default: {show(default)})",
    )
