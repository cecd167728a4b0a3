"""The same replays as on the GPU, shorter. They show wrong uploads, but no races."""

import pytest

from benchmarks.identity.check import differences
from vllm_cc.errors import CcError

pytestmark = pytest.mark.heavy
# An engine is slow to start here, so each serves several tests.
SOUND = "cc-aware:poison,simulated_graphs,no_tape_outlives_the_stop"
# It also runs the proof of mixed graphs, which must pass, and then catch stale positions.
PROVED = "cc-aware:poison,proof_without_graphs"
FAULTY = "cc-aware:simulated_graphs,stale_rows,skipped_upload"


def whole_steps_row(result):
    [row] = [row for row in result["plan"]["decisions"] if row[0] == "whole-steps"]
    return row[1:]


@pytest.mark.parametrize(("scenario", "arm"), [("mixed", SOUND), ("windowed", PROVED)])
def test_answers_equal_stocks_and_no_held_write_is_read(on_cpu, scenario, arm):
    expected, actual = on_cpu(scenario, "gold"), on_cpu(scenario, arm)
    assert differences(expected, actual) == []
    counts = actual["counts"]
    assert counts["own_uploads"] > 0 and counts["vllm:prefix_cache_hits"] > 0
    # Two groups of layers need so large a cache that only the GPU's longer replay fills it.
    assert counts["vllm:num_preemptions"] > 0 or scenario == "windowed"


def test_engines_in_lockstep_take_turns_through_the_proof_and_then_answer_as_stock(on_cpu):
    expected, actual = on_cpu("lockstep", "gold"), on_cpu("lockstep", PROVED)
    assert len(actual["answers"]) == 24 and differences(expected, actual) == []


def test_whole_steps_pass_their_proof_and_are_replayed(on_cpu):
    result = on_cpu("mixed", SOUND)
    assert whole_steps_row(result)[0] == "on"
    assert 5 <= result["counts"]["replayed_steps"] < result["counts"]["own_steps"]


def test_the_proof_catches_a_stale_input_and_falls_back(on_cpu):
    result = on_cpu("mixed", FAULTY)
    value, reason = whole_steps_row(result)
    assert value == "off" and "a replay differs from the ordinary path" in reason
    assert result["counts"]["replayed_steps"] == 0
    assert "whole-steps" not in result["plan"]["switches"]
    assert result["plan"]["fallbacks"] == ["whole-steps"]


def test_a_wrongly_skipped_upload_is_caught(on_cpu):
    assert differences(on_cpu("mixed", "gold"), on_cpu("mixed", FAULTY))


def test_poison_shows_a_read_of_a_held_write(on_cpu):
    with pytest.raises(CcError, match="read a held write"):
        on_cpu("mixed", "cc-aware:poison,early_read")


def test_unless_asked_the_engine_has_no_plan(on_cpu):
    assert on_cpu("mixed", "gold")["plan"] is None
