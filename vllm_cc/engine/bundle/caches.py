"""The caches that a bundle holds, where their libraries look for them, and what each depends on."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from vllm_cc.errors import CcError

GPU, MODEL = "GPU", "model"
PACKAGES = ("vllm", "torch", "triton", "flashinfer-python")
_VLLM, _TORCH, _TRITON, FLASHINFER_PACKAGE = PACKAGES


class Cache(NamedTuple):
    name: str
    folders: tuple[str, ...]
    # It is left out if one of these differs. Each library checks its own finer keys as well.
    needs: tuple[str, ...]


COMPILED_MODEL = Cache(
    "torch.compile", ("vllm/torch_compile_cache", "inductor"), (GPU, MODEL, _VLLM, _TORCH, _TRITON)
)
TRITON = Cache("Triton", ("triton",), (GPU, _TRITON))
FLASHINFER = Cache("FlashInfer", ("flashinfer",), (GPU, FLASHINFER_PACKAGE))
TUNING = Cache("FlashInfer's tuning", ("tuning",), (GPU, MODEL, FLASHINFER_PACKAGE))
# The rest of vLLM's folder stays out. It describes one host, as its test of peer access does.
CACHES = (
    Cache("model facts", ("vllm/modelinfos",), (_VLLM,)),
    COMPILED_MODEL,
    TRITON,
    FLASHINFER,
    TUNING,
    Cache("DeepGEMM", ("deep_gemm",), (GPU, _VLLM)),
    Cache("other kernels", ("other",), (GPU, _VLLM, _TORCH)),
)

TUNING_VARIABLE = "VLLM_FLASHINFER_AUTOTUNE_CACHE_DIR"
_FOLDER_OF_VARIABLE = {
    "VLLM_CACHE_ROOT": "vllm",
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "FLASHINFER_WORKSPACE_BASE": "flashinfer",
    TUNING_VARIABLE: "tuning",
    "DG_JIT_CACHE_DIR": "deep_gemm",
    "CUDA_CACHE_PATH": "other/driver",
    "CUTE_DSL_CACHE_DIR": "other/cute_dsl",
    "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": "other/flash_attention",
    "HUMMING_CACHE_DIR": "other/humming",
    "MINFER_FMHA_CACHE_DIR": "other/fmha",
    "QUACK_CACHE_DIR": "other/quack",
    "TILELANG_CACHE_DIR": "other/tilelang",
    "TORCH_EXTENSIONS_DIR": "other/torch_extensions",
    "TVM_FFI_CACHE_DIR": "other/tvm_ffi",
}
# The first lists the values of all vLLM's variables.
_NOT_SAVED = ("cache_key_factors.json", ".log", ".lock")
# One compilation or tuning leaves one such file. `model` is a whole compiled model.
_RESULTS = (".cubin", ".so", ".o", ".autotune.json", ".best_config", "/model")


def variables(folder: Path) -> dict[str, str]:
    return {name: str(folder / below) for name, below in _FOLDER_OF_VARIABLE.items()}


def cache_of(path: str) -> Cache | None:
    """`path` is from the top of the folder."""
    return next((c for c in CACHES if path.startswith(tuple(f"{f}/" for f in c.folders))), None)


def files_of(cache: Cache, folder: Path) -> Iterator[Path]:
    for below in cache.folders:
        for path in (folder / below).rglob("*"):
            if path.is_file() and not path.is_symlink() and not path.name.endswith(_NOT_SAVED):
                yield path


def compiled_since(folder: Path, time_ns: int) -> dict[str, list[Path]]:
    """By the time of change, which unlike that of modification does not come with a bundle."""
    found = {
        cache.name: [
            path
            for path in files_of(cache, folder)
            if (str(path).endswith(_RESULTS) or (cache is TUNING and path.suffix == ".json"))
            and path.stat().st_ctime_ns > time_ns
        ]
        for cache in CACHES
    }
    return {name: paths for name, paths in found.items() if paths}


def unfit(made_for: Mapping[str, str], here: Mapping[str, str]) -> dict[str, list[Cache]]:
    """Each fact of `here` that differs, with the caches that depend on it."""
    differing = [fact for fact in here if made_for.get(fact) != here[fact]]
    return {fact: [cache for cache in CACHES if fact in cache.needs] for fact in differing}


def mend_triton_paths(folder: Path) -> None:
    """Triton lists a kernel's files by their whole paths, and would load them from there."""
    for group in (folder / TRITON.folders[0]).rglob("__grp__*"):
        try:
            listed = json.loads(group.read_bytes())["child_paths"]
            paths = {name: str(group.with_name(Path(old).name)) for name, old in listed.items()}
        except (ValueError, LookupError, TypeError, AttributeError):
            raise CcError(f"the bundle's {group.name} is not a list of Triton's") from None
        group.write_text(json.dumps({"child_paths": paths}))
