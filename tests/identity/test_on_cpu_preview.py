"""The same replays as on the GPU, shorter. They show wrong uploads, but no races."""

import pytest

from benchmarks.identity.check import differences


@pytest.mark.parametrize("scenario", ["mixed", pytest.param("windowed", marks=pytest.mark.slow)])
def test_answers_equal_stocks(on_cpu, scenario):
    expected, actual = on_cpu(scenario, "gold"), on_cpu(scenario, "cc-aware")
    assert differences(expected, actual) == []
    counts = actual["counts"]
    assert counts["own_uploads"] > 0 and counts["vllm:prefix_cache_hits"] > 0
    # Two groups of layers need so large a cache that only the GPU's longer replay fills it.
    assert counts["vllm:num_preemptions"] > 0 or scenario == "windowed"


@pytest.mark.slow
def test_a_wrongly_skipped_upload_is_caught(on_cpu):
    assert differences(on_cpu("mixed", "gold"), on_cpu("mixed", "faulty"))


def test_unless_asked_the_engine_has_no_plan(on_cpu):
    assert on_cpu("mixed", "gold")["plan"] is None
