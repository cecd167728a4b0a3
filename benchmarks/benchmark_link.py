"""Measures `vllm-cc link` between two network namespaces of this machine. Needs root.

The load is iperf3's, ping's and stress-ng's. The observer is tcpdump, on the switch.
"""

import argparse
import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import ks_2samp

from benchmarks.link_testbed import Testbed, missing_requirement, output_of, running
from benchmarks.results_file import RESULTS_DIR, write_results
from vllm_cc.errors import CcError

RATE_MBIT = 100
RATE_LADDER_MBIT = (100, 150, 200, 300, 400, 500, 600, 800, 1000, 1500, 2000, 3000, 4000)
HELD_SHARE, HELD_GOODPUT_SHARE = 0.99, 0.8
PINGS = 500
SETTLE_SECONDS = 1.0
HOG = ["stress-ng", "--quiet", "--temp-path", "/tmp", "--cpu", "0", "--stream", "0", "--fork", "0"]


class Observation(NamedTuple):
    gaps: np.ndarray  # between packets, in nanoseconds
    link_cores: float
    other_cores: float  # what the rest of the machine used meanwhile; it should be near zero


class Pair:
    """Two nodes with a link between them. The observer watches `near`."""

    def __init__(self, testbed: Testbed, rate_mbit: int, seconds: float) -> None:
        self.testbed, self.seconds = testbed, seconds
        self.near, self.far = testbed.machine(), testbed.machine()
        testbed.join(self.near, self.far, rate=f"{rate_mbit} Mbit/s")
        self.pids = [machine.status()["pid"] for machine in (self.near, self.far)]
        command = self.far.guarded_command("iperf3", "--server", "--forceflush", "--interval", "0")
        server = testbed.start(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        if not any("listening" in line for line in server.stdout or ()):
            raise CcError("iperf3 did not start")
        threading.Thread(target=list, args=(server.stdout,), daemon=True).start()

    def observe(self, load: contextlib.AbstractContextManager[Any]) -> Observation:
        """Watches for a window of time that lies inside the load."""
        with self.testbed.capture(self.near) as packets, load:
            time.sleep(SETTLE_SECONDS)
            before, start = cpu_seconds(), time.time_ns()
            time.sleep(self.seconds)
            end, after = time.time_ns(), cpu_seconds()
        if len(sizes := {packet.size for packet in packets}) != 1:
            raise CcError(f"the wire showed packets of sizes {sorted(sizes)}")
        cores = {
            pid: max(used - before.get(pid, 0), 0) / self.seconds for pid, used in after.items()
        }
        return Observation(
            np.diff([each.nanoseconds for each in packets if start <= each.nanoseconds < end]),
            link_cores=cores[self.pids[0]],
            other_cores=sum(used for pid, used in cores.items() if pid not in self.pids),
        )

    @contextlib.contextmanager
    def saturated(self, goodputs: list[float]) -> Iterator[None]:
        """TCP both ways at once. Appends the slower way's goodput, in bits a second."""
        seconds = str(round(self.seconds + 2 * SETTLE_SECONDS))
        words = ["iperf3", "--client", self.far.address, "--bidir", "--json", "--time", seconds]
        with running(self.near.guarded_command(*words), stdout=subprocess.PIPE) as client:
            yield
            totals = json.loads(client.communicate()[0])["end"]
        ways = ("sum_received", "sum_received_bidir_reverse")
        goodputs.append(min(totals[way]["bits_per_second"] for way in ways))


def cpu_seconds() -> dict[int, float]:
    """By process, for all but this benchmark's own process group."""
    used = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(int(process.name)) != os.getpgrp():
                threads = [path.read_text() for path in process.glob("task/*/schedstat")]
                used[int(process.name)] = sum(int(each.split()[0]) for each in threads) / 10**9
    return used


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
        **phases,
    }


def round_trip_ms(command: list[str]) -> dict[str, float]:
    times = [float(each) for each in re.findall(r"time=([\d.]+) ms", output_of(command))]
    return {"median": statistics.median(times), "p99": float(np.percentile(times, 99))}


def measure_round_trips(pair: Pair) -> dict[str, dict[str, float]]:
    ping = ["ping", "-n", "-c", str(PINGS), "-i", "0.005"]
    inside = pair.near.guarded_command(*ping, pair.far.address)
    trips = {
        "without_link": round_trip_ms(pair.near.command(*ping, pair.far.outer_address)),
        "idle": round_trip_ms(inside),
    }
    with pair.saturated([]):
        time.sleep(SETTLE_SECONDS)
        return trips | {"saturated": round_trip_ms(inside)}


def pin(pid: int, core: int) -> None:
    for thread in Path(f"/proc/{pid}/task").iterdir():
        os.sched_setaffinity(int(thread.name), {core})


def climb_ladder(seconds: float) -> list[dict[str, Any]]:
    """Raises the rate, with each node on one core, until the cells or the goodput fall behind."""
    steps = []
    cores = sorted(os.sched_getaffinity(0))
    for rate in RATE_LADDER_MBIT:
        with Testbed() as testbed:
            pair = Pair(testbed, rate, seconds)
            pin(pair.pids[0], cores[0])
            pin(pair.pids[1], cores[-1])
            goodputs: list[float] = []
            gaps, _, other_cores = pair.observe(pair.saturated(goodputs))
            sent = cells_a_second(gaps) * pair.near.status()["cell_size"] * 8 / (rate * 10**6)
            goodput = goodputs[0] / (rate * 10**6)
        held = sent >= HELD_SHARE and goodput >= HELD_GOODPUT_SHARE
        shares = {"sent_share": sent, "goodput_share": goodput, "other_cores": other_cores}
        steps.append({"mbit": rate, "held": held, **shares})
        print(steps[-1], flush=True)
        # One miss can be the machine's doing, so it takes two in a row to stop.
        if len(steps) > 1 and not held and not steps[-2]["held"]:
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
        "TCP goodput, as a share of the rate (`goodput_share`)": spread("", "goodput_share", 3),
        "Change in cell rate, idle to saturated (`rate_difference`)": spread(
            "busy", "rate_difference", 4
        ),
        "Change in cell rate, idle to idle": spread("idle_again", "rate_difference", 4),
        "Change in cell rate, idle to a guarded CPU hog": spread("hog", "rate_difference", 4),
        "KS statistic of gaps, idle against saturated (`gap_ks`)": spread("busy", "gap_ks", 3),
        "KS statistic of gaps, idle against idle": spread("idle_again", "gap_ks", 3),
        "KS statistic of gaps, idle against a guarded CPU hog": spread("hog", "gap_ks", 3),
        "Round trip without the link": trip("without_link"),
        "Round trip, link idle": trip("idle"),
        "Round trip, link saturated": trip("saturated"),
        "CPU that an idle node uses": f"{headline['idle_cores']:.2f} cores",
        "Highest rate that one core holds": f"{headline['highest_rate_mbit']} Mbit/s",
    }
    method = (
        f"Measured by `{results['command']}` at {results['rate_mbit']} Mbit/s, between two network "
        f"namespaces of one ordinary machine ({hardware['cpu']}, {hardware['cores']} cores, "
        f"{results['openssl']}), not under CC. Figures with a range are the median, lowest and "
        f"highest of {len(rounds)} rounds of {results['seconds']:g} s a phase. Saturated is iperf3 "
        "both ways at once, and the slower way counts. The hog is stress-ng's CPU, memory and fork "
        "load on every core. Gaps are from tcpdump, in nanoseconds. A rate is held if, saturated "
        f"and with each node pinned to one core, {HELD_SHARE:.0%} of cells leave and goodput is "
        f"{HELD_GOODPUT_SHARE:.0%} of the rate. Other processes used at most "
        f"{max(one['other_cores'] for one in rounds):.2f} cores in any phase."
    )
    lines = ["| Figure | Measured |", "|---|---|", *(f"| {a} | {b} |" for a, b in rows.items())]
    return "\n".join([*lines, "", method])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=5, help="of each phase")
    parser.add_argument("--output", type=Path, default=RESULTS_DIR / "link.json")
    args = parser.parse_args()
    if args.rounds < 1 or args.seconds < 1:
        parser.error("--rounds and --seconds must be at least 1")
    if reason := missing_requirement("iperf3", "ping", "stress-ng", "tcpdump", "openssl"):
        sys.exit(f"benchmark_link: {reason}")

    load_average = os.getloadavg()[0]
    rounds = []
    with Testbed() as testbed:
        pair = Pair(testbed, RATE_MBIT, args.seconds)
        status = pair.near.status()
        round_trips = measure_round_trips(pair)
        for _ in range(args.rounds):
            rounds.append(measure_round(pair))
            print(rounds[-1], flush=True)
    ladder = climb_ladder(args.seconds)

    def median(phase: str, figure: str) -> float:
        return statistics.median(one[phase][figure] for one in rounds)

    headline = {
        "goodput_share": statistics.median(one["goodput_share"] for one in rounds),
        "rate_difference": median("busy", "rate_difference"),
        "gap_ks": median("busy", "gap_ks"),
        "gap_ks_idle_twice": median("idle_again", "gap_ks"),
        "gap_ks_cpu_hog": median("hog", "gap_ks"),
        "round_trip_ms": round_trips["idle"]["median"],
        "idle_cores": median("idle", "link_cores"),
        "highest_rate_mbit": max((step["mbit"] for step in ladder if step["held"]), default=0),
    }
    write_results(
        args.output,
        headline,
        openssl=" ".join(output_of(["openssl", "version"]).split()[:2]),
        rate_mbit=RATE_MBIT,
        cell_size=status["cell_size"],
        realtime=status["realtime"],
        seconds=args.seconds,
        load_average_before=load_average,
        round_trip_ms=round_trips,
        rounds=rounds,
        ladder=ladder,
    )
    print(json.dumps(headline, indent=1))


if __name__ == "__main__":
    main()
