"""Measures `vllm-cc link` between two network namespaces of this machine. Needs root.

The load is iperf3's, ping's and stress-ng's. The observer is tcpdump, on the switch.
"""

import argparse
import contextlib
import json
import os
import re
import signal
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import ks_2samp

from benchmarks.link.observer import SETTLE_SECONDS, Pair, other_cores_now
from benchmarks.link.testbed import Testbed, missing_requirement, output_of, running
from benchmarks.results_file import RESULTS_DIR, write_results
from benchmarks.tables import grid

RATE_MBIT = 100
RATE_LADDER_MBIT = (
    100,
    125,
    150,
    175,
    200,
    250,
    300,
    400,
    500,
    600,
    800,
    1000,
    1500,
    2000,
    3000,
    4000,
)
HELD_SHARE, HELD_GOODPUT_SHARE = 0.99, 0.8
PINGS = 500
QUIET_CORES = 0.1
HOG = ["stress-ng", "--quiet", "--temp-path", "/tmp", "--cpu", "0", "--stream", "0", "--fork", "0"]


class Quiet:
    """Measures on a fresh pair, and again if other programs ran, whatever the result was."""

    def __init__(self, phase_seconds: float, patience_seconds: float) -> None:
        self._phase_seconds = phase_seconds
        self._deadline = time.monotonic() + patience_seconds
        self.discarded: list[dict[str, Any]] = []

    def measure(self, rate_mbit: int, measure: Callable[[Pair], dict[str, Any]]) -> dict[str, Any]:
        while True:
            while time.monotonic() < self._deadline and other_cores_now() > QUIET_CORES:
                pass
            with Testbed() as testbed:
                result = measure(Pair(testbed, rate_mbit, self._phase_seconds))
            print(result, flush=True)
            if result["other_cores"] <= QUIET_CORES or time.monotonic() > self._deadline:
                return result
            self.discarded.append(result)


def cells_a_second(gaps: np.ndarray) -> float:
    return float(10**9 / gaps.mean())


def compare(idle: np.ndarray, other: np.ndarray) -> dict[str, float]:
    return {
        "gap_ks": float(ks_2samp(idle, other, method="asymp").statistic),
        "rate_difference": abs(cells_a_second(other) / cells_a_second(idle) - 1),
    }


def describe(gaps: np.ndarray) -> dict[str, float]:
    percentiles = {
        f"gap_p{p}_us": float(np.percentile(gaps, p)) / 1000 for p in (0, 1, 50, 99, 100)
    }
    return {"cells_a_second": cells_a_second(gaps), **percentiles}


def measure_round(pair: Pair) -> dict[str, Any]:
    goodputs: list[float] = []
    seen = {
        "idle": pair.observe(contextlib.nullcontext()),
        "busy": pair.observe(pair.saturated(goodputs)),
        "idle_again": pair.observe(contextlib.nullcontext()),
        "hog": pair.observe(running(pair.near.guarded_command(*HOG))),
    }
    phases = {
        name: describe(phase.gaps)
        | compare(seen["idle"].gaps, phase.gaps)
        | {"link_cores": phase.link_cores}
        for name, phase in seen.items()
    }
    return {
        "other_cores": max(phase.other_cores for phase in seen.values()),
        "goodput_share": goodputs[0] / (RATE_MBIT * 10**6),
        "realtime": pair.near.status()["realtime"],
        **phases,
    }


def round_trip_ms(command: list[str]) -> dict[str, float]:
    times = [float(each) for each in re.findall(r"time=([\d.]+) ms", output_of(command))]
    return {"median": statistics.median(times), "p99": float(np.percentile(times, 99))}


def measure_round_trips(pair: Pair) -> dict[str, Any]:
    ping = ["ping", "-n", "-c", str(PINGS), "-i", "0.005"]
    inside = pair.near.guarded_command(*ping, pair.far.address)
    trips = {
        "without_link": round_trip_ms(pair.near.command(*ping, pair.far.outer_address)),
        "idle": round_trip_ms(inside),
    }
    with pair.saturated([]):
        time.sleep(SETTLE_SECONDS)
        trips["saturated"] = round_trip_ms(inside)
        return trips | {"other_cores": other_cores_now(pair.pids)}


def pin(pid: int, core: int) -> None:
    for thread in Path(f"/proc/{pid}/task").iterdir():
        os.sched_setaffinity(int(thread.name), {core})


def measure_step(pair: Pair) -> dict[str, Any]:
    cores, rate_mbit = sorted(os.sched_getaffinity(0)), pair.rate_mbit
    pin(pair.pids[0], cores[0])
    pin(pair.pids[1], cores[-1])
    goodputs: list[float] = []
    gaps, _, other_cores = pair.observe(pair.saturated(goodputs))
    sent = cells_a_second(gaps) * pair.near.status()["cell_size"] * 8 / (rate_mbit * 10**6)
    goodput = goodputs[0] / (rate_mbit * 10**6)
    return {
        "mbit": rate_mbit,
        "held": sent >= HELD_SHARE and goodput >= HELD_GOODPUT_SHARE,
        "sent_share": sent,
        "goodput_share": goodput,
        "other_cores": other_cores,
    }


def climb_ladder(quiet: Quiet) -> list[dict[str, Any]]:
    """Raises the rate, with each node on one core, until a step is not held."""
    steps: list[dict[str, Any]] = []
    for rate in RATE_LADDER_MBIT:
        steps.append(quiet.measure(rate, measure_step))
        if not steps[-1]["held"]:
            break
    return steps


def table(results: dict[str, Any]) -> str:
    headline, rounds, hardware = results["headline"], results["rounds"], results["hardware"]

    def spread(phase: str, figure: str, digits: int) -> str:
        each = [one[phase][figure] if phase else one[figure] for one in rounds]
        low, middle, high = min(each), statistics.median(each), max(each)
        return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"

    def trip(case: str) -> str:
        times = results["round_trip_ms"][case]
        return f"{times['median']:.2f} ms (p99 {times['p99']:.2f})"

    rows = {
        "TCP goodput, as a share of the rate": spread("", "goodput_share", 3),
        "Change in cell rate, idle to saturated": spread("busy", "rate_difference", 4),
        "Change in cell rate, idle to idle": spread("idle_again", "rate_difference", 4),
        "Change in cell rate, idle to a guarded CPU hog": spread("hog", "rate_difference", 4),
        "KS statistic of gaps, idle against saturated": spread("busy", "gap_ks", 3),
        "KS statistic of gaps, idle against idle": spread("idle_again", "gap_ks", 3),
        "KS statistic of gaps, idle against a guarded CPU hog": spread("hog", "gap_ks", 3),
        "Longest gap when idle, in µs": spread("idle", "gap_p100_us", 0),
        "Longest gap under a guarded CPU hog, in µs": spread("hog", "gap_p100_us", 0),
        "Round trip without the link": trip("without_link"),
        "Round trip, link idle": trip("idle"),
        "Round trip, link saturated": trip("saturated"),
        "CPU that an idle node uses": f"{headline['idle_cores']:.2f} cores",
        "Highest rate that one core holds": f"{headline['highest_rate_mbit']} Mbit/s",
    }
    method = (
        f"`{results['command']}`, at {results['rate_mbit']} Mbit/s between two network "
        f"namespaces of one machine ({hardware['cpu']}, {hardware['cores']} cores, "
        f"{results['openssl']}), without CC. Median (range) of {len(rounds)} rounds of "
        f"{results['seconds']:g} s a phase. Saturated is iperf3 both ways at once, and the hog is "
        "stress-ng on every core. Gaps between cells are from tcpdump. A rate is held if "
        f"{HELD_SHARE:.0%} of cells leave and goodput is {HELD_GOODPUT_SHARE:.0%} of the rate. "
        "Other processes used at most "
        f"{max(one['other_cores'] for one in [*rounds, *results['ladder']]):.2f} cores."
    )
    if repeats := len(results["discarded"]):
        method += f" {repeats} measurements were repeated because they used more."
    return grid(("Figure", "Measured"), rows.items()) + "\n\n" + method


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=5, help="of each phase")
    parser.add_argument(
        "--patience", type=int, default=1200, help="seconds in which disturbed rounds are repeated"
    )
    parser.add_argument("--output", type=Path, default=RESULTS_DIR / "link.json")
    args = parser.parse_args()
    if args.rounds < 1 or args.seconds < 1:
        parser.error("--rounds and --seconds must be at least 1")
    if reason := missing_requirement("iperf3", "ping", "stress-ng", "tcpdump", "openssl"):
        sys.exit(f"benchmark_link: {reason}")

    load_average = os.getloadavg()[0]
    # As an exception, so that the links and namespaces are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    quiet = Quiet(args.seconds, args.patience)
    rounds = [quiet.measure(RATE_MBIT, measure_round) for _ in range(args.rounds)]
    round_trips = quiet.measure(RATE_MBIT, measure_round_trips)
    ladder = climb_ladder(quiet)

    def median(phase: str, figure: str) -> float:
        return statistics.median(one[phase][figure] for one in rounds)

    headline = {
        "goodput_share": statistics.median(one["goodput_share"] for one in rounds),
        "rate_difference": median("busy", "rate_difference"),
        "gap_ks": median("busy", "gap_ks"),
        "gap_ks_idle_twice": median("idle_again", "gap_ks"),
        "gap_ks_cpu_hog": median("hog", "gap_ks"),
        "rate_difference_cpu_hog": median("hog", "rate_difference"),
        "round_trip_ms": round_trips["idle"]["median"],
        "idle_cores": median("idle", "link_cores"),
        "highest_rate_mbit": max((step["mbit"] for step in ladder if step["held"]), default=0),
    }
    write_results(
        args.output,
        headline,
        openssl=" ".join(output_of(["openssl", "version"]).split()[:2]),
        rate_mbit=RATE_MBIT,
        kernel_preemption=re.findall(r"preempt=(\w+)", Path("/proc/cmdline").read_text()),
        seconds=args.seconds,
        load_average_before=load_average,
        niceness=os.nice(0),
        round_trip_ms=round_trips,
        rounds=rounds,
        ladder=ladder,
        discarded=quiet.discarded,
    )
    print(json.dumps(headline, indent=1))


if __name__ == "__main__":
    main()
