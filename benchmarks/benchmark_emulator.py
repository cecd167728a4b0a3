"""Does the emulator give the published figures? Runs the probe without and with it.

python -m benchmarks.benchmark_emulator
python -m benchmarks.benchmark_emulator --merge-only --serving RESULTS.json  # needs no GPU
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.results_file import RESULTS_DIR, read_results, write_results
from benchmarks.tables import grid
from vllm_cc.errors import CcError
from vllm_cc.native import native_file
from vllm_cc.policy.profile import Profile, load_profile

VLLM_CC = [sys.executable, "-m", "vllm_cc"]
RUN_LIMIT_S = 120
_TITLES = {
    "h2d_gbps": "Upload bandwidth of one context, GB/s",
    "d2h_gbps": "Download bandwidth of one context, GB/s",
    "small_copy_us": "A small copy, µs",
    "small_copy_streams_ratio": "A small copy on 16 streams, over one stream",
    "many_contexts_gbps": "Upload bandwidth of many contexts, GB/s",
    "matmul_ratio": "Speed of a matrix product, over no emulation",
    "counting_overhead": "Share of time that `--profile none` adds to small launches and copies",
    "unaware_ratio": "Throughput of stock with its CC path off, over gold's",
    "small_copy_16_streams_us": "A small copy on 16 streams, µs",
    "peer_gbps": "Bandwidth between contexts, GB/s",
    "kernel_launch_us": "A kernel launch, µs",
    "context_create_s": "Creating a context, s",
}


def run_for_json(label: str, command: list[str]) -> dict[str, Any]:
    """A run that fails is recorded as such, so that the others are kept."""
    start = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            output = process.communicate(timeout=RUN_LIMIT_S)[0]
        except subprocess.TimeoutExpired:
            process.terminate()  # unlike a kill, this reaches the emulated command too
            output = process.communicate()[0]
    try:
        result: dict[str, Any] = json.loads(output)
    except json.JSONDecodeError:
        result = {"failures": {"run": f"no result, and exit code {process.returncode}"}}
    result["wall_s"] = round(time.monotonic() - start, 1)
    print(f"{label}: {result['wall_s']} s", file=sys.stderr)
    return result


def headline_of(runs: dict[str, dict[str, Any]]) -> dict[str, float]:
    plain, emulated = (runs.get(name, {}).get("measurements", {}) for name in ("plain", "emulated"))
    copied = (
        "h2d_gbps",
        "d2h_gbps",
        "small_copy_us",
        "small_copy_16_streams_us",
        "peer_gbps",
        "kernel_launch_us",
        "context_create_s",
    )
    headline = {key: emulated[key] for key in copied if key in emulated}
    if "many_h2d_gbps" in emulated:
        headline["many_contexts_gbps"] = emulated["many_h2d_gbps"]
    if "small_copy_us" in emulated:
        flatness = emulated["small_copy_16_streams_us"] / emulated["small_copy_us"]
        headline["small_copy_streams_ratio"] = round(flatness, 4)
    if "matmul_tflops" in plain and "matmul_tflops" in emulated:
        headline["matmul_ratio"] = round(emulated["matmul_tflops"] / plain["matmul_tflops"], 4)
    if "overhead" in runs.get("counting", {}):
        headline["counting_overhead"] = round(runs["counting"]["overhead"], 4)
    return headline


def targets_of(profile: Profile) -> dict[str, tuple[float, float | None]]:
    def within(share: float, value: float) -> tuple[float, float]:
        return round(value * (1 - share), 3), round(value * (1 + share), 3)

    return {
        "h2d_gbps": within(0.1, profile.h2d_gbps),
        "d2h_gbps": within(0.1, profile.d2h_gbps),
        "small_copy_us": within(0.2, profile.toll_us),
        "small_copy_streams_ratio": within(0.1, 1),
        "many_contexts_gbps": within(1 / 7, profile.many_h2d_gbps),
        "matmul_ratio": (0.99, None),
        "counting_overhead": (-0.02, 0.02),
        "unaware_ratio": (0.65, 0.90),  # the range seen on real hardware
    }


def measure(profile_name: str, max_contexts: int, output: Path) -> None:
    targets = targets_of(profile := load_profile(profile_name))
    native_file("emulator/libcuda.so.1")  # fail now, not after the first run
    runs: dict[str, dict[str, Any]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        probe = [*VLLM_CC, "probe", "--json", "--output", f"{scratch}/probe.toml", "--max-contexts"]
        emulate = [*VLLM_CC, "emulate", "--profile"]
        commands = {
            "emulated": [*emulate, profile_name, "--", *probe, str(max_contexts)],
            # Without CC, contexts add no bandwidth, so a few show as much as many.
            "plain": [*probe, "2"],
            "counting": [
                *emulate,
                "none",
                "--",
                sys.executable,
                "-m",
                "benchmarks.emulator.counting_cost",
            ],
        }
        for label, command in commands.items():
            runs[label] = run_for_json(label, command)
            gpu = next((run["gpu"] for run in runs.values() if "gpu" in run), None)
            if gpu:  # with none, an earlier results file is left as it is
                body = {"profile": profile.name, "emulated": True, "targets": targets, "runs": runs}
                write_results(output, headline_of(runs), {"gpu": gpu}, **body)
    if not gpu:
        raise CcError("the probe gave no result; the messages above say why")


def read_unaware_ratio(serving: Path) -> dict[str, Any]:
    document = read_results(serving)
    ratio = document.get("headline", {}).get("unaware_ratio")
    if not isinstance(ratio, int | float):
        raise CcError(f"the headline of {serving} has no unaware_ratio: run the unaware arm too")
    origin = {key: document.get(key) for key in ("command", "hardware", "profile")}
    return {"file": serving.name, "unaware_ratio": ratio} | origin


def merge_serving(output: Path, serving: dict[str, Any]) -> None:
    """Edits the file in place, so that it keeps the command and hardware of its GPU run."""
    document = read_results(output)
    document["headline"]["unaware_ratio"] = serving["unaware_ratio"]
    document["serving"] = serving
    draft = output.with_name(output.name + ".part")
    draft.write_text(json.dumps(document, indent=1) + "\n")
    draft.replace(output)


def table(document: dict[str, Any]) -> str:
    headline, targets = document["headline"], document["targets"]
    rows = []
    for key in dict.fromkeys([*targets, *headline]):
        wanted = verdict = ""
        if key in targets and key in headline:
            least, most = targets[key]
            met = least <= headline[key] and (most is None or headline[key] <= most)
            wanted = f"at least {least:g}" if most is None else f"{least:.3g} to {most:.3g}"
            verdict = "met" if met else "**missed**"
        figure = f"{headline[key]:.3g}" if key in headline else "not measured"
        rows.append((_TITLES.get(key, key), figure, wanted, verdict))
    lines = [grid(("Figure", "Emulated", "Target", ""), rows)]
    caption = f"Profile `{document['profile']}`, emulated on {document['hardware']['gpu']}."
    return "\n".join([caption, "", *lines])


def report(document: dict[str, Any]) -> bool:
    """Prints each figure against its target. Returns whether every section ran."""
    print(table(document))
    failures = [
        f"FAILED {label}, {section}: {reason}"
        for label, run in document["runs"].items()
        for section, reason in run.get("failures", {}).items()
    ]
    print(*failures, sep="\n")
    return not failures


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--profile", default="h200", metavar="NAME|FILE")
    parser.add_argument("--max-contexts", type=int, default=24, metavar="N")
    parser.add_argument("--serving", type=Path, metavar="FILE", help="take unaware_ratio from here")
    parser.add_argument("--merge-only", action="store_true", help="only add --serving to --output")
    parser.add_argument(
        "--output", type=Path, default=RESULTS_DIR / "emulator.json", metavar="FILE"
    )
    args = parser.parse_args(argv)
    if args.merge_only and not args.serving:
        parser.error("--merge-only needs --serving")
    try:
        serving = args.serving and read_unaware_ratio(args.serving)
        if not args.merge_only:
            measure(args.profile, args.max_contexts, args.output)
        if serving:
            merge_serving(args.output, serving)
        return 0 if report(read_results(args.output)) else 1
    except CcError as error:
        print(f"benchmark_emulator: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
