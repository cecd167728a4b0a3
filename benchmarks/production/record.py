"""The results file, which several runs may add to."""

import dataclasses
import json
from pathlib import Path

from benchmarks.production import summary
from benchmarks.production.cases import Case
from benchmarks.results_file import read_results, write_results
from vllm_cc.errors import CcError
from vllm_cc.harness.machine import describe_device
from vllm_cc.harness.results import versions
from vllm_cc.policy.profile import Profile

_LAYOUT = 1


class Record:
    def __init__(self, path: Path, profile: Profile | None, keep: bool) -> None:
        self._path, self._device = path, describe_device()
        self._profiles = {profile.name: dataclasses.asdict(profile)} if profile else {}
        self.shapes = self._earlier() if keep and path.exists() else {}

    def find(self, shape: str, case: Case) -> summary.Measured | None:
        return self.shapes.get(shape, {}).get(str(case))

    def save(self, shape: str, case: Case, measured: summary.Measured) -> None:
        self.shapes.setdefault(shape, {})[str(case)] = measured
        headline, covers = summary.headline(self.shapes)
        body = {"covers": covers, "profiles": self._profiles, "shapes": self.shapes}
        write_results(self._path, headline, self._device, production_layout=_LAYOUT, **body)

    def _earlier(self) -> summary.Shapes:
        earlier = read_results(self._path)
        if earlier.get("production_layout") != _LAYOUT:
            raise CcError(f"{self._path} is not from this benchmark. Name another --output")
        for what, then, now in (
            ("GPU", earlier["hardware"]["gpu"], self._device["gpu"]),
            ("profile", list(earlier["profiles"]), list(self._profiles)),
            ("vLLM", earlier["versions"].get("vllm"), versions().get("vllm")),
        ):
            if then != now:
                raise CcError(f"{self._path} can't be kept: its {what} is {then}, not {now}")
        if earlier["profiles"] != json.loads(json.dumps(self._profiles)):
            raise CcError(f"{self._path} can't be kept: the profile's costs have changed since")
        return dict(earlier["shapes"])
