"""Checks a safetensors checkpoint before any of it crosses. Each error names the file."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open

from vllm_cc.errors import CcError

_SHARD = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.safetensors)")
_COPY_AGAIN = "Download or copy it again."


def size_on_disk(model: str, revision: str | None, cache: str | None) -> int:
    """0 for a model that has yet to be downloaded."""
    with suppress(OSError, ValueError):
        if not Path(model).is_dir():
            model = snapshot_download(
                model, revision=revision, cache_dir=cache, local_files_only=True
            )
        files = list(Path(model).glob("*.safetensors"))
        # Mistral's repositories hold the weights twice.
        chosen = [file for file in files if file.name.startswith("consolidated")] or files
        return sum(file.stat().st_size for file in chosen)
    return 0


def check_shards(files: Sequence[str], index: Path, are_all: bool) -> dict[str, Path]:
    """Returns the tensors that the index promises and their files lack. They may not be needed."""
    paths = [Path(file) for file in files]
    names = {name for path in paths for name in _read_names(path)}
    if not are_all:
        return {}
    if not index.is_file():
        _require_every_number(paths)
        return {}
    promised = json.loads(index.read_bytes())["weight_map"]
    return {name: index.parent / file for name, file in promised.items() if name not in names}


def require_needed(lacking: Mapping[str, Path], unwritten: Iterable[str]) -> None:
    """Models rename their weights, so a tensor counts as needed if its layer has a gap."""
    layers = set(map(_layer_of, unwritten))
    for name, file in lacking.items():
        if _layer_of(name) in layers:
            raise CcError(f"{file} lacks {name}, which the index puts there. {_COPY_AGAIN}")


def _layer_of(name: str) -> str | None:
    return next((part for part in name.split(".") if part.isdecimal()), None)


def _read_names(path: Path) -> list[str]:
    try:
        with safe_open(path, framework="np") as shard:
            return list(shard.keys())
    except SafetensorError as error:
        raise CcError(f"{path} {_diagnose(path, error)}") from None
    except (OSError, MemoryError) as error:
        raise CcError(f"cannot read {path}: {error}") from None


def _diagnose(path: Path, error: Exception) -> str:
    size = path.stat().st_size
    with path.open("rb") as file:
        opening = file.read(32)
        if opening.startswith(b"version https://git-lfs"):
            return "is a Git LFS pointer, and not the weights. Run `git lfs pull`."
        length = int.from_bytes(opening[:8], "little")
        if size <= 8 or (opening[8:9] == b"{" and size < 8 + length):
            return f"is cut short, at {size} bytes, within its header. {_COPY_AGAIN}"
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            file.seek(8)
            header = json.loads(file.read(min(length, 100 << 20)))
            ends = [t["data_offsets"][1] for n, t in header.items() if n != "__metadata__"]
            if size < (whole := 8 + length + max(ends)):
                return f"is cut short: it has {size} of {whole} bytes. {_COPY_AGAIN}"
    return f"has a bad header ({error}). {_COPY_AGAIN}"


def _require_every_number(paths: Sequence[Path]) -> None:
    """With no index, only the names show that a shard is missing. Some count from 0."""
    numbered = [(path, found) for path in paths if (found := _SHARD.fullmatch(path.name))]
    for path, found in numbered:
        stem, digits, tail, count = found.groups()
        present = {int(other[2]) for _, other in numbered if (other[1], other[3]) == (stem, tail)}
        expected = range(int(count)) if 0 in present else range(1, int(count) + 1)
        if (absent := next((n for n in expected if n not in present), None)) is not None:
            name = f"{stem}{absent:0{len(digits)}}{tail}"
            raise CcError(f"{path.with_name(name)} is missing. {_COPY_AGAIN}")
