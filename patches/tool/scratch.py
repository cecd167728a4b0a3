"""A patched vLLM for PYTHONPATH, made of links to the installed one and a few real files."""

import importlib.util
import shutil
from pathlib import Path

from patches.tool.series import Changes
from vllm_cc.errors import CcError


def installed_root() -> Path:
    """The folder that holds the vllm package. Finding it does not import it."""
    spec = importlib.util.find_spec("vllm")
    if spec is None or spec.origin is None:
        raise CcError("vLLM is not installed for this Python. Run `make install`.")
    return Path(spec.origin).absolute().parents[1]


def require_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise CcError(f"{folder} exists and is not an empty folder. Move it, or name another.")


def write_scratch(root: Path, changes: Changes, destination: Path) -> None:
    require_empty(destination)
    destination.mkdir(parents=True, exist_ok=True)
    (destination / "vllm").symlink_to(root / "vllm")
    for path, text in changes.items():
        file = destination / path
        for parent in reversed(Path(path).parents):
            _make_real(destination / parent)
        # Writing through the link would change the installed file.
        file.unlink(missing_ok=True)
        for stale in file.parent.glob(f"__pycache__/{file.stem}.*.pyc"):
            stale.unlink()
        if text is not None:
            file.write_bytes(text.encode())


def _make_real(folder: Path) -> None:
    """Turns a link to a folder into a folder of links."""
    if not folder.is_symlink():
        folder.mkdir(exist_ok=True)
        return
    original = folder.readlink()
    folder.unlink()
    folder.mkdir()
    for entry in original.iterdir():
        if entry.name == "__pycache__":
            shutil.copytree(entry, folder / entry.name)
        else:
            (folder / entry.name).symlink_to(entry)
