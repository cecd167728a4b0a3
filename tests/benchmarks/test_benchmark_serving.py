import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from benchmarks.identity.check import TokenCheck
from tests.bridge.emulator.harness import stand_in_environment
from tests.conftest import has_gpu
from tests.servers import MODEL, preview_environment
from vllm_cc.bench.experiment import capped
from vllm_cc.errors import CcError
from vllm_cc.harness.arms import Arm
from vllm_cc.harness.cases import parse_cases


@pytest.mark.skipif(has_gpu(), reason="expects the emulator to find no GPU")
@pytest.mark.slow
def test_an_interrupted_run_keeps_its_rounds_and_leaves_no_server(tmp_path):
    """One arm also fails to start: with no GPU, there is nothing to emulate on."""
    output = tmp_path / "run.json"
    command = [sys.executable, "-m", "benchmarks.benchmark_serving", "--shape", "draft"]
    command += ["--arms", "cc-aware,stock@h200", "--case", "smoke:2:cc-aware"]
    command += ["--case", "smoke:1", "--rounds", "999", "--no-check-tokens", "--output", output]
    command += ["--", "--max-model-len", "64"]
    options = {"cwd": Path(__file__).parents[2], "env": preview_environment(), "text": True}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as benchmark:
        try:
            while not output.exists() and benchmark.poll() is None:
                time.sleep(0.5)
            started = psutil.Process(benchmark.pid).children(recursive=True)
        finally:
            benchmark.send_signal(signal.SIGINT)
        printed = benchmark.communicate()[0]

    assert benchmark.returncode == 130
    assert started and psutil.wait_procs(started, timeout=30)[1] == []
    [run] = json.loads(output.read_text())["runs"].values()
    measured = run["rounds"][0]["arms"]
    assert measured.keys() == {"cc-aware", "cc-aware again"}
    assert measured["cc-aware"]["tokens_per_s"] > 0 < measured["cc-aware"]["own_downloads_per_step"]
    assert "did not start" in run["failures"]["stock@h200"] and "stock@h200 FAILED" in printed
    assert "| smoke, 2 at once | cc-aware |" in printed
    assert output.with_suffix(".png").stat().st_size > 0


def test_an_arm_whose_tokens_differ_from_golds_fails():
    def replay(*tokens):
        answers = {"r0": {"tokens": list(tokens), "logprobs": [], "aborted": False}}
        return SimpleNamespace(result=lambda timeout_s: {"answers": answers})

    check = TokenCheck.__new__(TokenCheck)
    check._requests, check._baseline = 1, Arm("gold")
    check._replays = {Arm("gold"): replay(1, 2), Arm("v1"): replay(1, 2), Arm("v4"): replay(1, 3)}
    assert check.failures(1) == {Arm("v4"): "1 of 1 replies differ from gold's"}


@pytest.mark.parametrize("content", ["", "not json", "[]", '{"format_version": 99}'])
@pytest.mark.heavy
def test_a_file_that_is_not_results_is_refused_and_kept(tmp_path, content):
    output = tmp_path / "other.json"
    output.write_text(content)
    command = [sys.executable, "-m", "benchmarks.benchmark_serving", "--shape", "draft"]
    command += ["--label", "more", "--output", output]
    done = subprocess.run(command, env=preview_environment(), capture_output=True, text=True)
    assert done.returncode == 2 and str(output) in done.stderr and "Traceback" not in done.stderr
    assert output.read_text() == content


def test_a_cap_on_requests_must_leave_the_concurrency():
    cases = parse_cases("decode:1,128,512", (Arm("gold"),), [], rounds=1, waves=None)
    assert [capped(case, 1024).num_requests for case in cases] == [3, 384, 1024]
    assert [capped(case, None) for case in cases] == cases
    with pytest.raises(CcError, match="too few to reach decode c=512"):
        capped(cases[-1], 511)


@pytest.mark.slow
def test_stock_arms_can_share_a_server(tmp_path):
    flags = f"--model {MODEL} --profile h200,harsh --arms stock --share-stock --case smoke:1"
    flags += " --rounds 1 --no-check-tokens"
    command = [sys.executable, "-m", "benchmarks.benchmark_serving", *flags.split()]
    command += ["--output", tmp_path / "out.json", "--logs", tmp_path, "--", "--max-model-len=256"]
    environ = stand_in_environment() | {"VLLM_CC_CPU": "1"}
    subprocess.run(command, env=environ, check=True)
    [measured] = json.loads((tmp_path / "out.json").read_text())["runs"][""]["rounds"]
    assert measured["arms"].keys() == {"stock@h200", "stock@harsh", "stock@h200 again"}
    assert [log.name for log in tmp_path.glob("*.log")] == ["stock@h200.log"]
