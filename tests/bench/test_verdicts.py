"""Schedules, verdicts, sweeps and the comparison of files, on figures with known answers."""

import json
import random
from collections import Counter
from pathlib import Path
from statistics import mean
from types import SimpleNamespace

import pytest

from benchmarks.results_file import RESULTS_DIR
from vllm_cc.bench import display, gpus, schedule
from vllm_cc.bench.arms import read_arms
from vllm_cc.bench.record import headline_of, read_runs
from vllm_cc.bench.summary import best_stocks, summarize
from vllm_cc.bench.sweeps import highest_rates
from vllm_cc.bench.verdicts import verdicts
from vllm_cc.cli import main
from vllm_cc.errors import CcError
from vllm_cc.harness.results import save_results


def steps_of(arms, rounds, side_by_side=False):
    traffic = SimpleNamespace(arms=read_arms(arms, [], []), rounds=rounds)
    order = schedule.side_by_side if side_by_side else schedule.one_at_a_time
    return [step for steps in order([traffic]) for step in steps]


def run_of(rounds, **more):
    arms = {arm: {} for each in rounds for arm in each["arms"]}
    run = {"command": "c", "model": "m", "device": "H200", "profiles": {}, "failures": {}}
    return run | {"arms": arms, "rounds": rounds, "summary": summarize(rounds, set())} | more


def simulated(speeds, rounds=3, side_by_side=False, noise=0.03, drift=0.0, seed=0):
    """A machine with noise in each measure, which may also slow down with every run."""
    rng, found = random.Random(seed), [{} for _ in range(rounds)]
    for place, step in enumerate(steps_of(",".join(speeds), rounds, side_by_side)):
        speed = speeds[str(step.arm)] * (1 - drift) ** place
        found[step.round][step.name] = {
            name: speed**power * rng.lognormvariate(0, noise)
            for name, power in (("tokens_per_s", 1), ("median_ttft_ms", -1), ("median_tpot_ms", -1))
        }
    about = {"workload": "decode", "concurrency": 8, "side_by_side": side_by_side}
    return run_of([about | {"arms": arms} for arms in found])


@pytest.mark.parametrize(("arms", "rounds"), [(2, 2), (2, 4), (3, 2), (3, 3), (3, 6), (5, 5)])
def test_one_at_a_time_every_arm_has_the_same_mean_place(arms, rounds):
    names = [step.name for step in steps_of(",".join(["stock"] * arms), rounds)]
    assert set(Counter(names).values()) == {rounds} and len(set(names)) == arms
    assert len({mean(n for n, each in enumerate(names) if each == name) for name in names}) == 1


def test_a_single_round_has_its_baseline_first_and_last():
    assert [step.name for step in steps_of("v1,stock", 1)] == ["stock", "v1", "stock again"]


@pytest.mark.parametrize("side_by_side", [False, True])
@pytest.mark.parametrize("rounds", [1, 2, 3, 5])
@pytest.mark.parametrize("drift", [0, 0.02])
def test_equal_arms_nearly_always_tie(side_by_side, rounds, drift):
    runs = (
        simulated({"stock": 100, "v1": 100}, rounds, side_by_side, 0.05, drift, seed)
        for seed in range(200)
    )
    assert sum(next(verdicts(run))["verdict"] == "tie" for run in runs) >= 188


@pytest.mark.parametrize("side_by_side", [False, True])
def test_real_differences_are_found(side_by_side):
    for seed in range(30):
        run = simulated({"stock": 100, "v1": 130, "sync": 75}, 3, side_by_side, seed=seed)
        found = {each["arm"]: (each["verdict"], each["rival"]) for each in verdicts(run)}
        assert found == {"v1": ("faster", "stock"), "sync": ("slower", "stock")}


def test_on_a_steady_machine_a_tiny_change_is_still_a_tie():
    run = simulated({"stock": 100, "v1": 101}, noise=0)
    assert next(verdicts(run))["verdict"] == "tie"
    assert next(verdicts(run | {"tie_within": 0.005}))["verdict"] == "faster"


def test_the_table_says_where_a_faster_arm_is_slower():
    run = simulated({"stock": 100, "cc-aware": 150}, noise=0)
    for each in run["rounds"]:
        each["arms"]["cc-aware"]["median_ttft_ms"] = 0.02
    run = run_of(run["rounds"])
    row = "|  | cc-aware | 150 (+50% ±2%) | 0.02 (+100% ±2%) | 0.00667 (-33% ±2%) | "
    assert row + "faster than stock (but slower in TTFT) |" in display.markdown(run)
    run["verdicts"] = list(verdicts(run))
    assert headline_of({"": run}) == {"vs_stock": 1.5, "baseline_spread": 0}


@pytest.mark.parametrize(
    ("speeds", "ttft_ms", "verdict"),
    [
        ((70, 97, 77), 50, "tie with stock (but faster in TTFT)"),
        ((140, 103, 130), 200, "tie with stock (but slower in TTFT)"),
        ((140, 103, 130), 50, "faster than stock (in TTFT)"),
        ((99, 99, 99), 50, "faster than stock (in TTFT)"),
    ],
)
def test_first_tokens_do_not_overrule_a_noisy_change_in_throughput(speeds, ttft_ms, verdict):
    about = {"workload": "decode", "concurrency": 8}
    stock = {"tokens_per_s": 100, "median_ttft_ms": 100}
    ours = [{"tokens_per_s": speed, "median_ttft_ms": ttft_ms} for speed in speeds]
    run = run_of([about | {"arms": {"stock": stock, "sync": each}} for each in ours])
    assert f"| {verdict} |" in display.markdown(run)


def test_a_rate_above_one_that_missed_the_goal_does_not_count():
    latencies = {1: (10, 10, 999), 2: (99, 10, 10), 4: (101, 10, 10), 8: (10, 10, 10)}
    sent = {"tokens_per_s": 1, "requests": 10, "failed_requests": 0}
    cases = {rate: {"workload": f"at {rate}", "concurrency": 0} for rate in latencies}
    rounds = [
        case | {"arms": {a: sent | {"p99_ttft_ms": ms} for a, ms in zip("abc", each, strict=True)}}
        for case, each in zip(cases.values(), latencies.values(), strict=True)
    ]
    sweep = {"sweep": "chats", "goals": {"p99_ttft_ms": 100}}
    run = run_of(rounds, loads=[case | sweep | {"rate": rate} for rate, case in cases.items()])
    found = [(each["rate"], each["all_met"]) for each in highest_rates(run)]
    assert found == [(2, False), (8, True), (None, False)]


def test_the_time_left_follows_what_each_kind_of_work_took(monkeypatch):
    clock = iter([0, 600, 600, 660])
    monkeypatch.setattr(schedule, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    forecast = schedule.Forecast()
    forecast.expect(["start", "load"] * 7)
    for kind in ("start", "load"):
        forecast.begin(kind)
        forecast.end()
    assert str(forecast) == " (about 1 h 6 min left)"


@pytest.mark.parametrize(
    "readings",
    [[70, 60, 0], [70, 40, 9, 9], [72, 30, 35]],
    ids=["alone", "beside a new tenant", "beside a growing tenant"],
)
def test_the_next_arm_waits_until_the_memory_is_freed_and_no_longer(monkeypatch, readings):
    # The last GPU has only another tenant.
    left = [[0, gib << 30, 9 << 30] for gib in readings]
    monkeypatch.setattr(gpus, "memory_in_use", lambda: left.pop(0))
    monkeypatch.setattr(gpus, "_POLL_S", 0)
    gpus.wait_until_free([0, 0, 0], [0, 70 << 30, 0], patience_s=60)
    assert left == []


def test_memory_that_is_never_freed_stops_the_run(monkeypatch):
    monkeypatch.setattr(gpus, "memory_in_use", lambda: [0, 2 << 30])
    with pytest.raises(CcError, match="GPU 1 has 2,048 MiB more"):
        gpus.wait_until_free([0, 0], [0, 2 << 30], patience_s=-1)


def test_a_boot_with_cc_is_set_against_one_without(tmp_path, capsys):
    boots = {"off": ({"gold": 100}, "580", 256), "on": ({"stock": 70, "cc-aware": 99}, "590", 128)}
    for mode, (speeds, driver, most) in boots.items():
        run = simulated(speeds, noise=0.01)
        run["arms"] = {arm: {"options": {"max_num_seqs": most, "seed": 1}} for arm in speeds}
        hardware = {"gpu": "H200", "cc_mode": mode, "driver": driver}
        save_results(tmp_path / f"{mode}.json", "c", {}, hardware, runs={"": run})
    files = [str(tmp_path / f"{mode}.json") for mode in boots]
    assert main(["bench", "--markdown", "--compare", *files]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(" | ")[-1] for line in lines if "| on: " in line] == [
        "slower than off: gold |",
        "tie with off: gold |",
    ]
    assert [line.removeprefix("- Differs: ") for line in lines if "Differs" in line] == [
        "cc_mode: off in off, on in on",
        "driver: 580 in off, 590 in on",
        "options max_num_seqs: 256 in off: gold, 128 in on: stock",
        "options max_num_seqs: 256 in off: gold, 128 in on: cc-aware",
    ]


@pytest.mark.parametrize(
    ("name", "other"), [("decode", "decode"), ("serving", "serving"), ("variants", "serving")]
)
def test_the_projects_own_results_open_and_keep_their_headline(name, other, capsys):
    document = read_runs(path := RESULTS_DIR / f"{name}.json")
    assert headline_of(document["runs"]) == document["headline"]
    assert main(["bench", "--compare", str(path), str(RESULTS_DIR / f"{other}.json")]) == 0
    assert "an arm with @ is emulated" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"runs": None}, "is not the results of vllm-cc bench"),
        ({"runs": {"": run_of([])}}, "no load in common"),
        ({"runs": {"a": run_of([]), "b": run_of([])}}, "with --label"),
        ({"hardware": 7}, "damaged"),
    ],
)
def test_files_that_cannot_be_compared_are_refused(tmp_path, capsys, change, cause):
    sound = RESULTS_DIR / "serving.json"
    Path(other := tmp_path / "o.json").write_text(json.dumps(read_runs(sound) | change))
    assert main(["bench", "--compare", str(sound), str(other)]) == 2
    assert cause in capsys.readouterr().err


def test_best_stock_is_found_for_each_case_and_the_tax_is_against_no_emulation():
    def round_of(concurrency, tuned):
        speeds = {"stock@h200": 60, "stock+large-graphs@h200": tuned, "stock@b300": 999}
        speeds |= {"cc-aware@h200": 90, "cc-aware": 100}
        step = {"step_ms": 8, "gpu_ms": 5, "engine_ms": 7.5, "frontend_ms": 2}
        arms = {arm: {"tokens_per_s": speed, **step} for arm, speed in speeds.items()}
        return {"workload": "decode", "concurrency": concurrency, "arms": arms}

    run = run_of([round_of(1, tuned=50), round_of(8, tuned=75)])
    assert list(best_stocks(run["rounds"], []).values()) == [
        "stock@h200",
        "stock+large-graphs@h200",
    ]
    figures = headline_of({"": run})
    assert (figures["vs_best_stock"], figures["h200_bridge_tax"]) == (1.2, 0.1)
    text = display.markdown(run)
    assert "8 (GPU 5.0, host 7.5)" in text and "cc-aware@h200 loses 10.0%" in text
    assert best_stocks(run["rounds"], ["stock+large-graphs@h200"]) == {}
