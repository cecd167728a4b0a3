"""All that can be read and checked before a server starts. It imports vLLM."""

import hashlib
import os
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from vllm_cc.bench import gpus
from vllm_cc.bench.arms import BenchArm, baseline_of
from vllm_cc.bench.experiment import Experiment
from vllm_cc.bench.loads import LoadReader
from vllm_cc.bench.redaction import shareable, shareable_words, tuning_variables
from vllm_cc.bench.running_server import reach
from vllm_cc.bench.traffic import NamedCase, Traffic
from vllm_cc.bridge.emulator.environment import PROFILE_VARIABLE
from vllm_cc.engine.cli.serve_arguments import given_options
from vllm_cc.errors import CcError
from vllm_cc.harness import results
from vllm_cc.harness.deployment import Deployment, flag_of
from vllm_cc.harness.load import Load
from vllm_cc.harness.machine import describe_device, memory_arguments, read_profiles
from vllm_cc.harness.privacy import secrets_in, without_words
from vllm_cc.harness.tunings import option_of


class Prepared:
    def __init__(self, experiment: Experiment, say: Callable[[str], None]) -> None:
        self._experiment, arms = experiment, experiment.all_arms
        self.deployments = {arm: self._deployment(arm) for arm in arms if arm.url is None}
        self.running = {arm: reach(arm) for arm in arms if arm.url is not None}
        self.private = self._secrets()
        # Servers that are already running cost nothing to keep.
        self.side_by_side = experiment.side_by_side or not self.deployments
        self.hardware = self._hardware()
        self.profiles = read_profiles(arms)
        server = self._baselines_options()
        loads = LoadReader(experiment, server, say).read()
        self.traffics: list[Traffic] = [*self._named_cases(server), *loads]
        self.setup = {
            "command": shlex.join(shareable_words(experiment.command, self.private)),
            "model": experiment.model_title or shareable("", Path(server["model"]).name),
            "device": self.hardware["gpu"],
            "profiles": self.profiles,
            "loads": [load.facts for load in loads],
            "tie_within": experiment.tie_within,
        }

    def serve_words(self, arm: BenchArm) -> list[str]:
        deployment = self.deployments[arm]
        words = [*deployment.arguments(arm), "--disable-uvicorn-access-log"]
        if self.side_by_side:
            given = [*deployment.words, *map(flag_of, deployment.options)]
            words += memory_arguments(given, len(self.deployments))
        return words

    def facts(self, arm: BenchArm) -> dict[str, Any]:
        """What the results say of an arm before it has run."""
        if arm.url is not None:
            return self.running[arm].facts
        environ = self._experiment.environ | dict(arm.variables)
        return {
            "kind": arm.kind,
            "options": shareable("", self.deployments[arm].options, self.private),
            "variables": tuning_variables(environ, self.private),
        }

    def fingerprint(self) -> str:
        """The same for two runs whose measurements may be mixed. No key goes into it."""
        experiment = self._experiment
        arms = [
            (str(arm), arm.url, arm.flags, arm.variables, self.facts(arm))
            for arm in experiment.all_arms
        ]
        traffics = [(each.key, list(map(str, each.arms)), each.rounds) for each in self.traffics]
        sizes = [case.num_requests for case in experiment.cases]
        machine = (self.hardware, self.profiles, results.versions(), results.describe_cpu())
        work = (experiment.serve_words, self.setup["loads"], sizes, self.side_by_side)
        text = ascii((arms, traffics, machine, work))
        text = without_words(text, [*self.private, *filter(None, [experiment.scratch])])
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    def _deployment(self, arm: BenchArm) -> Deployment:
        words = [*self._experiment.serve_words, *arm.flags]
        try:
            deployment = Deployment(words, given_options(words))
        except CcError as error:
            raise CcError(f"arm {arm}: {error}" if arm.flags else str(error)) from None
        if "model" not in deployment.options:
            raise CcError("no model was given. It comes first after --")
        for tuning in arm.tunings:
            if (option := option_of(tuning)) in deployment.options:
                raise CcError(
                    f"arm {arm} would replace your {flag_of(option)}. Leave that out, or write "
                    'the arm in full, as in --arm "tuned: stock FLAG ..."'
                )
        return deployment

    def _secrets(self) -> list[str]:
        found = secrets_in({}, os.environ)
        for arm in self._experiment.all_arms:
            options = self.deployments[arm].options if arm.url is None else {}
            found += secrets_in(options, dict(arm.variables))
        return found

    def _hardware(self) -> dict[str, Any]:
        if not self.deployments:
            return {"gpu": "servers that were already running"}
        hardware = describe_device()
        if "driver" in hardware:
            hardware["gpus"] = len(gpus.memory_in_use())
        if (profile := os.environ.get(PROFILE_VARIABLE, "none")) != "none":
            hardware["gpu"] += f", emulating {profile}"
        return hardware

    def _baselines_options(self) -> Mapping[str, Any]:
        """Every arm gets the same requests, so one arm's tokenizer cuts them all."""
        if self.deployments:
            return self.deployments[baseline_of(list(self.deployments))].options
        if self._experiment.serve_words:
            return given_options(self._experiment.serve_words)
        return {"model": self.running[baseline_of(list(self.running))].root}

    def _named_cases(self, server: Mapping[str, Any]) -> list[NamedCase]:
        if not self._experiment.cases:
            return []
        tokenizer = server.get("tokenizer", server["model"])
        load = Load(tokenizer, server.get("trust_remote_code", False), self._experiment.timeout_s)
        return [NamedCase(case, load) for case in self._experiment.cases]
