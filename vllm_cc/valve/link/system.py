"""What the link needs of Linux: capabilities, network namespaces and iproute2."""

import contextlib
import ctypes
import os
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from vllm_cc.errors import CcError

NAMESPACES = Path("/run/netns")

_CAPABILITY_BITS = {"CAP_NET_ADMIN": 12, "CAP_SYS_ADMIN": 21}
_CLONE_NEWNET = 0x40000000


def require_capabilities(purpose: str, *names: str) -> None:
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    held = int(status["CapEff"], 16)
    if missing := [name for name in names if not held >> _CAPABILITY_BITS[name] & 1]:
        raise CcError(
            f"{purpose} needs {' and '.join(missing)}. Run it as root, "
            "and in a container add what is missing with --cap-add"
        )


def ip(*words: str) -> str:
    search_path = os.pathsep.join([os.environ.get("PATH", os.defpath), "/usr/sbin", "/sbin"])
    if not (tool := shutil.which("ip", path=search_path)):
        raise CcError("the link needs the `ip` command; install iproute2")
    done = subprocess.run([tool, *words], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise CcError(f"`ip {' '.join(words)}` failed: {done.stderr.strip()}")
    return done.stdout


def is_namespace(path: Path) -> bool:
    """False too for the bare file that stays behind when its mount is gone."""
    try:
        return path.stat().st_dev == Path("/proc/self/ns/net").stat().st_dev
    except OSError:
        return False


def processes_in(namespace: Path) -> int:
    count = 0
    for candidate in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            count += (candidate / "ns/net").samefile(namespace)
    return count


@contextlib.contextmanager
def entered(namespace: Path) -> Iterator[Path]:
    """Moves this thread into a network namespace, and yields a path to the one that it left."""
    with open("/proc/thread-self/ns/net", "rb") as home, namespace.open("rb") as target:
        _set_namespace(target.fileno())
        try:
            yield Path(f"/proc/{os.getpid()}/fd/{home.fileno()}")
        finally:
            _set_namespace(home.fileno())


def _set_namespace(fd: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(fd, _CLONE_NEWNET) != 0:
        raise CcError(f"cannot enter a network namespace: {os.strerror(ctypes.get_errno())}")
