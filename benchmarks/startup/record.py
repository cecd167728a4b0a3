"""The results file, which is saved whenever a start has found something."""

import dataclasses
import os
import threading
import time
from pathlib import Path
from typing import Any

from benchmarks.results_file import command_line, read_results, write_results
from benchmarks.startup import summary
from benchmarks.startup.starts import Starts
from vllm_cc.errors import CcError
from vllm_cc.harness.results import describe_cpu
from vllm_cc.policy.profile import Profile

_TABLES = ("flags", "bundles", "shapes")


class Record:
    def __init__(
        self,
        path: Path,
        keep: bool,
        device: dict[str, Any],
        profile: Profile | None,
        conditions: dict[str, Any],
    ) -> None:
        self._path, self._device, self._lock = path, describe_cpu() | device, threading.Lock()
        self._profiles = {profile.name: dataclasses.asdict(profile)} if profile else {}
        self.body: dict[str, Any] = {"runs": [], "failures": []} | {name: {} for name in _TABLES}
        if keep and path.exists():
            earlier = read_results(path)
            theirs = earlier["hardware"]["gpu"], [*earlier["profiles"]]
            if theirs != (device["gpu"], [*self._profiles]):
                raise CcError(f"{path} is from another GPU or profile, so it can't be added to")
            self.body = {name: earlier[name] for name in self.body}
        self._run, self._began = len(self.body["runs"]), time.monotonic()
        self.body["runs"].append({"command": command_line(), **conditions})
        # Starts that had a machine to themselves can be compared across runs. Others can't.
        is_apart = conditions["side_by_side"] or conditions["bundles_from_elsewhere"]
        self._group = (
            f"run {self._run}" if is_apart else "alone" + ", cached" * conditions["cached"]
        )
        self.has_failed = False

    def note_flags(self, shape: str, flags: list[str]) -> None:
        if self.body["flags"].setdefault(shape, flags) != flags:
            raise CcError(f"{self._path} has {shape} with other flags. Match its --side-by-side")

    def run(self, shape: str, starts: Starts, part: str) -> None:
        """A failure is noted, and stops no other start."""
        entry: dict[str, Any] = {}
        when = {"run": self._run, "began_s": round(time.monotonic() - self._began, 1)}
        when["cores"] = len(os.sched_getaffinity(0))
        with self._lock:
            print(f"{when['began_s']:.0f} s: {shape} {part}", flush=True)
        try:
            for found in starts.run(part):
                with self._lock:
                    if part == summary.WARM:
                        self.body["bundles"][shape] = entry
                    elif not entry:
                        self.body["shapes"].setdefault(shape, {}).setdefault(part, []).append(entry)
                    entry |= when | {"group": self._group} | found
                    self._save()
        except Exception as error:
            print(f"{shape} {part} failed: {error}", flush=True)
            with self._lock:
                self.has_failed = True
                self.body["failures"].append({"shape": shape, "part": part, **when})
                self._save()

    def _save(self) -> None:
        headline = summary.headline(self.body["shapes"])
        write_results(self._path, headline, self._device, profiles=self._profiles, **self.body)
