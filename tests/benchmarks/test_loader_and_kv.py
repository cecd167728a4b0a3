import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.kv import report as kv_report
from benchmarks.kv import summary as kv
from benchmarks.loader import report as loader_report
from benchmarks.loader import results as loader_results
from benchmarks.loader import summary as loader
from benchmarks.results_file import write_results
from tests.servers import preview_environment
from vllm_cc.errors import CcError

GIB = 1 << 30


def load(arm, gib, total_s, cached=True):
    times = {"create_model_s": 1, "load_weights_s": total_s - 2, "total_s": total_s}
    return {"arm": arm, "bytes": gib * GIB, "cached": cached, "peak_host_mib": 1} | times


def test_the_loaders_speedup_is_over_the_best_stock_arm_with_teardown_on_the_clock():
    loads = [load("stock", 30, 13), load("threads", 30, 10), load("pool", 30, 3.5)]
    loads += [load("pool-prewarm", 30, seconds) for seconds in (3, 4, 9)]
    loads += [load("stock", 1, 3), load("pool-prewarm", 1, 5)]
    loads += [load("stock", 30, 21, cached=False), load("pool-prewarm", 30, 11, cached=False)]
    loads += [{"arm": "fastsafetensors", "failure": "it died"}]
    assert loader.headline(loader.summarize(loads), bridge_gbps=30 * GIB / 1e9) == {
        "speedup_vs_best_stock": 3,
        "1gib_speedup_vs_best_stock": 0.5,
        "cold_speedup_vs_best_stock": 2,
        "share_of_bridge": 0.5,
    }


def run_of(loads, starts, bridge_gbps):
    return {"command": "run", "loads": loads, "starts": starts, "bridge_gbps": bridge_gbps}


def test_a_repeated_size_replaces_its_earlier_rounds_and_the_rest_is_kept():
    small, cold = load("stock", 1, 3), load("stock", 30, 40, cached=False)
    earlier = run_of([load("stock", 30, 9), load("threads", 30, 8), small, cold], {"a": 1}, 18)
    large = load("stock", 30, 7)
    both = loader_results.merged(earlier, run_of([large], {"b": 2}, 20))
    assert both == run_of([large, small, cold], {"a": 1, "b": 2}, 20) | {
        "earlier_commands": ["run"]
    }

    after_a_small_one = loader_results.merged(both, run_of([load("stock", 1, 4)], {"b": 3}, 10))
    assert (after_a_small_one["starts"], after_a_small_one["bridge_gbps"]) == (both["starts"], 20)
    after_a_larger_one = loader_results.merged(both, run_of([load("stock", 60, 9)], {}, 25))
    assert (after_a_larger_one["starts"], len(after_a_larger_one["loads"])) == ({}, 4)


@pytest.mark.parametrize(
    ("gpu", "profiles", "body", "cause"),
    [
        ("H200", {}, {"loads": []}, "is from H100, and this is H200"),
        ("H100", {"harsh": {}}, {"loads": []}, "other costs"),
        ("H100", {}, {}, "not from the loader's benchmark"),
    ],
)
def test_loads_under_other_conditions_are_not_kept(tmp_path, gpu, profiles, body, cause):
    write_results(path := tmp_path / "loader.json", {}, {"gpu": "H100"}, profiles={}, **body)
    with pytest.raises(CcError, match=cause):
        loader_results.read_earlier(path, {"gpu": gpu}, profiles)


def test_the_kv_figures_are_against_gold_the_floor_and_threshold_one():
    def churn(ttft, spilled, gap, **more):
        times = {"warm_ttft_s": ttft, "cold_ttft_s": 1, "first_reuse_ttft_s": 1}
        sizes = {"spilled_bytes": spilled, "restored_bytes": 10**9}
        return times | sizes | {"neighbour_p99_itl_s": gap} | more

    ours = [churn(0.3, 1, 3, ledger_upload_bytes=size) for size in (5e8, 1e9, 1e9)]
    rounds = {kv.GOLD: [churn(0.1, 9, 2)], kv.EAGER: [churn(1, 100, 9)], kv.OURS: ours}
    assert kv.headline(kv.summarize(rounds), 10**9, h2d_gbps=10) == {
        "restored_share": 0.5,
        "first_reuse_vs_cold": 1,
        "spill_share": 0.01,
        "neighbour_itl_ratio": 1.5,
        "warm_ttft_vs_floor": 1.5,
    }


RUN = {"hardware": {"gpu": "a GPU"}, "profiles": {"h200": {}}, "headline": {}, "command": "run"}


def test_the_loaders_table_shows_ranges_and_hides_no_failure():
    loads = [load("stock", 30, seconds) for seconds in (11, 12, 15)]
    loads += [{"arm": "threads", "failure": "it died"}]
    starts = {"stock": {"seconds": 40, "kv_cache_tokens": 1000}, "pool": {"failure": "it died"}}
    body = {"loads": loads, "summary": loader.summarize(loads), "starts": starts}
    table = loader_report.table(RUN | body | {"not_installed": ["runai_streamer"]})
    assert "On a GPU; emulated" in table
    assert "| Loader | 30 GiB cached, s |" in table
    assert "| stock | 11.00 (10.00 to 14.00) |" in table
    for words in ("FAILED:** threads", "| pool | FAILED |", "Not installed: runai_streamer"):
        assert words in table


def test_the_kv_table_has_a_column_for_each_arm_and_hides_no_failure():
    rounds = {kv.GOLD: [{"warm_ttft_s": 0.1}], kv.OURS: [{"warm_ttft_s": s} for s in (0.2, 0.4)]}
    body = {"rounds": rounds, "summary": kv.summarize(rounds), "failures": {"stock": "it died"}}
    table = kv_report.table(RUN | body)
    assert "| TTFT of a restore, ms | 100.0 | 300.0 (200.0 to 400.0) |" in table
    assert "**stock FAILED:** it died" in table


def run_on_preview(name, flags, folder):
    command = [sys.executable, "-m", f"benchmarks.benchmark_{name}", *flags.split()]
    command += ["--profile", "", "--rounds", "1", "--output", folder / "results.json"]
    subprocess.run(command, env=preview_environment(), cwd=Path(__file__).parents[2], check=True)
    return json.loads((folder / "results.json").read_text())


@pytest.mark.slow
def test_the_loader_benchmark_runs(tmp_path):
    results = run_on_preview("loader", "--gib 0.05 --arms stock,pool-prewarm", tmp_path)
    assert [load.get("contexts") for load in results["loads"]] == [None, 1] * 2
    assert results["headline"]["kv_cache_vs_stock"] == 1
    assert {"speedup_vs_best_stock", "cold_speedup_vs_best_stock"} < results["headline"].keys()


@pytest.mark.slow
def test_the_kv_benchmark_runs(tmp_path):
    flags = "--shape tiny --arms threshold-1,threshold-2 --prefix-tokens 256 --neighbours 2"
    figures = run_on_preview("kv", flags + " --neighbour-tokens 24", tmp_path)["headline"]
    assert (figures["restored_share"], figures["spill_share"]) == (1, 0)
