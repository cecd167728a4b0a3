"""How much more memory this process and its siblings may take."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# For each version of cgroups: the limit, the usage, and the prefix of the statistics.
_FILES = {
    2: ("memory.max", "memory.current", ""),
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


class Room(NamedTuple):
    bytes: int
    limited_by: str


def available_memory(shared: bool = False, root: Path = Path("/")) -> Room:
    """The page cache counts as free, since a checkpoint's fills it and it can be dropped."""
    host = _read_table(root / "proc/meminfo")["MemAvailable:"] * 1024
    rooms = [Room(host, "the host's memory"), *_cgroup_rooms(root)]
    if shared:
        with suppress(OSError):
            rooms.append(Room(shutil.disk_usage(root / "dev/shm").free, "the size of /dev/shm"))
    return min(rooms)


def _cgroup_rooms(root: Path) -> Iterator[Room]:
    for version, folder in _own_cgroups(root):
        limit, usage, prefix = _FILES[version]
        # A limit of `max` is no number, and the root has no such files.
        with suppress(OSError, ValueError):
            left = int((folder / limit).read_text()) - int((folder / usage).read_text())
            with suppress(OSError):
                table = _read_table(folder / "memory.stat")
                left += sum(table.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
            yield Room(max(0, left), "the cgroup's limit")


def _own_cgroups(root: Path) -> Iterator[tuple[int, Path]]:
    """With their ancestors. In a container only the topmost of these paths may exist."""
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            mount = root / "sys/fs/cgroup" / ("memory" if controllers else "")
            own = Path(path.lstrip("/"))
            yield from ((1 if controllers else 2, mount / each) for each in (own, *own.parents))


def _read_table(path: Path) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, path.read_text().splitlines())}
