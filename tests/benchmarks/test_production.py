"""The production benchmark, against servers that have no model."""

import copy
import itertools
import json
import sys
from statistics import mean, median

import pytest

from benchmarks import benchmark_production as production
from benchmarks import readme
from benchmarks.production import cases, record, report, summary, traffic
from benchmarks.production.cases import Request, Script
from benchmarks.production.steady import Chunk, steady_rate
from benchmarks.update_docs import BLOCKS
from tests.benchmarks.pretend_engine import pretending
from tests.bridge.emulator.harness import run_on_stand_in
from vllm_cc.errors import CcError
from vllm_cc.policy.profile import load_profile


def test_the_rate_leaves_out_the_prompts_and_the_stragglers():
    chunks = [Chunk(0, 0, 1, False), Chunk(5, 0, 9, False), Chunk(10, 1, 1, False)]
    chunks += [Chunk(11, 0, 3, False), Chunk(11, 1, 2, False), Chunk(12, 0, 3, True)]
    assert steady_rate([*chunks, Chunk(90, 1, 1, True)]) == 4


def test_requests_that_took_turns_are_refused():
    with pytest.raises(CcError, match="never all ran together"):
        steady_rate([Chunk(0, 0, 1, False), Chunk(1, 0, 1, True), Chunk(2, 1, 1, True)])


@pytest.mark.parametrize("case", cases.TRAFFIC, ids=str)
def test_every_round_is_a_fair_sample_of_its_own(case):
    scripts = [cases.script(case, seed) for seed in range(20)]
    assert scripts[0] == cases.script(case, 0) != scripts[1]
    for first, later in scripts:
        assert (len(first), len(later)) == (case.requests, case.arrivals)
        assert all(16 <= r.prompt <= 4000 and 1 <= r.output <= 500 for r in first + later)
        assert min(r.output for r in later) >= 50
        assert mean(r.output for r in later) == pytest.approx(275, rel=0.03)
        assert median(r.prompt for r in later) == pytest.approx(253, rel=0.1)
    first, later = ([r for script in scripts for r in script[part]] for part in (0, 1))
    assert max(r.prompt for r in later) == 4000
    assert mean(r.gap_s for r in later) == pytest.approx(1, rel=0.05)
    # What is left of a reply under way is E[x²] / 2E[x] on average.
    assert mean(r.output for r in first) == pytest.approx(168, rel=0.03)


def test_the_server_stays_full_and_the_last_replies_are_not_waited_for():
    endless = 10**6
    script = Script([Request(3, 5), Request(4, endless)], [Request(5, 9), Request(6, endless)])
    with pretending() as engine:
        run = traffic.measure(engine.url, script)
    assert [len(body["prompt"][0]) for body in engine.bodies[2:]] == [5, 6]
    assert engine.running_at_arrival[2:] == [1, 1]
    assert len(run["first_wave_ttft_ms"]) == len(run["arrival_ttft_ms"]) == 2
    assert 9 < round(run["tokens_per_s"] * run["seconds"]) <= engine.counts["steps"] - 2


def test_poisson_arrivals_wait_for_their_time_and_not_for_replies():
    script = Script([Request(9, 10**6)], [Request(9, 10**6, gap_s=2)] * 3)
    with pretending() as engine:
        run = traffic.measure(engine.url, script, per_second=50)
    assert engine.running_at_arrival == [0, 1, 2, 3]
    assert run["seconds"] > 0.115
    assert len({str(body["prompt"]) for body in engine.bodies}) == 4


def test_a_short_reply_and_a_dead_server_are_errors():
    script = Script([Request(3, 5)], [Request(3, 5)])
    with pretending() as engine:
        engine.short_by = 1
        with pytest.raises(CcError, match="sent 4 of 5 tokens"):
            traffic.measure(engine.url, script)
    with pytest.raises(ConnectionError, match="stopped answering"):
        traffic.measure(engine.url, script)


def measured(ours, launches=1, later_ms=10, **more):
    def run(speed, later_ms=10):
        waits = {"first_wave_ttft_ms": [50, 50], "arrival_ttft_ms": [later_ms] * 2}
        return {"tokens_per_s": speed, **waits, **more}

    others = {"gold": run(100), "unemulated": run(200), "stock+no-async": run(50)}
    return {
        "rounds": [others | {"cc-aware": run(speed, later_ms)} for speed in ours],
        "per_step": {"launches": launches, "uploads": 0.5, "downloads": 1},
    }


def test_the_headline_is_the_worst_median_of_the_production_shapes_alone():
    shapes = {
        "mla-moe": {"greedy:1": measured([10, 150, 160], 5)},
        "sinks-moe": {"greedy:1": measured([190], 7)},
        "8b": {"greedy:1": measured([1], 99)},
    }
    figures, covers = summary.headline(shapes)
    assert figures == {
        "steady_vs_gold": 1.5,
        "steady_bridge_tax": 0.25,
        "steady_launches_per_step": 7,
        "steady_uploads_per_step": 0.5,
        "steady_downloads_per_step": 1,
    }
    assert set(covers.values()) == {
        "2 of 16 cases: `mla-moe`, `sinks-moe` at greedy:1. Rounds: 1 to 3."
    }


def test_poisson_counts_for_first_tokens_only_and_best_stock_needs_a_search():
    shapes = {"8b": {"chat:512": measured([120], client_busy=0.9), "poisson": measured([1], 1, 30)}}
    figures, covers = summary.headline(shapes)
    assert figures == {"traffic_vs_gold": 1.2, "traffic_bridge_tax": 0.4, "ttft_p99_vs_gold": 3}
    assert covers["traffic_vs_gold"].startswith("1 of 11 cases: `8b` at chat:512. ")
    assert covers["ttft_p99_vs_gold"].startswith("2 of 16 cases")
    assert "at chat:512, the client was too busy" in covers["traffic_vs_gold"]
    shapes["8b"]["chat:512"]["best_stock"] = {"arm": "stock+no-async"}
    assert summary.headline(shapes)[0]["traffic_vs_best_stock"] == 2.4


def test_one_tuning_counts_as_a_search_but_default_stock_alone_does_not():
    tuned = measured([120])
    assert summary.fastest_stock(tuned) == {"arm": "stock+no-async", "among": ["stock+no-async"]}
    tuned["rounds"][0]["stock"] = tuned["rounds"][0].pop("stock+no-async")
    assert summary.fastest_stock(tuned) is None


def test_the_readme_shows_a_loss_in_bold_and_says_what_was_not_run():
    cases = {"chat:512": measured([98]), "poisson": measured([1]), "chat:8": measured([99.6])}
    cases["chat:8"]["best_stock"] = {"arm": "stock+no-async"}
    [row] = readme.chat_table({"shapes": {"8b": cases}}).splitlines()[2:]
    assert "| 8 / 512 | 1.00 / **0.98** | 1.99 / not run |" in row


def test_the_graphs_costs_are_the_worst_of_a_shapes_cases():
    def case(ours, gold):
        names = "capture_s", "gpu_memory_mib"
        servers = {"cc-aware": ours, "gold": gold}
        return {"servers": {arm: dict(zip(names, x, strict=True)) for arm, x in servers.items()}}

    cases = {"a": case((12, 2000), (8, 2100)), "b": case((30, 2614), (40, 2000))}
    table = report.graph_costs_table({"shapes": {"8b": cases | {"c": case((None, 1), (9, 1))}}})
    assert table.splitlines()[2:] == ["| `8b` | 12 / 8 (1.50) | 614 | 20 |"]


def jobs(words):
    return production.plan(production.parse_arguments(words.split()))


def test_steady_cases_come_first_and_only_a_dense_shape_gets_512():
    found = jobs("--shape mla-moe,8B --case chat:512 --case chat:64,greedy:1")
    assert [f"{job.shape} {job.case}" for job in found] == [
        "mla-moe greedy:1",
        "8b greedy:1",
        "mla-moe chat:64",
        "8b chat:64",
        "8b chat:512",
    ]


def test_tunings_run_only_where_one_can_be_the_fastest():
    found = jobs("--shape 8b --case chat:64,poisson --arms gold,cc-aware,stock,stock+no-async")
    assert [job.arms[2:] for job in found] == [["stock", "stock+no-async"], ["stock"]]


def test_the_estimate_is_near_what_the_servers_took_on_an_h200():
    assert "In all, about 140 GiB" in production.estimate(jobs("--case steady"))  # 136
    assert "In all, about 95 GiB" in production.estimate(jobs("--shape hybrid-moe,mla-moe"))  # 94


@pytest.mark.parametrize(("shape", "block_mib"), [("27b", 49), ("hybrid-moe", 14)])
def test_a_hybrids_smallest_cache_has_a_block_for_each_request(shape, block_mib):
    flags = production.DEPLOYMENTS[shape].serve_flags(cases.STEADY)
    most, size = (
        int(flags[flags.index(f) + 1]) for f in ("--max-num-seqs", "--kv-cache-memory-bytes")
    )
    assert most <= size // (block_mib << 20)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--arms stock,cc-aware", "must include gold"),
        ("--arms gold,cc-aware,stock+fast", r"\+large-graphs"),
        ("--arms gold,cc-aware@b300", "--profile"),
        ("--search --arms stock,gold", "two or more"),
        ("--case chat:512", "none of these shapes"),
        ("--arms gold,cc-aware,best-stock --searched missing.json", "cannot read"),
    ],
)
def test_a_wrong_choice_is_refused_before_any_start(words, cause):
    with pytest.raises(CcError, match=cause):
        jobs(words)


@pytest.mark.parametrize(("gpu", "profile"), [("H100", "h200"), ("H200", "harsh")])
def test_unlike_parts_are_not_joined(gpu, profile, tmp_path, monkeypatch):
    path = tmp_path / "production.json"
    monkeypatch.setattr(record, "describe_device", lambda: {"gpu": "H200"})
    record.Record(path, load_profile("h200"), keep=True).save("8b", cases.FEW, measured([1]))
    assert record.Record(path, load_profile("h200"), keep=True).find("8b", cases.FEW)
    monkeypatch.setattr(record, "describe_device", lambda: {"gpu": gpu})
    with pytest.raises(CcError, match="can't be kept"):
        record.Record(path, load_profile(profile), keep=True)


@pytest.mark.heavy
def test_a_search_and_two_parts_make_one_file_despite_servers_that_fail(tmp_path):
    done = run_on_stand_in(sys.executable, __file__, tmp_path, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "FAILED sinks-moe" in done.stderr and "FAILED mla-moe, stock+full-graphs" in done.stderr
    assert "| Step, ms |" in done.stdout
    results = json.loads((tmp_path / "production.json").read_text())
    found = results["shapes"].pop("mla-moe")
    assert not results["shapes"] and list(found) == ["greedy:1", "chat:8", "poisson"]
    assert found["chat:8"]["best_stock"] == {
        "arm": "stock+large-graphs",
        "among": ["stock", "stock+large-graphs"],
    }
    order = ["gold", "cc-aware", "unemulated", "stock+large-graphs", "gold-again"]
    assert [list(runs) for runs in found["chat:8"]["rounds"]] == [order, order[::-1]]
    facts = found["poisson"]["servers"]["gold"]
    assert (facts["kv_tokens"], facts["capture_s"]) == (1728, 2)
    assert {"steady_vs_gold", "traffic_vs_best_stock"} < results["covers"].keys()
    assert results["covers"].keys() == results["headline"].keys()
    results["shapes"]["mla-moe"] = found
    tables = [table(results) for file, table in BLOCKS.values() if file == "production"]
    assert len(tables) == 5 and all("| `mla-moe` |" in t or "| GLM" in t for t in tables)


def run_in_parts(folder):
    from benchmarks.production import deployments, servers

    servers.VLLM_MODULE = "tests.benchmarks.pretend_engine"
    servers.write_shape = lambda name, parent: parent / name
    record.describe_device = lambda: {"gpu": "a stand-in"}
    deployments.DEPLOYMENTS["mla-moe"] = deployments.DEPLOYMENTS["mla-moe"]._replace(shorter=50)
    common = f"--shape mla-moe --tokens 8 --rounds 2 --searched {folder}/best.json"
    output = f"--output {folder}/production.json --keep"
    for status, part in (
        (1, "--search --case chat:8 --arms stock,stock+full-graphs,stock+large-graphs"),
        (1, f"{output} --case greedy:1 --shape sinks-moe"),
        (0, f"{output} --case chat:8,poisson --arms gold,cc-aware,unemulated,best-stock"),
    ):
        sys.argv[1:] = f"{common} {part}".split()
        assert production.main() == status, part


if __name__ == "__main__":
    run_in_parts(sys.argv[1])


def test_no_benchmark_asks_its_shape_for_a_longer_context_than_it_has():
    from transformers import AutoConfig

    from benchmarks.production.deployments import DEPLOYMENTS
    from benchmarks.series import trials
    from benchmarks.shapes import SHAPES
    from benchmarks.startup.starts import FLAGS

    asked = [(shape, each.serve_flags(each.cases)) for shape, each in DEPLOYMENTS.items()]
    asked += [
        (name, trials.serve_flags(trials.DECODE, each)) for name, each in trials.SHAPES.items()
    ]
    for shape, flags in [*asked, *FLAGS.items()]:
        *_, length = (b for a, b in itertools.pairwise(flags) if a == "--max-model-len")
        text = AutoConfig.for_model(**copy.deepcopy(SHAPES[shape])).get_text_config()
        assert int(length) <= text.max_position_embeddings, shape
