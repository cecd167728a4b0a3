"""The pacer under overload: bursts of streams, large bodies, and a fast stream.

Takes about a minute and two cores: one for the pacer, and one for everything else.
"""

import argparse
import asyncio
import contextlib
import functools
import os
import resource
import ssl
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.pacer import bystanders, crowd
from benchmarks.pacer.bystanders import Tls, connect, probing, stream_request
from benchmarks.pacer.process import PacerProcess, make_certificate
from benchmarks.pacer.rounds import own_core
from benchmarks.results_file import RESULTS_DIR, write_results
from benchmarks.tables import grid
from vllm_cc.errors import CcError

TOKENS_A_SECOND = 40
# Ten times the 128 streams of benchmark_pacer.
OVERLOAD, WAVES = 1280, 5
BODIES, BODY_SIZE = 40, 15 * 10**6
FAST_RATE, FAST_SECONDS = 500, 4.5


class Rig:
    def __init__(self, pacer: PacerProcess, tls: Tls) -> None:
        private_port = int(pacer.wait_for_log(r":(\d+)/metrics")[1])
        self._health_target = (private_port if tls else pacer.port, None)
        self._target = (pacer.port, tls)
        self._process = psutil.Process(pacer.process.pid)

    def watch(self, name: str, load: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        with (
            probing(bystanders.health_times, *self._health_target) as health,
            probing(bystanders.frame_gaps, *self._target) as gaps,
        ):
            time.sleep(0.3)
            machine_load, start, before = os.getloadavg()[0], time.monotonic(), self._cpu_seconds()
            result = load()
            cores = (self._cpu_seconds() - before) / (time.monotonic() - start)
        result |= {
            "name": name,
            "health_ms": _summary(health),
            "neighbour_gap_ms": _summary(gaps),
            "peak_mb": self._peak_mb(),
            "pacer_cores": round(float(cores[0]), 2),
            "pacer_denied_cores": round(float(cores[1]), 2),
            "load_average": round(machine_load, 1),
        }
        print(result, flush=True)
        return result

    def burst(self, count: int) -> dict[str, Any]:
        request = b"".join(stream_request(10**6, TOKENS_A_SECOND))
        answers = asyncio.run(crowd.burst(*self._target, request, count, hold=2))
        return {
            "statuses": Counter(str(status) for status, _ in answers),
            "refusal_ms": _summary([waited for status, waited in answers if status == 503]),
        }

    def large_bodies(self) -> dict[str, Any]:
        request = b"".join(stream_request(1, TOKENS_A_SECOND, BODY_SIZE))

        def upload(_: int) -> str:
            with connect(*self._target) as connection:
                connection.sendall(request)
                return connection.recv(1 << 14)[9:12].decode()

        with ThreadPoolExecutor(BODIES) as pool:
            return {"statuses": Counter(pool.map(upload, range(BODIES)))}

    def fast_stream(self) -> dict[str, Any]:
        tokens, start = int(FAST_RATE * FAST_SECONDS), time.monotonic()
        with connect(*self._target) as connection:
            connection.sendall(b"".join(stream_request(tokens, FAST_RATE)))
            while frame := connection.recv(1 << 14):
                if b"weather" in frame:
                    last_text = time.monotonic()
                if frame.endswith(bystanders.END):
                    return {"statuses": {"200": 1}, "last_text_s": round(last_text - start, 2)}
        raise CcError("the fast stream was cut short")

    def _cpu_seconds(self) -> Any:
        """On a core, and waiting for one."""
        words = Path(f"/proc/{self._process.pid}/schedstat").read_text().split()
        return np.array(words[:2], dtype=float) / 1e9

    def _peak_mb(self) -> int:
        """Since the pacer's start, with that of its child."""
        processes = [self._process, *self._process.children()]
        statuses = [Path(f"/proc/{each.pid}/status").read_text() for each in processes]
        return round(sum(int(text.split("VmHWM:")[1].split()[0]) for text in statuses) * 1024 / 1e6)


@contextlib.contextmanager
def new_rig(upstream_port: int, core: int, uses_tls: bool) -> Iterator[Rig]:
    with tempfile.TemporaryDirectory() as folder:
        certificate, key = make_certificate(Path(folder))
        flags = ("--tls-cert", certificate, "--tls-key", key) if uses_tls else ()
        with PacerProcess(str(upstream_port), "--metrics-listen", "0", *flags) as pacer:
            os.sched_setaffinity(pacer.process.pid, {core})
            tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            tls.load_verify_locations(certificate)
            yield Rig(pacer, tls if uses_tls else None)


def _summary(seconds: list[float]) -> dict[str, int] | None:
    if float("inf") in seconds:
        raise CcError("a health check failed")
    if not seconds:
        return None
    return {"p50": round(1000 * float(np.median(seconds))), "max": round(1000 * max(seconds))}


def measure() -> list[dict[str, Any]]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    with own_core(realtime=False) as core, bystanders.model_server() as port:
        with new_rig(port, core, uses_tls=True) as rig:
            rounds = [rig.watch(f"One stream of {FAST_RATE} tokens/s, TLS", rig.fast_stream)]
            rounds.append(
                rig.watch(f"{BODIES} bodies of {BODY_SIZE / 1e6:g} MB, TLS", rig.large_bodies)
            )
            burst = functools.partial(rig.burst, OVERLOAD)
            rounds.append(rig.watch(f"{OVERLOAD:,} streams in a second, TLS", burst))
        with new_rig(port, core, uses_tls=False) as rig:
            for count in (128, 500, *[OVERLOAD] * WAVES):
                burst = functools.partial(rig.burst, count)
                rounds.append(rig.watch(f"{count:,} streams in a second", burst))
    return rounds


def table(results: dict[str, Any]) -> str:
    """The Markdown that docs/pacer.md shows."""
    header = ["Load", "Served", "Refused", "`/health`, ms", "A refusal, ms"]
    header += ["Gap in another stream, ms", "Peak memory, MB"]
    rounds, hardware = results["rounds"], results["hardware"]
    # Of a load that was repeated, the round whose health checks were slowest.
    slowest = {each["name"]: each for each in rounds}
    for each in rounds:
        slowest[each["name"]] = max(slowest[each["name"]], each, key=_slowest_health_check)
    rows = [
        [
            each["name"],
            each["statuses"].get("200", 0),
            sum(count for status, count in each["statuses"].items() if status != "200"),
            *(
                "{p50} ({max})".format(**each[name]) if each.get(name) else ""
                for name in ("health_ms", "refusal_ms", "neighbour_gap_ms")
            ),
            each["peak_mb"],
        ]
        for each in slowest.values()
    ]
    return (
        f"{grid(header, rows)}\n\nMedian (worst), with default settings, at {TOKENS_A_SECOND} "
        "tokens/s a stream unless stated. A repeated load shows its round with the slowest "
        f"`/health`. `{results['command']}`, on {hardware['cores']} cores of an "
        f"{hardware['cpu']}, shared with the clients."
    )


def _slowest_health_check(load: dict[str, Any]) -> int:
    return int(load["health_ms"]["max"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=RESULTS_DIR / "pacer_load.json")
    args = parser.parse_args()
    fast, bodies, *_ = rounds = measure()
    waves = rounds[-WAVES:]
    headline = {
        "fast_stream_s": fast["last_text_s"],
        "large_bodies_peak_mb": bodies["peak_mb"],
        "large_bodies_neighbour_gap_ms": bodies["neighbour_gap_ms"]["max"],
        "overload_health_worst_ms": max(each["health_ms"]["max"] for each in waves),
        "overload_unanswered": sum(each["statuses"]["0"] for each in waves),
        "overload_growth_mb": waves[-1]["peak_mb"] - waves[0]["peak_mb"],
    }
    profile = {"tokens_a_second": TOKENS_A_SECOND, "fast_seconds": FAST_SECONDS}
    write_results(
        args.output, headline, {"tls": ssl.OPENSSL_VERSION}, profile=profile, rounds=rounds
    )
    print(headline)


if __name__ == "__main__":
    try:
        main()
    except CcError as error:
        raise SystemExit(error) from None
