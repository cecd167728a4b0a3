import pytest

from vllm_cc.host.memory import available_memory

GIB = 1 << 30
V1, V2 = "sys/fs/cgroup/memory/", "sys/fs/cgroup/"


@pytest.mark.parametrize(
    ("files", "gib", "limit"),
    [
        ({}, 64, "host"),
        (
            {"proc/self/cgroup": "0::/", V2 + "memory.max": "max", V2 + "memory.current": 1},
            64,
            "host",
        ),
        (
            {
                "proc/self/cgroup": "0::/pod/server",
                V2 + "pod/server/memory.max": 32 * GIB,
                V2 + "pod/server/memory.current": GIB,
                V2 + "pod/memory.max": 16 * GIB,
                V2 + "pod/memory.current": 15 * GIB,
                V2 + "pod/memory.stat": f"anon 1\nactive_file {GIB}\ninactive_file {3 * GIB}",
            },
            5,
            "cgroup",
        ),
        (
            {
                "proc/self/cgroup": "3:cpu:/other\n4:memory:/docker/not-mounted-here",
                V1 + "memory.limit_in_bytes": 8 * GIB,
                V1 + "memory.usage_in_bytes": 6 * GIB,
                V1 + "memory.stat": f"inactive_file 0\ntotal_inactive_file {GIB}",
            },
            3,
            "cgroup",
        ),
    ],
)
def test_the_tightest_limit_counts_and_the_page_cache_is_free(tmp_path, files, gib, limit):
    for name, text in (files | {"proc/meminfo": f"MemAvailable: {64 << 20} kB"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    room = available_memory(root=tmp_path)
    assert room.bytes == gib * GIB and limit in room.limited_by


def test_dev_shm_counts_only_for_a_pool_that_lives_there(tmp_path):
    for folder in ("proc", "dev/shm"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "proc/meminfo").write_text(f"MemAvailable: {1 << 50} kB\n")
    assert "/dev/shm" in available_memory(shared=True, root=tmp_path).limited_by
    assert "host" in available_memory(root=tmp_path).limited_by
