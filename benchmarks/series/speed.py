"""One trial, through the runner of `vllm-cc bench`. Importing it imports vLLM."""

from collections.abc import Callable
from pathlib import Path

from vllm_cc.bench.experiment import Experiment
from vllm_cc.bench.preparation import Prepared
from vllm_cc.bench.runner import Runner
from vllm_cc.bench.summary import Run
from vllm_cc.harness.client import keep_loopback_from_proxies
from vllm_cc.harness.progress import Progress


class _Reporting(Runner):
    report: Callable[[Run], object]

    def save(self) -> Run:
        run = super().save()
        if run["rounds"]:
            self.report(run)
        return run


def measure(
    experiment: Experiment, logs: Path, progress: Progress, report: Callable[[Run], object]
) -> bool:
    """`report` gets the run after each round. Returns whether no arm failed."""
    keep_loopback_from_proxies()
    runner = _Reporting(experiment, Prepared(experiment, progress.say), progress)
    runner.report = report
    try:
        runner.run(logs)
    finally:
        runner.save()
    return not runner.has_failures
