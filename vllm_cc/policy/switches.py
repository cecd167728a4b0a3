"""The switches that a plan is made of, and which of them go together."""

import re
from dataclasses import dataclass
from enum import StrEnum

from vllm_cc.errors import CcError


class Switch(StrEnum):
    # Numbered after Yin and Wang's patches (arXiv 2606.23969, sections 5.3 to 5.5).
    PACKED_UPLOADS = "v1"
    PINNED_OUTPUTS = "v4"
    NO_COPY_STREAM = "v5"
    PERSISTENT_OUTPUTS = "v8"
    FULL_GRAPHS = "v9"
    DRAIN = "v10c"
    SYNC = "sync"

    PIECEWISE = "piecewise"
    STAGING = "staging"
    SKIP_UNCHANGED = "skip-unchanged"
    PACKED_DOWNLOAD = "packed-download"
    PROBED_ROUTE = "probed-route"
    PAGEABLE_ROUTE = "pageable-route"
    STAGED_ROUTE = "staged-route"
    MIXED_GRAPHS = "mixed-graphs"
    WIDE_GRAPHS = "wide-graphs"
    POOL_LOADER = "pool-loader"
    KV_ROUTE = "kv-route"


INTENTS = {
    Switch.PACKED_UPLOADS: "batch a step's small uploads into one",
    Switch.PINNED_OUTPUTS: "download outputs into persistent pinned memory",
    Switch.NO_COPY_STREAM: "download on the compute stream, with no wait_stream",
    Switch.PERSISTENT_OUTPUTS: "persistent output buffers, an event ring, the compute stream",
    Switch.FULL_GRAPHS: "set cudagraph_mode=FULL",
    Switch.DRAIN: "drain outputs on a worker thread",
    Switch.SYNC: "schedule synchronously",
    Switch.PIECEWISE: "set cudagraph_mode=PIECEWISE",
    Switch.STAGING: "keep stock's staging and drain for the copies that no other switch takes",
    Switch.SKIP_UNCHANGED: "keep index buffers on the GPU, and upload only what changed",
    Switch.PACKED_DOWNLOAD: "pack a step's outputs into one download",
    Switch.PROBED_ROUTE: "upload by the route that a probe at start-up finds not to wait",
    Switch.PAGEABLE_ROUTE: "upload small packets from pageable memory, on the compute stream",
    Switch.STAGED_ROUTE: "upload from pinned memory, on an idle stream",
    Switch.MIXED_GRAPHS: "replay a step that mixes prefill and decode as one CUDA graph",
    Switch.WIDE_GRAPHS: "with mixed-graphs, capture steps of twice as many tokens as vLLM does",
    Switch.POOL_LOADER: "load safetensors through a pool of CUDA contexts",
    Switch.KV_ROUTE: "move offloaded KV blocks in packed slices, off the engine thread",
}

DEFAULT = frozenset(
    {
        Switch.PACKED_UPLOADS,
        Switch.DRAIN,
        Switch.STAGING,
        Switch.SKIP_UNCHANGED,
        Switch.PACKED_DOWNLOAD,
        Switch.PROBED_ROUTE,
        Switch.MIXED_GRAPHS,
        Switch.WIDE_GRAPHS,
        Switch.POOL_LOADER,
        Switch.KV_ROUTE,
    }
)
ROUTES = frozenset({Switch.PROBED_ROUTE, Switch.PAGEABLE_ROUTE, Switch.STAGED_ROUTE})
GRAPH_MODES = frozenset({Switch.FULL_GRAPHS, Switch.PIECEWISE, Switch.MIXED_GRAPHS})
UNDESCRIBED = ("v2", "v3", "v6", "v7", "v10a", "v10b")

_BEHIND_NEXT_STEP = "a drain thread on the compute stream would queue behind the next step"
_EXCLUSIVE = {
    frozenset({Switch.DRAIN, Switch.NO_COPY_STREAM}): _BEHIND_NEXT_STEP,
    frozenset({Switch.DRAIN, Switch.PERSISTENT_OUTPUTS}): _BEHIND_NEXT_STEP,
    ROUTES: "each chooses the upload route",
    GRAPH_MODES: "each chooses how CUDA graphs are captured",
}


@dataclass(frozen=True)
class Variant:
    switches: frozenset[Switch] = DEFAULT
    # False for a list of names, which gets exactly those and no choice of ours.
    from_default: bool = True


def in_order(switches: frozenset[Switch]) -> list[Switch]:
    return [switch for switch in Switch if switch in switches]


def conflicts_of(switch: Switch) -> list[Switch]:
    rivals = frozenset().union(*(group for group in _EXCLUSIVE if switch in group))
    return in_order(rivals - {switch})


def parse_variant(text: str) -> Variant:
    names = [name for name in re.split(r"[\s,+]+", text.lower().replace("_", "-")) if name]
    if not names:
        raise CcError(f"the variant is empty. {_what_exists()}")
    added = {_lookup(n) for n in names if n not in ("default", "none") and not n.startswith("no-")}
    removed = {_lookup(name.removeprefix("no-")) for name in names if name.startswith("no-")}
    if both := added & removed:
        raise CcError(f"the variant both adds and removes {min(both)}")
    from_default = "default" in names or (bool(removed) and not added and "none" not in names)
    switches = frozenset((added | DEFAULT if from_default else added) - removed)
    for group, reason in _EXCLUSIVE.items():
        if len(clash := in_order(group & switches)) > 1:
            inherited = [switch for switch in clash if switch not in added]
            hint = f" Add no-{inherited[0]} to take it out of the default set." if inherited else ""
            raise CcError(f"switches {clash[0]} and {clash[1]} conflict: {reason}.{hint}")
    return Variant(switches, from_default)


def _lookup(name: str) -> Switch:
    if name in UNDESCRIBED:
        raise CcError(f"the paper does not describe {name}, so it has no port. {_what_exists()}")
    try:
        return Switch(name)
    except ValueError:
        raise CcError(f"there is no switch {name[:40]!r}. {_what_exists()}") from None


def _what_exists() -> str:
    return f"These exist: none, default, {', '.join(Switch)}. See `vllm-cc variants`."
