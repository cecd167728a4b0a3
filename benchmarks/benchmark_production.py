"""Speed of hybrids, MLA and experts: while every request decodes, and with chat-like traffic.

All the servers start at once, and then one is measured at a time. See docs/benchmarks.md.
"""

import argparse
import math
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.production import report, rounds, summary
from benchmarks.production.arms import UNEMULATED, arms_for, read_arms, server_of
from benchmarks.production.cases import CASES, FEW, MANY, POISSON, STEADY, TRAFFIC, Case
from benchmarks.production.deployments import DEPLOYMENTS, PRODUCTION
from benchmarks.production.record import Record
from benchmarks.production.servers import Servers
from benchmarks.results_file import RESULTS_DIR, read_results
from benchmarks.running import exit_code
from vllm_cc.commands.options import number_from, seconds, writable
from vllm_cc.errors import CcError
from vllm_cc.harness.arms import CC_AWARE, GOLD
from vllm_cc.harness.cases import split_list
from vllm_cc.harness.machine import on_cpu_preview
from vllm_cc.harness.tunings import BEST_STOCK, CANDIDATES, TUNINGS
from vllm_cc.policy.profile import load_profile

_GROUPS = {"steady": STEADY, "traffic": TRAFFIC} | {name: (case,) for name, case in CASES.items()}
_ARMS = f"{GOLD},{CC_AWARE},{UNEMULATED}"


class Job(NamedTuple):
    shape: str
    case: Case
    arms: list[str]
    # What a search found for it.
    best: dict[str, Any] | None


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks.benchmark_production", description=__doc__)
    add = parser.add_argument
    add("--shape", action="append", help=f"any of {', '.join(DEPLOYMENTS)} (the first four)")
    add("--case", action="append", help=f"any of {', '.join(_GROUPS)} (all)")
    add(
        "--arms",
        help=f"({_ARMS}). Also a variant, stock, {BEST_STOCK}, or stock with any of "
        f"+{', +'.join(TUNINGS)}",
    )
    add("--steady-arms", help="for the steady cases (the same)")
    add("--search", action="store_true", help=f"find {BEST_STOCK}, among --arms or our candidates")
    add("--searched", type=Path, default=RESULTS_DIR / "best_stock.json", help="a search's output")
    add("--profile", default="h200")
    add("--rounds", type=number_from(1, 100), default=5)
    add("--tokens", type=number_from(8, 800), default=512, help="for each steady request")
    add("--seconds", type=seconds, default=math.inf, help="after which no further case begins")
    add("--start-seconds", type=seconds, default=900, help="after which a start has failed")
    add("--estimate", action="store_true", help="say how much GPU memory it needs, and stop")
    add("--logs", type=Path, help="keep the servers' logs in this folder")
    add("--output", type=Path, help="(results/production.json, or a search's file)")
    add("--keep", action="store_true", help="keep the cases in the output that are not run again")
    args = parser.parse_args(words)
    for flag, known in (("shape", DEPLOYMENTS), ("case", _GROUPS)):
        names = split_list(",".join(getattr(args, flag) or []).lower())
        if unknown := [name for name in names if name not in known]:
            parser.error(f"--{flag} is any of {', '.join(known)}, and not {unknown[0]}")
        setattr(args, flag, list(dict.fromkeys(names)))
    args.output = args.output or (args.searched if args.search else RESULTS_DIR / "production.json")
    return args


def plan(args: argparse.Namespace) -> list[Job]:
    """Every shape's steady cases come first."""
    wanted = {case for name in args.case for case in _GROUPS[name]}
    wanted = (wanted or {FEW, MANY}) - {POISSON} if args.search else wanted or set(CASES.values())
    listed = args.arms or (",".join(CANDIDATES) if args.search else _ARMS)
    asked = [read_arms(text, args.search) for text in (args.steady_arms or listed, listed)]
    needs_search = any(BEST_STOCK in arms for arms in asked)
    searched = read_results(args.searched).get("shapes", {}) if needs_search else {}
    jobs = []
    for group, arms in zip((STEADY, TRAFFIC), asked, strict=True):
        for shape in args.shape or PRODUCTION:
            for case in (c for c in group if c in wanted and c in DEPLOYMENTS[shape].cases):
                found = searched.get(shape, {}).get(str(case), {}) if BEST_STOCK in arms else {}
                best = found.get("best_stock")
                jobs.append(Job(shape, case, arms_for(case, arms, best), best))
    if not jobs:
        raise CcError("none of these shapes has any of these cases")
    if needs_search and not any(job.best for job in jobs):
        raise CcError(f"{args.searched} has none of these cases. Run them with --search first")
    return jobs


def _needs(jobs: list[Job]) -> dict[str, tuple[list[Case], list[str]]]:
    """Each shape's cases and servers."""
    found: dict[str, tuple[list[Case], list[str]]] = {}
    for job in jobs:
        cases, kinds = found.setdefault(job.shape, ([], []))
        cases.append(job.case)
        kinds += [kind for kind in dict.fromkeys(map(server_of, job.arms)) if kind not in kinds]
    return found


def estimate(jobs: list[Job]) -> str:
    lines, in_all = [], 0.0
    for shape, (cases, kinds) in _needs(jobs).items():
        in_all += len(kinds) * (each := DEPLOYMENTS[shape].server_gib(cases))
        lines.append(f"{shape}: about {each:.1f} GiB for each of {', '.join(kinds)}")
    return "\n".join([*lines, f"In all, about {in_all:.0f} GiB of GPU memory"])


class Session:
    def __init__(self, args: argparse.Namespace, jobs: list[Job]) -> None:
        self._args, self._jobs, self._began = args, jobs, time.monotonic()
        profile = None if on_cpu_preview() else load_profile(args.profile)
        self._record = Record(writable(args.output), profile, args.keep)
        self._fleet = {s: Servers(s, cases, profile) for s, (cases, _) in _needs(jobs).items()}
        self.all_well, self.has_saved = True, False

    def run(self) -> None:
        with ExitStack() as stack:
            folder = self._args.logs or Path(stack.enter_context(tempfile.TemporaryDirectory()))
            folder.mkdir(parents=True, exist_ok=True)
            # It closes last, since its threads end only once the servers have.
            pool = stack.enter_context(ThreadPoolExecutor(len(self._fleet)))
            for shape, (_, kinds) in _needs(self._jobs).items():
                self._fleet[shape].start(kinds, folder, stack)
            for servers in self._fleet.values():
                stack.callback(servers.ask_to_stop)
            deadline = self._began + min(self._args.start_seconds, self._args.seconds)
            ready = pool.map(lambda s: s.warm_up(self._args.tokens, deadline), self._fleet.values())
            self.all_well = all(list(ready))
            self._say("The servers are warm")
            for job in self._jobs:
                self._try(job, self._fleet[job.shape])

    def _try(self, job: Job, servers: Servers) -> None:
        title = f"{job.shape}, {job.case}"
        if len(arms := list(filter(servers.has, job.arms))) < 2:
            self._say(f"{title}: left out, for want of servers")
        elif time.monotonic() - self._began > self._args.seconds:
            self._say(f"{title}: left out, for want of time")
        else:
            try:
                self._say(f"{title}: {self._measure(job, servers, arms)}")
            except (CcError, OSError) as error:
                print(f"FAILED {title}: {error}", file=sys.stderr, flush=True)
                self.all_well = False
                if isinstance(error, OSError):
                    servers.stop()  # One has died or hung, and would cost each later case the wait.

    def _measure(self, job: Job, servers: Servers, arms: list[str]) -> str:
        record, counts = self._record, (self._args.rounds, self._args.tokens)
        is_new = record.find(job.shape, job.case) is None
        for measured in rounds.measure(servers, job.case, arms, job.best, record, *counts):
            # Half a case is better than none, but must not replace a whole one.
            if is_new or len(measured["rounds"]) == self._args.rounds:
                record.save(job.shape, job.case, measured)
                self.has_saved = True
        speeds = [f"{arm} {summary.typical(measured, arm, 'tokens_per_s'):,.0f}" for arm in arms]
        return "; ".join([f"{', '.join(speeds)} tokens/s", *summary.doubts(measured)])

    def _say(self, text: str) -> None:
        print(f"{time.monotonic() - self._began:4.0f} s  {text}", flush=True)


def run(args: argparse.Namespace) -> bool:
    jobs = plan(args)
    print(estimate(jobs), flush=True)
    if args.estimate:
        return True
    session = Session(args, jobs)
    session.run()
    if session.has_saved:
        tables = [] if args.search else [report.steady_table, report.traffic_table]
        tables += [report.steps_table, report.best_stock_table, report.servers_table]
        document = read_results(args.output)
        print("", *filter(None, (table(document) for table in tables)), sep="\n\n")
    return session.all_well


def main() -> int:
    return exit_code("benchmark_production", lambda: run(parse_arguments(sys.argv[1:])))


if __name__ == "__main__":
    sys.exit(main())
