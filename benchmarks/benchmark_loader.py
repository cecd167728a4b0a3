"""Times weight loading: vLLM's own loaders against cc_pool, on checkpoints that it writes.

Each load is a new process. Its time includes any wait for the pool's teardown, less the time that
stock takes to build the model. Whole starts use --enforce-eager. It needs a GPU to itself, 35 GiB
of disk and of page cache, and about 18 minutes.
"""

import argparse
import json
import re
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from benchmarks.benchmark_emulator import run_for_json
from benchmarks.loader import checkpoint, report, results, summary
from benchmarks.results_file import RESULTS_DIR, read_results, write_results
from benchmarks.running import exit_code
from vllm_cc.bridge.probe.findings import SECTIONS
from vllm_cc.errors import CcError
from vllm_cc.harness.arms import STOCK, Arm
from vllm_cc.harness.cases import split_list
from vllm_cc.harness.children import Child
from vllm_cc.harness.machine import describe_device, on_cpu_preview, read_profiles
from vllm_cc.harness.server import VLLM_MODULE, Server

# Each arm's format, its options, and the package that it needs.
ARMS: dict[str, tuple[str, dict[str, Any], str]] = {
    "stock": ("auto", {}, "vllm"),
    "threads": ("auto", {"enable_multithread_load": True}, "vllm"),
    "fastsafetensors": ("fastsafetensors", {}, "fastsafetensors"),
    "runai_streamer": ("runai_streamer", {}, "runai_model_streamer"),
    "pool": ("cc_pool", {"prewarm": False}, "vllm"),
    summary.POOL_ARM: ("cc_pool", {}, "vllm"),
}
_MAX_MODEL_LEN = 512


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="benchmarks.benchmark_loader", description=__doc__)
    add = parser.add_argument
    add("--gib", type=float, nargs="+", default=[30, 3, 1], help="sizes (default: 30 3 1)")
    add("--arms", type=split_list, default=list(ARMS), help=f"of {', '.join(ARMS)}")
    add("--profile", default="h200", help="what to emulate; '' for nothing (default: h200)")
    add("--rounds", type=int, default=3, help="(default: %(default)s)")
    optional: dict[str, Any] = {"action": argparse.BooleanOptionalAction, "default": True}
    add("--cold", help="for each arm, a cold load at the largest size", **optional)
    add("--starts", help="for each arm, a whole start at the largest size", **optional)
    add("--keep", action="store_true", help="keep what --output has and this run does not repeat")
    add("--scratch", type=Path, help="write the checkpoints under this folder")
    add("--output", type=Path, default=RESULTS_DIR / "loader.json")
    args = parser.parse_args()
    if unknown := set(args.arms) - ARMS.keys():
        parser.error(f"there is no arm {min(unknown)}; these exist: {', '.join(ARMS)}")
    if args.rounds < 1 or not all(0 < gib <= 1024 for gib in args.gib):
        parser.error("--rounds must be 1 or more, and each --gib above 0 and at most 1024")
    return args


def time_loads(
    host: Arm,
    runs: list[tuple[str, Path, bool]],
    scratch: Path,
    on_load: Callable[[Any], object] = bool,
) -> list[Any]:
    jobs, answers = scratch / "jobs.json", scratch / "answers.jsonl"
    described = [
        {
            "label": {"arm": arm, "bytes": checkpoint.size_of(model), "cached": cached},
            "arguments": {"model": str(model), "max_model_len": _MAX_MODEL_LEN}
            # With no compilation, a teardown has the least time to hide in.
            | {"enforce_eager": True}
            | {"load_format": ARMS[arm][0], "model_loader_extra_config": ARMS[arm][1]},
        }
        for arm, model, cached in runs
    ]
    jobs.write_text(json.dumps(described))
    answers.write_text("")
    program = [sys.executable, "-m", "benchmarks.loader.loads", str(jobs), str(answers)]
    child = Child(host.emulated(program, scratch / "ledger"), host.environment(), scratch / "log")
    loads, is_running = list[Any](), True
    try:
        while is_running:
            time.sleep(0.5)
            is_running = child.process.poll() is None
            for line in answers.read_text().split("\n")[len(loads) : -1]:
                loads.append(json.loads(line))
                on_load(loads[-1])
    finally:
        child.stop()
    if len(loads) < len(runs):
        print(f"{len(runs) - len(loads)} loads died:\n{child.last_words()}", file=sys.stderr)
    return loads


def time_start(host: Arm, arm: str, model: Path, scratch: Path) -> dict[str, Any]:
    """vLLM profiles the memory itself here, so the KV cache shows what a loader left behind."""
    load_format, options, _ = ARMS[arm]
    words = ["serve", str(model), "--max-model-len", str(_MAX_MODEL_LEN), "--enforce-eager"]
    words += ["--load-format", load_format, "--model-loader-extra-config", json.dumps(options)]
    checkpoint.set_page_cache(model, cached=True)
    started = time.monotonic()
    server = Server(
        lambda listen: host.command(VLLM_MODULE, words + listen, scratch / "ledger"),
        host.environment(),
        scratch / "log",
    )
    try:
        server.wait_until_healthy(started + 900)
        seconds = time.monotonic() - started
    except CcError as error:
        return {"failure": str(error)[-300:].replace(str(scratch), "")}
    finally:
        server.stop()
    tokens = re.findall(r"KV cache size: ([\d,]+) tokens", server.output())[0]
    return {"seconds": seconds, "kv_cache_tokens": int(tokens.replace(",", ""))}


def probe_bandwidth(host: Arm, contexts: int, scratch: Path) -> float | None:
    probe = [sys.executable, "-m", "vllm_cc", "probe", "--json", "-o", str(scratch / "found.toml")]
    probe += ["--max-contexts", str(max(2, contexts)), "--skip", *set(SECTIONS) - {"contexts"}]
    found = run_for_json("probe", host.emulated(probe, scratch / "ledger")).get("measurements", {})
    return found.get("h2d_gbps_by_contexts", {}).get(str(contexts))


def run(args: argparse.Namespace, scratch: Path) -> bool:
    host, device = Arm(STOCK, args.profile or None), describe_device()
    arms = [arm for arm in args.arms if find_spec(ARMS[arm][2])]
    body: dict[str, Any] = {"profiles": read_profiles([host]), "loads": [], "starts": {}}
    body |= {"not_installed": [arm for arm in args.arms if arm not in arms], "bridge_gbps": None}
    earlier = results.read_earlier(args.output, device, body["profiles"]) if args.keep else None

    def save() -> None:
        figures, whole = results.summarized(results.merged(earlier, body) if earlier else body)
        write_results(args.output, figures, device, **whole)
        print(json.dumps(figures), flush=True)

    def note(load: Any) -> None:
        body["loads"].append(load)
        save()

    models = [checkpoint.write_checkpoint(gib, scratch) for gib in sorted(args.gib, reverse=True)]
    # The baseline's own range over the rounds is the noise.
    orders = [arms[n % len(arms) :] + arms[: n % len(arms)] for n in range(args.rounds)]
    runs = [(arm, model, True) for model in models for order in orders for arm in order]
    # Ours and stock first, since each takes as long as the disk does.
    pair_first = sorted(arms, key=lambda arm: arm not in (STOCK, summary.POOL_ARM))
    cold_runs = [(arm, models[0], False) for arm in pair_first if args.cold]
    time_loads(host, runs, scratch, note)
    if (row := summary.main_row(summary.summarize(body["loads"]))) and not on_cpu_preview():
        body["bridge_gbps"] = probe_bandwidth(host, row["contexts"], scratch)
        save()
    for arm in arms if args.starts else ():
        body["starts"][arm] = time_start(host, arm, models[0], scratch)
        save()
    if cold_runs:
        time_loads(host, cold_runs, scratch, note)
    print(report.table(read_results(args.output)))
    failures = [each for each in (*body["loads"], *body["starts"].values()) if "failure" in each]
    for failure in failures:
        print(f"FAILED {failure}", file=sys.stderr)
    return not failures and len(body["loads"]) == len(runs) + len(cold_runs)


def main() -> int:
    args = parse_arguments()

    def run_in_scratch() -> bool:
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            return run(args, Path(scratch))

    return exit_code("benchmark_loader", run_in_scratch)


if __name__ == "__main__":
    sys.exit(main())
