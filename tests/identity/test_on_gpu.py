"""Our tokens and logprobs are stock's, bit for bit.

Emulation makes copies block, which hides races, so the scenarios run with and without it.
`@none` only counts.
"""

import re
from statistics import mean

import pytest

from benchmarks.identity.check import differences
from benchmarks.identity.script import SCENARIOS, write_script

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(1200)]


def runs(*pairs):
    return pytest.mark.parametrize(("scenario", "arm"), [pair.split() for pair in pairs])


def row_of(result, setting):
    [(value, reason)] = [row[1:] for row in result["plan"]["decisions"] if row[0] == setting]
    return value, reason


def gaps_between(expected, actual):
    """In the logprob of each token, until the two replies part."""
    gaps = []
    for name, one in expected["answers"].items():
        other = actual["answers"][name]
        pairs = zip(
            one["tokens"], other["tokens"], one["logprobs"], other["logprobs"], strict=False
        )
        for left, right, left_logprobs, right_logprobs in pairs:
            gaps.append(abs(left_logprobs[str(left)] - right_logprobs[str(right)]))
            if left != right:
                break
    return gaps


def per_step(result, name):
    return result["counts"][name] / result["counts"]["vllm:iteration_tokens_total"]


@runs(
    "mixed cc-aware",
    "mixed cc-aware@h200",
    "mixed default+no-probed-route+staged-route",
    "windowed cc-aware",
    "windowed cc-aware@harsh",
    "speculative cc-aware",
    "speculative cc-aware@h200",
    "pooling cc-aware",
    "pooling cc-aware@h200",
    "lora cc-aware",
    "offload cc-aware",
    "vision cc-aware",
)
def test_answers_equal_stocks(on_gpu, scenario, arm):
    expected, actual = on_gpu(scenario, "gold"), on_gpu(scenario, arm)
    assert differences(expected, actual) == []
    finished = [answer for answer in actual["answers"].values() if not answer["aborted"]]
    assert len(finished) >= 500
    assert len({token for answer in finished for token in answer["tokens"]}) >= 400
    counts = actual["counts"]
    assert counts["own_uploads"] > 0 and actual["cudagraph_mode"] != "NONE"
    if scenario != "pooling":
        assert counts["vllm:num_preemptions"] > 0 and counts["vllm:prefix_cache_hits"] > 0
    if scenario == "speculative":
        accepted = counts["vllm:spec_decode_num_accepted_tokens"]
        assert 0 < accepted < counts["vllm:spec_decode_num_draft_tokens"]
    if scenario == "offload":
        assert counts["vllm:external_prefix_cache_hits"] > 0
    if scenario != "pooling":
        assert counts["whole_mixed_steps"] >= 20 and actual["plan"]["fallbacks"] == []
    if "@" in arm:
        assert actual["plan"]["mode"] == "on"
        assert actual["plan"]["upload_route"] == ("staged" if "harsh" in arm else "pageable")


TWINS = ["mla-moe", "windowed-moe", "hybrid-moe", "hybrid-moe-vision"]
STEADY = ["steady", "steady-speculative", *TWINS]


@runs(
    "two-ranks cc-aware",
    "two-ranks-dense cc-aware",
    "sinks-moe no-mixed-graphs",
    *(f"{name} cc-aware{on}" for name in STEADY for on in ("", "@h200")),
)
def test_whole_steps_are_replayed_and_keep_stocks_answers(on_gpu, scenario, arm):
    actual = on_gpu(scenario, arm)
    assert differences(on_gpu(scenario, "gold"), actual) == []
    counts = actual["counts"]
    assert counts["replayed_steps"] >= 20
    assert any(answer["aborted"] and answer["tokens"] for answer in actual["answers"].values())
    assert counts["vllm:num_preemptions"] > 0 or scenario in ("steady", "two-ranks")
    assert (counts["whole_mixed_steps"] >= 10) == (arm != "no-mixed-graphs")
    if "--speculative-config" in actual["scenario"]["flags"]:
        accepted = counts["vllm:spec_decode_num_accepted_tokens"]
        assert 0 < accepted < counts["vllm:spec_decode_num_draft_tokens"]


@runs("sinks-moe cc-aware", "sinks-moe cc-aware@h200")
def test_small_heads_keep_stocks_answers_but_for_its_own_rounding(on_gpu, scenario, arm):
    """With heads of 64, FlashAttention 3 reads 128 or 192 keys at a time, by the longest query.

    So past 128 keys stock's rounding depends on its batch, and a mixed graph has another bound.
    """
    expected, actual = on_gpu(scenario, "gold"), on_gpu(scenario, arm)
    script = write_script(SCENARIOS[scenario], len(actual["answers"]), longest_reply=64)

    def within_one_tile(result):
        answers = {}
        for request in script:
            answer, count = result["answers"][request.name], max(0, 129 - len(request.prompt))
            answers[request.name] = answer | {p: answer[p][:count] for p in ("tokens", "logprobs")}
        return {"answers": answers}

    assert differences(within_one_tile(expected), within_one_tile(actual)) == []
    assert sum(len(each["tokens"]) for each in within_one_tile(actual)["answers"].values()) > 3000
    assert len(differences(expected, actual)) < len(script) / 10
    assert actual["counts"]["replayed_steps"] >= 20 and actual["counts"]["vllm:num_preemptions"] > 0


@runs("default-cache cc-aware@h200", "default-cache-hybrid cc-aware")
def test_whole_steps_work_with_the_cache_that_vllm_sizes_and_leave_it_room(on_gpu, scenario, arm):
    expected, actual = on_gpu(scenario, "gold"), on_gpu(scenario, arm)
    assert differences(expected, actual) == []
    assert actual["counts"]["replayed_steps"] >= 20
    assert actual["kv_blocks"] >= 0.97 * expected["kv_blocks"]


@runs("wide bundled", "hybrid-moe bundled", "wide-hybrid bundled", "mla-moe bundled")
def test_graphs_that_a_bundle_spared_their_warm_up_keep_stocks_answers(on_gpu, scenario, arm):
    actual = on_gpu(scenario, arm)
    assert differences(on_gpu(scenario, "gold"), actual) == []
    [spared] = re.findall(r"The bundle spared (\d+) of", actual["log"])
    assert int(spared) > 0 and actual["plan"]["fallbacks"] == []


@runs("steady cc-aware:stale_rows")
def test_the_proof_catches_a_stale_input_and_the_answers_stay_right(on_gpu, scenario, arm):
    actual = on_gpu(scenario, arm)
    value, reason = row_of(actual, "whole-steps")
    assert value == "off" and "a replay differs from the ordinary path" in reason
    assert differences(on_gpu(scenario, "gold"), actual) == []


@runs("wide-hybrid cc-aware:stale_offsets", "wide cc-aware:waiting_attention")
def test_failed_mixed_graphs_give_way_to_stocks(on_gpu, scenario, arm):
    actual = on_gpu(scenario, arm)
    value, reason = row_of(actual, "mixed-graphs")
    assert value == "off" and ("a replay differs" if "stale" in arm else "synchroniz") in reason
    assert actual["plan"]["fallbacks"] == ["mixed-graphs", "wide-graphs"]
    assert actual["counts"]["whole_mixed_steps"] == actual["counts"].get("wide_steps", 0) == 0
    assert differences(on_gpu(scenario, "gold"), actual) == []


@runs(
    *(
        f"{name} cc-aware{on}"
        for name in ("wide", "wide-hybrid", "wide-mla")
        for on in ("", "@h200")
    ),
    "wide-windowed cc-aware",
    "wide-speculative cc-aware@h200",
    "wide cc-aware:host_planned",
    "wide-hybrid cc-aware:host_planned",
)
def test_wide_graphs_are_replayed_and_keep_stocks_answers(on_gpu, scenario, arm):
    actual = on_gpu(scenario, arm)
    assert differences(on_gpu(scenario, "gold"), actual) == []
    assert actual["counts"]["wide_steps"] >= 20
    assert (actual["counts"]["whole_mixed_steps"] == 0) == ("host_planned" in arm)


@runs("lockstep cc-aware", "lockstep-mla cc-aware", "lockstep-hybrid cc-aware")
def test_engines_in_lockstep_replay_whole_graphs_also_while_idle(on_gpu, scenario, arm):
    actual = on_gpu(scenario, arm)
    assert differences(on_gpu(scenario, "gold"), actual) == []
    counts = actual["counts"]
    assert len(actual["answers"]) == 60 and actual["plan"]["fallbacks"] == []
    assert counts["whole_mixed_steps"] >= 10 and counts["idle_mixed_steps"] > 0


@runs("mixed cc-aware:skipped_upload")
def test_a_wrongly_skipped_upload_is_caught(on_gpu, scenario, arm):
    assert differences(on_gpu(scenario, "gold"), on_gpu(scenario, arm))


@runs("mixed patched")
def test_the_patch_series_keeps_stocks_answers(on_gpu, scenario, arm):
    actual = on_gpu(scenario, arm)
    assert differences(on_gpu(scenario, "gold"), actual) == []
    assert per_step(actual, "graph_launches") <= 1


@runs("tiled cc-aware@none", "tiled-speculative cc-aware", "tiled-wide cc-aware")
def test_whole_graphs_are_right_with_tile_planning_on(on_gpu, scenario, arm):
    """Rounding now differs, so replies may part at a near tie, but not by more before it."""
    expected, actual = on_gpu(scenario, "gold"), on_gpu(scenario, arm)
    assert "mixed-graphs" in actual["plan"]["switches"]
    assert (actual["counts"].get("wide_steps", 0) >= 20) == (scenario == "tiled-wide")
    gaps = gaps_between(expected, actual)
    print(f"{len(gaps)} logprobs, mean gap {mean(gaps):.4f}, largest {max(gaps):.4f}")
    assert len(gaps) > 2000 and mean(gaps) < 0.05 and max(gaps) < 0.5


@runs(
    "tiled-hybrid cc-aware",
    "tiled-mla cc-aware",
    "hybrid-without-drafts cc-aware",
    "two-ranks-hybrid cc-aware",
)
def test_where_rounding_follows_the_batch_we_differ_no_more_than_stock_does(
    on_gpu, one_by_one, scenario, arm
):
    """Without drafts, stock convolves a prompt with another kernel when decodes are beside it."""
    expected, actual = on_gpu(scenario, "gold"), on_gpu(scenario, arm)
    gaps, noise = gaps_between(expected, actual), gaps_between(expected, one_by_one)
    print(f"{len(gaps)} logprobs, mean gap {mean(gaps):.4f}, stock's own {mean(noise):.4f}")
    assert len(gaps) > 0.7 * len(noise) > 200 and mean(gaps) <= 1.5 * mean(noise)
    assert actual["counts"]["whole_mixed_steps"] >= 10 and actual["plan"]["fallbacks"] == []


@runs("tiled cc-aware@none")
def test_our_counters_agree_with_the_ledger(on_gpu, scenario, arm):
    counts = on_gpu(scenario, arm)["counts"]
    assert (counts["own_uploads"], counts["own_downloads"]) == (
        counts["uploads"],
        counts["downloads"],
    )
    assert counts["uploads"] <= counts["downloads"] * 1.05
    assert counts["engine_thread_downloads"] == 0


VARIANTS = ["none", "v1", "v4", "v5", "v8", "v9", "piecewise", "v10c", "sync"]


@runs(*(f"mixed {variant}@none" for variant in VARIANTS))
def test_variant_is_right_and_does_what_it_says(on_gpu, scenario, arm):
    actual, base = on_gpu(scenario, arm), on_gpu(scenario, "none@none")
    variant, counts = arm.removesuffix("@none"), actual["counts"]
    assert differences(on_gpu(scenario, "gold"), actual) == []
    assert actual["plan"]["switches"] == variant
    assert actual["async_scheduling"] == (variant != "sync")
    graphs = {"v9": "FULL", "piecewise": "PIECEWISE"}.get(variant, "FULL_AND_PIECEWISE")
    assert actual["cudagraph_mode"] == graphs
    assert (per_step(actual, "uploads") < per_step(base, "uploads") / 2) == (variant == "v1")
    assert (counts["engine_thread_downloads"] < counts["downloads"] / 2) == (variant == "v10c")
    assert (counts["own_downloads"] > 0) == (variant in ("v4", "v5", "v8", "v10c"))
