"""What notes.toml says of each patch: our seams that it would retire, and related public work."""

import importlib
import tomllib
from dataclasses import dataclass, field

from patches.tool.series import Patch
from vllm_cc.engine.seam import Seam
from vllm_cc.errors import CcError


@dataclass(frozen=True)
class Note:
    # Each as FOLDER.NAME, in vllm_cc/engine/FOLDER/seams.py.
    seams: list[str] = field(default_factory=list)
    related: list[str] = field(default_factory=list)
    limits: str = ""
    trial: str = ""
    compilation: dict[str, object] = field(default_factory=dict)
    skips_hybrids: bool = False


def note_of(patch: Patch) -> Note:
    """Found by its subject, since the numbers change when upstream takes a patch."""
    file = patch.path.with_name("notes.toml")
    try:
        notes = tomllib.loads(file.read_text(encoding="utf-8")) if file.exists() else {}
        return Note(**notes.get(patch.subject, {}))
    except (tomllib.TOMLDecodeError, TypeError) as error:
        raise CcError(f"{file}: {error}") from None


def retiring_patches(patches: list[Patch]) -> dict[str, list[int]]:
    """By a seam's target, the numbers of the patches that mend what it is for."""
    numbers: dict[str, list[int]] = {}
    for number, patch in enumerate(patches, 1):
        for target in dict.fromkeys(_seam(name).target for name in note_of(patch).seams):
            numbers.setdefault(target, []).append(number)
    return numbers


def _seam(name: str) -> Seam:
    folder, _, constant = name.partition(".")
    try:
        return getattr(importlib.import_module(f"vllm_cc.engine.{folder}.seams"), constant)
    except (ImportError, AttributeError):
        raise CcError(f"notes.toml names the seam {name}, which does not exist") from None
