import compileall
import json
import subprocess
import sys
import threading
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from benchmarks.benchmark_startup import require_bytecode
from benchmarks.startup import summary, waves
from benchmarks.startup.log_phases import phases_in
from benchmarks.startup.record import Record
from tests.servers import preview_environment
from vllm_cc.errors import CcError


def rounds(*seconds, compiled=(), tokens=1):
    found = {
        name: [{"first_token_s": s * scale, "tokens": [1], "group": "a"} for scale in (0.5, 1, 3)]
        for name, s in zip(summary.STARTS, seconds, strict=True)
    }
    for each in found["bundle"]:
        each["compiled_after_ready"] = []
    found["bundle"][-1] |= {"compiled_after_ready": list(compiled), "tokens": [tokens]}
    return found


def test_each_headline_is_the_worse_shapes():
    shapes = {"8b": rounds(120, 80, 132, 40, tokens=2), "tiny": rounds(1, 1, 9, 9)}
    assert summary.headline(shapes) == {}
    shapes["hybrid-moe"] = rounds(400, 60, 400, 50, compiled="ab")
    assert summary.headline(shapes) == {
        "speedup_vs_stock_cold": 3,
        "speedup_vs_stock_warm": 1.2,
        "compiles_after_ready": 2,
        "time_without_bundle_vs_stock": 1.1,
        "same_tokens": 0,
    }
    del shapes["8b"]["stock-warm"]
    assert len(summary.headline(shapes)) == 4 and "120.0" in summary.table(shapes)


def test_a_host_without_bytecode_is_refused(tmp_path, monkeypatch):
    (tmp_path / "slow_to_import.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(CcError, match="slow_to_import has no bytecode"):
        require_bytecode("slow_to_import")
    compileall.compile_dir(tmp_path, quiet=2)
    require_bytecode("slow_to_import")


def test_another_machines_start_counts_for_tokens_and_not_for_speed():
    shape = rounds(120, 80, 132, 40)
    shape["bundle"] += [{"first_token_s": 1, "tokens": [2], "group": "b"}] * 9
    found = summary.figures(shape)
    assert (found["speedup_vs_stock_cold"], found["same_tokens"]) == (3, 0)
    del shape["bundle"][:3]
    assert "speedup_vs_stock_cold" not in summary.figures(shape)


def test_the_report_has_no_times_from_a_machine_without_a_baseline(tmp_path):
    path = tmp_path / "startup.json"
    for seconds, is_elsewhere in ((11, False), (77, True)):
        found = {"first_token_s": seconds, "phases": {"imports": seconds}, "tokens": [1]}
        conditions = {"side_by_side": True, "cached": False, "bundles_from_elsewhere": is_elsewhere}
        record = Record(path, True, {"gpu": "G"}, None, conditions)
        record.run("8b", SimpleNamespace(run=lambda part, found=found: [found]), "bundle")
    results = json.loads(path.read_text())
    report, phases = summary.report(results), summary.phases_table(results)
    assert "11.0" in report and "77.0" not in report and "compared for tokens: `8b`" in report
    assert "| 11.0 |" in phases


def test_the_starts_that_a_ratio_compares_have_as_many_cores_and_share_none():
    shares = waves.share_cores(range(12), shapes=2, each=2)
    for wave, each in ((waves.COLD_WAVE, 2), (waves.FOLLOWS, 3)):
        cores = [own[part] for own in shares for part in wave]
        assert {len(own) for own in cores} == {each} and len(set().union(*cores)) == 12
    with pytest.raises(CcError, match="need 12 cores"):
        waves.share_cores(range(11), shapes=2, each=2)


@pytest.mark.parametrize(("latest", "overtakes"), [(None, False), (0, True)])
def test_a_warm_start_waits_for_the_cold_wave_or_when_late_for_its_caches(latest, overtakes):
    ended, stock_is_done = [], threading.Event()

    def run(part):
        if part == "warm":
            stock_is_done.wait(30 if overtakes else 0.2)
        ended.append(part)
        if part == "stock-warm":
            stock_is_done.set()

    [cores] = waves.share_cores([], shapes=1, each=0)
    waves.side_by_side(list(cores), cores, run, lambda: None, latest)
    before = {part: set(ended[: ended.index(part)]) for part in cores}
    assert "warm" in before["bundle"] and "stock-cold" in before["stock-warm"]
    assert ("stock-warm" in before["warm"]) is overtakes


def test_what_a_start_found_before_it_failed_is_saved(tmp_path):
    def run(part):
        yield {"first_token_s": 9}
        raise OSError("the server has gone")

    conditions = {"side_by_side": True, "cached": False, "bundles_from_elsewhere": False}
    for _ in range(2):
        record = Record(tmp_path / "startup.json", True, {"gpu": "G"}, None, conditions)
        record.run("8b", SimpleNamespace(run=run), "bundle")
    results = json.loads((tmp_path / "startup.json").read_text())
    assert [each["run"] for each in results["shapes"]["8b"]["bundle"]] == [0, 1]
    report = summary.report(results)
    assert len(results["failures"]) == report.count("Seconds to the first token") == 2
    assert report.count("side by side") == 1


def test_stocks_log_gives_a_timeline():
    began = datetime(2026, 3, 1, 10).timestamp()
    log = "(A pid=1) INFO 03-01 10:00:20 [a.py:1] non-default args: {}\n"
    log += "(E pid=2) INFO 03-01 10:00:45 [b.py:1] Initializing a V1 LLM engine\n"
    assert phases_in(log, began, began + 50) == {"imports": 20, "config": 25, "device": 5}


@pytest.mark.heavy
@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_its_parts_join_on_the_cpu_preview(tmp_path):
    output = tmp_path / "startup.json"
    command = [sys.executable, "-m", "benchmarks.benchmark_startup", "--rounds=1", "--keep"]
    command += ["--work", tmp_path, "--output", output]
    for parts in (["warm", "stock-cold"], ["stock-warm", "ours-cold", "bundle"]):
        words = [*command, *(f"--part={part}" for part in parts)]
        subprocess.run(words, env=preview_environment(), cwd=Path(__file__).parents[2], check=True)
    results = json.loads(output.read_text())
    assert results["headline"]["same_tokens"] == 1 and len(results["runs"]) == 2
    assert "bundle" in results["shapes"]["tiny"]["bundle"][0]["phases"]
