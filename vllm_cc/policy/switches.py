"""The switches that a plan is made of, and which of them go together."""

import re
from dataclasses import dataclass
from enum import StrEnum

from vllm_cc.errors import CcError

_ROUTE = "each chooses the upload route"
_GRAPH_MODE = "each chooses how CUDA graphs are captured"
_BEHIND_NEXT_STEP = "a drain thread on the compute stream would queue behind the next step"
_ON, _OFF = True, False


class Switch(StrEnum):
    """Each is its name, its intent, its default, and what it conflicts with.

    `conflict` is a reason. It holds against `rival`, or else against all with the same reason.
    """

    intent: str
    is_default: bool
    conflict: str
    rival: str

    def __new__(
        cls,
        name: str,
        intent: str = "",
        is_default: bool = _OFF,
        conflict: str = "",
        rival: str = "",
    ) -> "Switch":
        switch = str.__new__(cls, name)
        switch._value_, switch.intent, switch.is_default = name, intent, is_default
        switch.conflict, switch.rival = conflict, rival
        return switch

    # Numbered after Yin and Wang's patches (arXiv 2606.23969, sections 5.3 to 5.5).
    PACKED_UPLOADS = "v1", "batch a step's small uploads into one", _ON
    PINNED_OUTPUTS = "v4", "download outputs into persistent pinned memory", _OFF
    NO_COPY_STREAM = (
        "v5",
        "download on the compute stream, with no wait_stream",
        _OFF,
        _BEHIND_NEXT_STEP,
        "v10c",
    )
    PERSISTENT_OUTPUTS = (
        "v8",
        "persistent output buffers, an event ring, the compute stream",
        _OFF,
        _BEHIND_NEXT_STEP,
        "v10c",
    )
    FULL_GRAPHS = "v9", "set cudagraph_mode=FULL", _OFF, _GRAPH_MODE
    DRAIN = "v10c", "drain outputs on a worker thread", _ON
    SYNC = "sync", "schedule synchronously", _OFF

    PIECEWISE = "piecewise", "set cudagraph_mode=PIECEWISE", _OFF, _GRAPH_MODE
    STAGING = (
        "staging",
        "keep stock's staging and drain for the copies that no other switch takes",
        _ON,
    )
    SKIP_UNCHANGED = (
        "skip-unchanged",
        "keep index buffers on the GPU, and upload only what changed",
        _ON,
    )
    PACKED_DOWNLOAD = "packed-download", "pack a step's outputs into one download", _ON
    PROBED_ROUTE = (
        "probed-route",
        "upload by the route that a probe at start-up finds not to wait",
        _ON,
        _ROUTE,
    )
    PAGEABLE_ROUTE = (
        "pageable-route",
        "upload small packets from pageable memory, on the compute stream",
        _OFF,
        _ROUTE,
    )
    STAGED_ROUTE = "staged-route", "upload from pinned memory, on an idle stream", _OFF, _ROUTE
    MIXED_GRAPHS = (
        "mixed-graphs",
        "replay a step that mixes prefill and decode as one CUDA graph",
        _ON,
        _GRAPH_MODE,
    )
    WIDE_GRAPHS = (
        "wide-graphs",
        "capture mixed steps that are too large for vLLM's graphs",
        _ON,
    )
    WHOLE_STEPS = (
        "whole-steps",
        "replay a decode step whole: inputs, forward, sampling and drafts",
        _ON,
    )
    ONE_DOWNLOADER = (
        "one-downloader",
        "with several GPUs, download only on the rank that replies",
        _ON,
    )
    CATCH_UP = (
        "catch-up",
        "when the API server falls behind, join each stream's tokens and admit requests first",
        _ON,
    )
    POOL_LOADER = "pool-loader", "load safetensors through a pool of CUDA contexts", _ON
    KV_ROUTE = "kv-route", "move offloaded KV blocks in packed slices, off the engine thread", _ON


INTENTS = {switch: switch.intent for switch in Switch}
DEFAULT = frozenset(switch for switch in Switch if switch.is_default)
ROUTES = frozenset(switch for switch in Switch if switch.conflict == _ROUTE)
GRAPH_MODES = frozenset(switch for switch in Switch if switch.conflict == _GRAPH_MODE)
UNDESCRIBED = ("v2", "v3", "v6", "v7", "v10a", "v10b")

# Sets of which a variant may hold only one, and why.
_EXCLUSIVE = {frozenset({s, Switch(s.rival)}): s.conflict for s in Switch if s.rival} | {
    ROUTES: _ROUTE,
    GRAPH_MODES: _GRAPH_MODE,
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
