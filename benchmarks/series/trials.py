"""Which patches run under which load, and the arguments of `vllm-cc bench` for that."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path

from patches.tool.measured import digest
from patches.tool.notes import note_of
from patches.tool.scratch import installed_root, write_scratch
from patches.tool.series import Patch, changes_of, read_series
from vllm_cc.errors import CcError
from vllm_cc.harness.arms import STOCK
from vllm_cc.harness.cases import split_list

TRIALS = ("decode", "crowded", "logprobs", "offload", "tokens")
DECODE, CROWDED, LOGPROBS, OFFLOAD, TOKENS = TRIALS
SERIES = "series"
# Without it, every store fails on stock's CC path. So both sides of OFFLOAD have it.
_STORES_WORK = "[Bugfix] Keep Event.elapsed_time under CC"


@dataclass(frozen=True)
class Size:
    concurrency: int
    # No request is preempted, but for a tenth of them on the crowded dense shape.
    cache_gib: float


@dataclass(frozen=True)
class Shape:
    usual: Size
    crowded: Size
    flags: tuple[str, ...] = ()
    is_hybrid: bool = False

    def is_changed_by(self, patch: Patch) -> bool:
        return not (self.is_hybrid and note_of(patch).skips_hybrids)


SHAPES = {
    "8b": Shape(Size(128, 4.5), Size(512, 15)),
    # The states of 512 requests would take 36 GiB in each server.
    "hybrid-moe": Shape(
        Size(128, 9), Size(256, 18), ("--gdn-prefill-backend", "triton"), is_hybrid=True
    ),
    # For the CPU preview.
    "draft": Shape(Size(2, 0.1), Size(4, 0.1)),
}


@dataclass(frozen=True)
class Build:
    """One arm's vLLM."""

    name: str
    # Those that it measures, and those that its baseline has too.
    patches: tuple[Patch, ...]
    shared: tuple[Patch, ...] = ()

    @property
    def digest(self) -> str:
        return digest(self.patches)

    @property
    def compilation(self) -> dict[str, object]:
        return {k: v for patch in self.patches for k, v in note_of(patch).compilation.items()}

    def write(self, parent: Path) -> Path:
        """The folder for PYTHONPATH."""
        root, folder = installed_root(), parent / self.name
        if not folder.exists():
            write_scratch(root, changes_of([*self.shared, *self.patches], root), folder)
        return folder


def whole_series() -> Build:
    return Build(SERIES, tuple(read_series()))


def builds_of(trial: str, shape: Shape, only: str | None) -> list[Build]:
    """The baseline comes first, and the series next, so that the two run close together."""
    series = whole_series()
    shared = tuple(p for p in series.patches if trial == OFFLOAD and p.subject == _STORES_WORK)
    known, usual = {SERIES: series}, [SERIES] if trial == DECODE else []
    for number, patch in enumerate(series.patches, 1):
        note = note_of(patch)
        if note.trial and shape.is_changed_by(patch):
            known[str(number)] = Build(f"patch-{number}", (patch,), shared)
            usual += [str(number)] if note.trial == trial else []
    if only is None and not usual:
        raise CcError(f"the patches of the {trial} trial change nothing on this shape")
    names = usual if only is None else split_list(only.lower())
    if not names or not set(names) <= known.keys():
        raise CcError(f"on this shape, --only takes some of {', '.join(known)}, not {only!r}")
    return [Build(STOCK, (), shared), *(known[name] for name in dict.fromkeys(names))]


def arm_words(build: Build, shape: Shape, parent: Path) -> list[str]:
    words = [f"{build.name}:", STOCK]
    if build.patches or build.shared:
        words.append(f"PYTHONPATH={build.write(parent)}")
    if build.compilation and not shape.is_hybrid:
        words += ["--compilation-config", json.dumps(build.compilation)]
    return ["--arm", shlex.join(words)]


def size_of(trial: str, shape: Shape) -> Size:
    return shape.crowded if trial == CROWDED else shape.usual


def workload_of(trial: str) -> str:
    return trial if trial == LOGPROBS else DECODE


def serve_flags(trial: str, shape: Shape) -> list[str]:
    size = size_of(trial, shape)
    # With fewer rows, stock's graphs would be narrower than its default's.
    rows = max(size.concurrency, 256)
    flags = f"--load-format dummy --max-model-len 512 --max-num-seqs {rows}"
    flags += f" --kv-cache-memory-bytes {int(size.cache_gib * 2**30)}"
    flags += " --kv-offloading-size 2" if trial == OFFLOAD else ""
    return [*flags.split(), *shape.flags]
