"""Reads and applies unified diffs, as strictly as `git apply`, on hosts that have no git."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from vllm_cc.errors import CcError

_HUNK = re.compile(r"@@ -(\d+)(?:,(\d+))? \+\d+(?:,(\d+))? @@")
_NO_FILE = "/dev/null"
# Git gives a new empty file, such as an __init__.py, no --- and +++ lines. This is its blob's id.
_NEW_EMPTY_FILE = re.compile(r"^diff --git \S+ (\S+)\nnew file .*\nindex 0+\.\.e69de29.*\n", re.M)
_UNSUPPORTED = ("GIT binary patch", "Binary files ", "rename from ", "copy from ")


@dataclass(frozen=True)
class Hunk:
    line: int
    old: list[str]
    new: list[str]


@dataclass(frozen=True)
class FileDiff:
    path: str
    creates: bool
    deletes: bool
    hunks: list[Hunk]

    def apply(self, text: str | None) -> str | None:
        """None stands for a file that is absent, before or after."""
        if self.creates != (text is None):
            raise CcError(f"{self.path} {'already exists' if self.creates else 'is missing'}")
        lines, shift = _split(text or ""), 0
        for hunk in self.hunks:
            size = len(hunk.old)
            places = [i for i in range(len(lines) - size + 1) if lines[i : i + size] == hunk.old]
            if not places:
                raise CcError(f"{self.path} differs near line {hunk.line}")
            _, start = min((abs(i - (hunk.line - 1 + shift)), i) for i in places)
            lines[start : start + size] = hunk.new
            shift = start + len(hunk.new) - (hunk.line - 1 + size)
        return None if self.deletes else "".join(lines)


def parse(text: str) -> list[FileDiff]:
    # A commit message may hold anything, so start at the first file.
    _, first, rest = f"\n{text}".partition("\ndiff --git ")
    body = _NEW_EMPTY_FILE.sub(rf"--- {_NO_FILE}\n+++ \1\n", first + rest)
    lines = iter(_split(re.sub(r"\n\\ No newline at end of file\n", "\0\n", body)))
    diffs: list[FileDiff] = []
    for line in lines:
        if line.startswith(_UNSUPPORTED):
            raise CcError(f"only changes to text are supported, not {line.strip()!r}")
        if line.startswith("--- "):
            old, new = line[4:].strip(), next(lines, "")[4:].strip()
            path = _strip_prefix(old if new == _NO_FILE else new)
            diffs.append(FileDiff(path, old == _NO_FILE, new == _NO_FILE, []))
        elif diffs and (header := _HUNK.match(line)):
            diffs[-1].hunks.append(_read_hunk(header, lines))
    if not diffs:
        raise CcError("it holds no diff in git's format")
    return diffs


def _read_hunk(header: re.Match[str], lines: Iterator[str]) -> Hunk:
    start, old_size, new_size = (int(number or 1) for number in header.groups())
    hunk = Hunk(start, [], [])
    while len(hunk.old) < old_size or len(hunk.new) < new_size:
        line = next(lines, "")
        if line[:1] not in (" ", "-", "+"):
            raise CcError(f"the hunk {header[0]} is cut short")
        content = line[1:].removesuffix("\0\n")
        if line[0] != "+":
            hunk.old.append(content)
        if line[0] != "-":
            hunk.new.append(content)
    return hunk


def _strip_prefix(name: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or len(path.parts) < 2:
        raise CcError(f"{name!r} is not a path inside the tree")
    return "/".join(path.parts[1:])


def _split(text: str) -> list[str]:
    """`str.splitlines` would also break at form feeds, and git does not."""
    return re.findall(r"[^\n]*\n|[^\n]+", text)
