import json
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.benchmark_soak import missed_targets
from benchmarks.soak.usage import growth
from tests.engine import faults
from tests.servers import preview_environment


def readings(rss_mib, fds=lambda cycle: 90):
    return [
        {"steps": 100 * n, "rss_mib": rss_mib(n), "gpu_memory_mib": None, "threads": 50}
        | {"fds": fds(n)}
        for n in range(1, 41)
    ]


def test_warming_up_and_one_spike_are_no_growth():
    found = growth(readings(lambda n: 500 * min(n, 6) + 900 * (n == 39)))
    assert found == {"rss_growth": 0, "thread_growth": 0, "descriptor_growth": 0}
    assert missed_targets(found) == []


def test_a_slow_leak_misses_the_targets():
    misses = missed_targets(growth(readings(lambda n: 3000 + 4 * n, fds=lambda n: 90 + n)))
    assert [miss.split()[0] for miss in misses] == ["rss_growth", "descriptor_growth"]


def test_one_reading_proves_nothing():
    assert "too few" in missed_targets(growth(readings(lambda n: 3000)[:1]))[0]


@pytest.mark.slow
def test_canaries_catch_a_planted_fault(tmp_path):
    faults.install(tmp_path)
    output = tmp_path / "soak.json"
    command = [sys.executable, "-m", "benchmarks.benchmark_soak", "--steps=1", "--output", output]
    environ = preview_environment(FAULT="stale", PYTHONPATH=str(tmp_path))
    assert subprocess.run(command, env=environ, cwd=Path(__file__).parents[2]).returncode == 1
    headline = json.loads(output.read_text())["headline"]
    assert 0 < headline["wrong_canaries"] <= headline["canaries"]
    assert headline["aborts"] and headline["longest_prompts"] and headline["steps"]
    assert headline["processes_left"] == headline["forced_kills"] == 0
