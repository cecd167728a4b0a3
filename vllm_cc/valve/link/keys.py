"""A node's private key file: a line that gives the format's version, then the key as PEM."""

import base64
import os
import re
import stat
import subprocess
import tempfile
from pathlib import Path
from typing import BinaryIO

from vllm_cc.errors import CcError
from vllm_cc.valve.link.native import program

FORMAT_VERSION = 1
MAX_FILE_BYTES = 4096

_FIRST_LINE = "vllm-cc link key, version {}\n"
_VERSION = re.compile(_FIRST_LINE.format(r"(\d+)\r?").encode())


def create_key(path: Path) -> None:
    pem = _run_native("keygen", path, key=None)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".link-key-") as draft:
            draft.write(_FIRST_LINE.format(FORMAT_VERSION).encode() + pem)
            draft.flush()
            os.fsync(draft.fileno())
            # Unlike a rename, this never replaces a file.
            os.link(draft.name, path)
    except OSError as error:
        if os.path.lexists(path):
            raise CcError(
                f"{path} exists, and is left as it is. `vllm-cc link pubkey` prints a key's "
                "public half"
            ) from None
        raise CcError(f"cannot write {path}: {error.strerror}") from None


def open_key(path: Path) -> BinaryIO:
    """The file is checked once it is open, so that it cannot be swapped afterwards."""
    try:
        # Non-blocking, or a named pipe would hang here.
        file = open(  # noqa: SIM115
            path, "rb", buffering=0, opener=lambda name, mode: os.open(name, mode | os.O_NONBLOCK)
        )
    except FileNotFoundError:
        raise CcError(f"there is no key at {path}; `vllm-cc link keygen` makes one") from None
    except OSError as error:
        raise CcError(f"cannot read the key {path}: {error.strerror}") from None
    try:
        _check_key_file(path, file)
    except CcError:
        file.close()
        raise
    return file


def public_key(path: Path, key: BinaryIO) -> bytes:
    fingerprint = _run_native("fingerprint", path, key)
    key.seek(0)
    return fingerprint


def format_public_key(fingerprint: bytes) -> str:
    return base64.b64encode(fingerprint).decode()


def _check_key_file(path: Path, file: BinaryIO) -> None:
    found = os.fstat(file.fileno())
    is_small_file = stat.S_ISREG(found.st_mode) and found.st_size <= MAX_FILE_BYTES
    version = _VERSION.match(os.pread(file.fileno(), 64, 0)) if is_small_file else None
    if not version:
        raise CcError(f"{path} is not a key made by `vllm-cc link keygen`")
    if int(version[1]) != FORMAT_VERSION:
        raise CcError(
            f"{path} is a key of version {int(version[1])}; this release reads {FORMAT_VERSION}"
        )
    if found.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise CcError(
            f"other users have access to the key {path} (mode {stat.S_IMODE(found.st_mode):o}). "
            "Run `chmod 600` on it, or make a new key if anyone may have read it"
        )
    if str(found.st_uid) not in ("0", str(os.geteuid()), os.environ.get("SUDO_UID")):
        raise CcError(f"the key {path} belongs to another user ({found.st_uid}), who can read it")


def _run_native(action: str, path: Path, key: BinaryIO | None) -> bytes:
    done = subprocess.run([program(), action], stdin=key, capture_output=True, check=False)
    if done.returncode != 0:
        cause = done.stderr.decode(errors="replace").strip().removeprefix("vllm-cc link: ")
        raise CcError(f"{path}: {cause}")
    return done.stdout
