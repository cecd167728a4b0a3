import pytest

from benchmarks.serving import report
from benchmarks.serving.summary import headline, summarize
from vllm_cc.errors import CcError
from vllm_cc.harness.arms import Arm
from vllm_cc.harness.cases import parse_arms, parse_cases

ARMS = ("gold", "stock@h200", "cc-aware@h200", "gold again")


def rounds_of(concurrency, *speeds):
    return [
        {
            "workload": "decode",
            "concurrency": concurrency,
            "arms": {arm: {"tokens_per_s": s} for arm, s in zip(ARMS, each, strict=True)},
        }
        for each in speeds
    ]


# The machine's speed drifts tenfold between rounds, which a ratio of medians would not survive.
DRIFTING = rounds_of(1, (100, 80, 90, 100), (1000, 500, 1000, 950), (10, 6, 11, 10))


def test_ratios_are_taken_within_each_round():
    [ours] = [row for row in summarize(DRIFTING, set()) if row["arm"] == "cc-aware@h200"]
    assert ours["vs_gold"] == pytest.approx([1.0, 0.9, 1.1])
    assert ours["gap_recovered"] == pytest.approx([1.0, 0.5, 1.25])


def test_the_headline_is_the_worst_concurrency():
    rows = summarize(DRIFTING + rounds_of(32, (100, 94, 95, 100)), set())
    expected = {"h200_vs_gold": 0.95, "vs_stock": 95 / 94, "baseline_spread": 0.05}
    assert headline(rows, {}) == pytest.approx(expected, abs=1e-4)


def test_a_failed_arm_has_no_figures_and_is_shown_as_failed():
    failures = {"cc-aware@h200": "3 of 96 replies differ from gold's"}
    rows = summarize(DRIFTING, set(failures))
    assert headline(rows, {}).keys() == {"baseline_spread"}
    run = {"summary": rows, "failures": failures, "arms": ARMS, "model": "M", "device": "G"}
    table = report.markdown(run)
    assert "**cc-aware@h200 FAILED:** 3 of 96" in table and "emulated" in table


def test_arms_are_spread_over_the_profiles():
    arms = parse_arms("gold, stock,v1+sync@harsh,cc_aware@", ["h200", "b300"])
    assert list(map(str, arms)) == ["gold", "stock@h200", "stock@b300", "v1+sync@harsh", "cc-aware"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("chat:1", "no workload 'chat'"),
        ("decode", "give concurrencies"),
        ("decode:0", "give concurrencies"),
        ("decode:99999", "from 1 to 4096"),
        ("decode:1:gold@h200", "no emulation"),
        ("decode:1:stok", "not one of gold"),
        ("decode:1:gold:0", "1 or more"),
    ],
)
def test_a_bad_case_is_refused(text, cause):
    with pytest.raises(CcError, match=cause):
        parse_cases(text, (Arm("gold"),), [], rounds=5, waves=None)
