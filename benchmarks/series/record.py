"""series.json: the runs of `vllm-cc bench` by shape and trial, and the comparison of tokens."""

from pathlib import Path
from typing import Any

from benchmarks.results_file import write_results
from benchmarks.series.trials import DECODE, SERIES
from vllm_cc.bench.record import read_runs
from vllm_cc.bench.summary import Run, summarize
from vllm_cc.bench.verdicts import verdicts
from vllm_cc.errors import CcError

# Its figures have no prefix in the headline.
MAIN = f"8b-{DECODE}"


class Record:
    """Made before anything starts, so that a file which it can't take costs no measurements."""

    def __init__(self, path: Path, keep: bool, hardware: dict[str, Any]) -> None:
        self._path, self._keep, self._hardware = path, keep, hardware
        self._earlier, _ = self._kept()

    def require_same_gpu(self, label: str) -> None:
        device = self._earlier.get(label, {}).get("device", self._hardware["gpu"])
        if device != self._hardware["gpu"]:
            raise CcError(f"--keep: {label} has rounds from {device}, not {self._hardware['gpu']}")

    def save_run(self, label: str, run: Run) -> Run:
        """Called after each round, with all of this start's rounds."""
        run = _pooled(self._earlier.get(label), run)
        runs, tokens = self._kept()
        self._write(runs | {label: run}, tokens)
        return run

    def save_tokens(self, tokens: dict[str, Any]) -> None:
        self._write(self._kept()[0], tokens)

    def _kept(self) -> tuple[dict[str, Run], dict[str, Any] | None]:
        """Read each time, since another trial may be running."""
        held = read_runs(self._path) if self._path.exists() else None
        if held and "tokens" not in held:
            raise CcError(f"{self._path} is not the results of benchmark_series")
        return (held["runs"], held["tokens"]) if held and self._keep else ({}, None)

    def _write(self, runs: dict[str, Run], tokens: dict[str, Any] | None) -> None:
        write_results(self._path, headline(runs, tokens), self._hardware, runs=runs, tokens=tokens)


def _pooled(earlier: Run | None, run: Run) -> Run:
    """A ratio is taken within its round, so rounds of several starts count alike.

    Those of a patch that has changed since are left out.
    """
    run = {name: part for name, part in run.items() if name != "unfinished"}
    if earlier is None or earlier["profiles"] != run["profiles"]:
        return run
    digests = earlier["digests"] | run["digests"]
    stale = {arm for arm, digest in earlier["digests"].items() if digest != digests[arm]}
    kept = [
        each | {"arms": {arm: found for arm, found in each["arms"].items() if arm not in stale}}
        for each in earlier["rounds"]
    ]
    rounds = [each | {"round": number} for number, each in enumerate(kept + run["rounds"])]
    failures = {a: why for a, why in earlier["failures"].items() if a not in run["arms"]}
    failures |= run["failures"]
    run |= {
        "earlier_commands": [*earlier.get("earlier_commands", []), earlier["command"]],
        "arms": earlier["arms"] | run["arms"],
        "digests": digests,
        "failures": failures,
        "rounds": rounds,
        "summary": summarize(rounds, set(failures)),
    }
    return run | {"verdicts": list(verdicts(run))}


def headline(runs: dict[str, Run], tokens: dict[str, Any] | None) -> dict[str, float]:
    figures = {}
    for label, run in runs.items():
        prefix = "" if label == MAIN else f"{label}_"
        for row in run["summary"]:
            name = row["arm"].partition("@")[0]
            if "vs_itself" in row:
                figures[f"{prefix}baseline_spread"] = max(abs(r - 1) for r in row["vs_itself"])
            elif "vs_stock" in row:
                own = "" if name == SERIES else f"{name}_"
                figures[f"{prefix}{own}vs_stock"] = row["vs_stock"][0]
    if tokens and not tokens["failures"]:
        figures["differing_replies"] = sum(each["differing"] for each in tokens["replays"])
    return {name.replace("-", "_"): round(value, 4) for name, value in figures.items()}
