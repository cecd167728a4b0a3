"""What is known of the links on this machine. Only root may read it: the counters show the load."""

import contextlib
import fcntl
import json
import os
import socket
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vllm_cc.errors import CcError
from vllm_cc.valve.link.network import Layout

STATE_ROOT = Path("/run/vllm-cc/link")
FORMAT_VERSION = 1
ANSWER_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Record:
    layout: Layout
    pid: int
    key_path: str
    rate: float
    cell_size: int
    peers: dict[str, dict[str, str]]


class State:
    """One node's folder under STATE_ROOT."""

    def __init__(self, node: str) -> None:
        self.node = node
        self.folder = STATE_ROOT / node
        self.socket_path = self.folder / "status"
        self.log_path = self.folder / "log"
        self.hosts_path = self.folder / "hosts"
        self._record_path = self.folder / "record.json"

    def read(self) -> Record | None:
        try:
            fields = json.loads(self._record_path.read_text())
        except FileNotFoundError:
            return None
        if (version := fields.pop("format_version")) != FORMAT_VERSION:
            raise CcError(f"another release (state version {version}) brought {self.node} up")
        return Record(layout=Layout(**fields.pop("layout")), **fields)

    def write(self, record: Record) -> None:
        self.folder.mkdir(exist_ok=True)
        draft = self._record_path.with_suffix(".part")
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION} | asdict(record)))
        draft.replace(self._record_path)

    def listen(self) -> socket.socket:
        self.socket_path.unlink(missing_ok=True)
        listener = socket.socket(socket.AF_UNIX)
        listener.bind(str(self.socket_path))
        listener.listen()
        listener.setblocking(False)
        return listener

    def is_running(self) -> bool:
        """The link's process is the only holder of its socket, so this cannot be out of date."""
        with socket.socket(socket.AF_UNIX) as probe:
            probe.setblocking(False)
            try:
                probe.connect(str(self.socket_path))
            except (FileNotFoundError, ConnectionRefusedError):
                return False
            except BlockingIOError:
                pass
        return True

    def require_running(self) -> Record:
        if not (record := self.read()) or not self.is_running():
            raise self._stopped()
        return record

    def ask(self) -> dict[str, Any]:
        with socket.socket(socket.AF_UNIX) as client:
            client.settimeout(ANSWER_TIMEOUT_SECONDS)
            try:
                client.connect(str(self.socket_path))
                with client.makefile("rb") as answer:
                    return json.load(answer)
            except (TimeoutError, BlockingIOError):
                raise CcError(f"the link of {self.node} runs, but does not answer") from None
            except (OSError, ValueError):
                raise self._stopped() from None

    def _stopped(self) -> CcError:
        log = f" Its log is {self.log_path}." if self.log_path.exists() else ""
        return CcError(
            f"the link of {self.node} has stopped, and nothing gets out.{log} "
            "`vllm-cc link up` starts it again"
        )


def find_state(node: str | None) -> State:
    """The named node's, or else the only one's."""
    try:
        known = sorted(name for name in os.listdir(STATE_ROOT) if State(name).read())
    except FileNotFoundError:
        known = []
    except PermissionError:
        raise CcError(f"only root may read {STATE_ROOT}; run this as root") from None
    if not known:
        raise CcError("no link is up on this machine; `vllm-cc link up` brings one up")
    if node is None and len(known) > 1:
        raise CcError(f"this machine has several nodes ({', '.join(known)}); pick one with --node")
    if node is not None and node.lower() not in known:
        raise CcError(f"no node named {node!r} is up here. These are: {', '.join(known)}")
    return State(known[0] if node is None else node.lower())


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Lets one command at a time bring a link up or down."""
    try:
        STATE_ROOT.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = os.open(STATE_ROOT, os.O_RDONLY)
    except OSError as error:
        raise CcError(f"cannot keep the link's state in {STATE_ROOT}: {error.strerror}") from None
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        yield
    finally:
        os.close(folder)
