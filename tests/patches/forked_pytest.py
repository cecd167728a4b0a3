"""Runs pytest once for each job, in a fork, so that all jobs share one import of torch."""

import importlib
import json
import os
import sys

SLOW_IMPORTS = (
    "torch._inductor.lowering",
    "torch._inductor.pattern_matcher",
    "transformers.modeling_utils",
    "transformers.processing_utils",
    "transformers.models.auto.processing_auto",
    "openai.types.responses",
    "fastapi",
)


def run_job(job):
    import pytest

    os.chdir(job["tests"])
    sys.path.insert(0, job["vllm"])
    options = ["-q", "-c", os.devnull, "--rootdir=.", "--import-mode=importlib", "--tb=short"]
    options += ["-p", "no:cacheprovider", "-W", "ignore", f"--junitxml={job['report']}"]
    pytest.main([*options, *job["options"], "tests"])
    assert sys.modules["vllm"].__file__.startswith(job["vllm"] + os.sep)


if __name__ == "__main__":
    jobs = json.loads(sys.argv[1])
    if len(jobs) > 1:
        for name in SLOW_IMPORTS:
            importlib.import_module(name)
    for job in jobs:
        if os.fork() == 0:
            run_job(job)
            sys.stdout.flush()
            os._exit(0)
        if os.wait()[1]:
            sys.exit(f"the run in {job['tests']} broke")
