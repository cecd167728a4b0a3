import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import update_docs
from benchmarks.benchmark_series import experiment_of, parse_arguments
from benchmarks.series import report, trials
from benchmarks.series.record import Record
from patches.tool.measured import digest, speed_of
from patches.tool.notes import note_of
from patches.tool.series import Patch, read_series
from tests.bridge.emulator.harness import stand_in_environment
from tests.conftest import has_gpu
from vllm_cc.bench.summary import summarize
from vllm_cc.errors import CcError

SERIES = read_series()
FAST = [patch for patch in SERIES if patch.subject.startswith("[Perf]")]
WHOLE_GRAPHS = next(patch for patch in FAST if note_of(patch).compilation)
FEWER_STORES = next(patch for patch in FAST if note_of(patch).trial == trials.OFFLOAD)
GPU = {"gpu": "A GPU"}


def changed_files(arm):
    """A scratch copy links to each file that it leaves alone."""
    if not (folder := dict(arm.variables).get("PYTHONPATH")):
        return set()
    paths = {diff.path for patch in SERIES for diff in patch.diffs}
    files = {path: Path(folder, path) for path in paths}
    return {p for p, f in files.items() if f.exists() and f.resolve().is_relative_to(folder)}


@pytest.mark.parametrize("shape", ["8b", "hybrid-moe"])
def test_each_arm_runs_its_own_patches_and_the_trials_leave_none_out(tmp_path, monkeypatch, shape):
    monkeypatch.delenv("VLLM_CC_CPU", raising=False)
    alone = []
    for trial in (trials.DECODE, trials.CROWDED, trials.LOGPROBS, trials.OFFLOAD):
        if (shape, trial) == ("hybrid-moe", trials.OFFLOAD):
            with pytest.raises(CcError, match="change nothing on this shape"):
                trials.builds_of(trial, trials.SHAPES[shape], None)
            continue
        builds = trials.builds_of(trial, trials.SHAPES[shape], None)
        args = parse_arguments(["--shape", shape, "--trial", trial])
        experiment = experiment_of(args, builds, tmp_path / trial)
        [case] = experiment.cases
        assert case.arms == experiment.arms and experiment.side_by_side
        assert (case.concurrency == 128) == (trial != trials.CROWDED)
        assert case.workload == ("logprobs" if trial == trials.LOGPROBS else "decode")
        assert str(case.arms[0]) == "stock@h200" and builds[0].patches == ()
        for build, arm in zip(builds, case.arms, strict=True):
            patches = build.shared + build.patches
            assert changed_files(arm) == {diff.path for patch in patches for diff in patch.diffs}
            assert (arm.kind, arm.profile) == ("stock", "h200")
            assert bool(arm.flags) == (WHOLE_GRAPHS in patches and shape == "8b")
            assert len(build.shared) == (trial == trials.OFFLOAD)
            alone += build.patches if len(build.patches) == 1 else []
    assert len(alone) == len(set(alone))
    assert set(FAST) - set(alone) == (set() if shape == "8b" else {WHOLE_GRAPHS, FEWER_STORES})


@pytest.mark.parametrize("only", ["1", "99", "", "series,x"])
def test_only_refuses_what_is_no_performance_patch(only):
    with pytest.raises(CcError, match="--only takes some of series, "):
        trials.builds_of(trials.DECODE, trials.SHAPES["8b"], only)


def run_of(digests, *rounds):
    """Each round gives every arm's speed, in the order of `digests`. Stock's are 100 and 105."""
    arms = [*(f"{name}@h200" for name in digests), "stock@h200", "stock@h200 again"]
    rounds = [
        {"round": number, "workload": "decode", "concurrency": 128}
        | {"arms": {a: {"tokens_per_s": s} for a, s in zip(arms, [*speeds, 100, 105], strict=True)}}
        for number, speeds in enumerate(rounds)
    ]
    return {
        "command": "python -m benchmarks.benchmark_series",
        "model": "The 8b shape",
        "device": GPU["gpu"],
        "profiles": {},
        "arms": {arm: {} for arm in arms[:-1]},
        "digests": dict(zip(arms, digests.values(), strict=False)),
        "failures": {},
        "rounds": rounds,
        "summary": summarize(rounds, set()),
    }


def headline(path):
    return json.loads(path.read_text())["headline"]


def test_parts_add_up_and_no_round_counts_twice(tmp_path):
    path, arms = tmp_path / "series.json", {"series": "a", "patch-6": "b"}
    Record(path, True, GPU).save_run("8b-decode", run_of(arms, (120, 110)))
    again, meanwhile = Record(path, True, GPU), Record(path, True, GPU)
    again.save_run("8b-decode", run_of({"series": "a"}, [130]))
    meanwhile.save_run("hybrid-moe-decode", run_of({"series": "a"}, [90]))
    again.save_run("8b-decode", run_of({"series": "a"}, [130], [170]))
    replays = [{"scenario": "wide", "arm": "cc-aware", "requests": 9, "differing": 2}]
    meanwhile.save_tokens({"replays": replays, "failures": {}, "command": "c", "device": "d"})
    assert headline(path) == {
        "vs_stock": 1.3,
        "patch_6_vs_stock": 1.1,
        "baseline_spread": 0.05,
        "hybrid_moe_decode_vs_stock": 0.9,
        "hybrid_moe_decode_baseline_spread": 0.05,
        "differing_replies": 2,
    }
    table = report.table(json.loads(path.read_text()))
    assert "1.50 (1.30 to 1.70)" in table and "| wide | cc-aware | 2 of 9 |" in table

    Record(path, True, GPU).save_run("8b-decode", run_of({"series": "changed"}, [101]))
    assert (headline(path)["vs_stock"], headline(path)["patch_6_vs_stock"]) == (1.01, 1.1)
    with pytest.raises(CcError, match="rounds from A GPU, not another"):
        Record(path, True, {"gpu": "another"}).require_same_gpu("8b-decode")
    Record(path, False, GPU).save_run("8b-decode", run_of({"series": "a"}, [140]))
    assert headline(path) == {"vs_stock": 1.4, "baseline_spread": 0.05}


def test_a_patch_is_set_beside_only_the_stock_that_ran_with_it(tmp_path):
    path, on_a_slow_host = tmp_path / "series.json", run_of({"series": "a"}, [12], [12], [12])
    for each in on_a_slow_host["rounds"]:
        each["arms"]["stock@h200"]["tokens_per_s"] = 10
    Record(path, True, GPU).save_run("8b-decode", on_a_slow_host)
    Record(path, True, GPU).save_run("8b-decode", run_of({"p": digest(FAST[:1])}, [120]))
    assert "| 100 | 120 " in speed_of(FAST[0], path)
    table = report.table(json.loads(path.read_text()))
    assert "| series@h200 | 3 | 12 / 10 |" in table and "| p@h200 | 1 | 120 / 100 |" in table


@pytest.mark.parametrize("content", ["not json", '{"format_version": 1, "runs": {}}'])
def test_another_file_is_refused_before_anything_starts(tmp_path, content):
    (path := tmp_path / "other.json").write_text(content)
    with pytest.raises(CcError, match=r"other\.json"):
        Record(path, False, GPU)


def test_a_pull_request_has_the_figures_of_this_very_patch_or_says_unmeasured(tmp_path):
    path, (first, second, *_) = tmp_path / "series.json", FAST
    assert "unmeasured" in speed_of(first, path)
    Record(path, False, GPU).save_run("8b-decode", run_of({"p": digest([first])}, [120], [140]))
    text = speed_of(first, path)
    for part in ("A GPU", "CC emulated", "1.30 (1.20 to 1.40)", "itself gave 1.05", "| 100 | 130 "):
        assert part in text
    assert "unmeasured" in speed_of(second, path)

    words, copy = first.path.read_text(), Patch(tmp_path / "copy.patch")
    copy.path.write_text(words.replace("[Perf]", "[Core]"))
    assert speed_of(copy, path) == text
    head, _, tail = words.rpartition("\n+ ")
    copy.path.write_text(f"{head}\n+# {tail}")
    assert "unmeasured" in speed_of(copy, path)


def test_the_docs_need_no_results_file(tmp_path, monkeypatch):
    monkeypatch.setattr(update_docs, "RESULTS_DIR", tmp_path)
    page = "<!-- results:series -->\n<!-- /results -->"
    assert "Not measured yet." in update_docs.with_current_figures(page)
    Record(tmp_path / "series.json", False, GPU).save_run("a", run_of({"series": "a"}, [125]))
    assert "1.25" in update_docs.with_current_figures(page)


@pytest.mark.skipif(has_gpu(), reason="runs on a stand-in driver")
@pytest.mark.heavy
@pytest.mark.slow
def test_an_emulated_patch_with_a_flag_of_its_own_is_measured(tmp_path):
    number, output = SERIES.index(WHOLE_GRAPHS) + 1, tmp_path / "series.json"
    flags = f"--shape draft --profile h200 --only {number} --rounds 1"
    command = [sys.executable, "-m", "benchmarks.benchmark_series", *flags.split()]
    environ = stand_in_environment() | {"VLLM_CC_CPU": "1", "OMP_NUM_THREADS": "1"}
    subprocess.run([*command, "--output", output], env=environ, check=True)
    assert headline(output)[f"draft_decode_patch_{number}_vs_stock"] > 0
    assert "launches a step" in speed_of(WHOLE_GRAPHS, output)
    assert str(tmp_path.parent.parent) not in output.read_text()
