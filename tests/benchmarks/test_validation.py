import json
import sys

import pytest

from benchmarks.validation import cells
from tests.bridge.emulator.harness import run_on_stand_in
from vllm_cc.errors import CcError


def rounds_of(*speeds):
    return [{"plain": {"tokens_per_s": a}, "emulated": {"tokens_per_s": b}} for a, b in speeds]


def test_a_host_at_half_the_papers_speed_has_no_error():
    rounds = {"async": rounds_of((3497 / 2, 3106 / 2)), "sync": rounds_of((3174 / 2, 3133 / 2))}
    figures = cells.headline(rounds)
    assert (figures["async_emulated_vs_sync"], figures["sync_emulated_vs_sync"]) == (0.9786, 0.9871)
    assert (figures["async_emulated_vs_async"], figures["worst_error"]) == (0.8882, 0)


@pytest.mark.parametrize(
    ("emulated", "count", "error", "verdict"),
    [(95, 3, 0.0286, "is met"), (95, 2, 0.0286, "missed"), (63, 3, 0.3486, "missed")],
)
def test_a_miss_is_reported_as_one(emulated, count, error, verdict):
    rounds = {"async": rounds_of(*[(110, emulated)] * count), "sync": rounds_of(*[(100, 99)] * 3)}
    results = {"cells": rounds, "headline": cells.headline(rounds), "profiles": {"h200": {}}}
    assert results["headline"]["worst_error"] == error
    assert verdict in cells.table(results | {"hardware": {"gpu": "H200"}, "commands": []})


def test_the_schedulings_take_turns_and_no_round_runs_twice():
    order = [("async", False), ("sync", False), ("sync", True), ("async", True)]
    assert cells.due({}, cells.SCHEDULINGS, 2) == order
    assert cells.due({"sync": rounds_of((1, 1))}, cells.SCHEDULINGS, 2) == [order[0], *order[2:]]
    assert cells.due({"sync": rounds_of((1, 1))}, ["sync"], 1) == []


def test_half_of_the_table_has_no_headline():
    assert cells.headline({"sync": rounds_of((100, 99)), "async": []}) == {}


@pytest.mark.parametrize(
    ("earlier", "cause"),
    [({"runs": {}}, "not from this benchmark"), ({"cells": {}, "hardware": "H100"}, "H100, not H")],
)
def test_unlike_parts_are_not_joined(earlier, cause):
    with pytest.raises(CcError, match=cause):
        cells.earlier_rounds(earlier, {"hardware": "H200"})


@pytest.mark.heavy
@pytest.mark.slow
def test_parts_are_joined_and_a_finished_one_is_not_run_again(tmp_path):
    done = run_on_stand_in(sys.executable, __file__, tmp_path, timeout=600, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "async, emulated" in done.stdout
    results = json.loads((tmp_path / "validation.json").read_text())
    assert results["headline"]["rounds"] == 2 and len(results["commands"]) == 3
    assert [list(each) for each in results["cells"]["sync"]] == [
        ["plain", "emulated"],
        ["emulated", "plain"],
    ]


def run_in_parts(folder):
    """With a server that has no model, and whichever vLLM is here as the client."""
    import vllm.platforms

    vllm.platforms.builtin_platform_plugins.clear()  # It would take the stand-in for a GPU.
    from benchmarks import benchmark_validation as validation
    from benchmarks.validation import serving
    from vllm_cc.harness.cases import Case
    from vllm_cc.harness.results import versions

    validation.PAPERS_VLLM, validation.CASE = versions()["vllm"], Case("smoke", 2, (), 1, 4)
    validation.describe_device = lambda: {"gpu": "a stand-in"}
    serving.VLLM_MODULE = "tests.bench.pretend_server"
    for part in ("--scheduling sync --rounds 1", "--scheduling async --rounds 1", "--rounds 2"):
        sys.argv[1:] = [*part.split(), "--output", f"{folder}/validation.json", "--logs", folder]
        assert validation.main() == 0


if __name__ == "__main__":
    run_in_parts(sys.argv[1])
