"""The options of the cc_pool loader, and how large a pool a load deserves."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vllm_cc.errors import CcError
from vllm_cc.policy.profile import MAX_CONTEXTS, Profile, load_profile
from vllm_cc.policy.settings import as_text, parse_bool
from vllm_cc.units import parse_size

LOAD_FORMAT = "cc_pool"
# The one option of the default loader that does not ask for another way to read.
STOCK_OPTIONS = frozenset({"enable_weights_track"})

# One crosses, one lands, and two read: a thread reads at half the speed of one context's bridge.
_LANES_PER_CONTEXT = 4
_READ_GBPS_PER_CPU = 4.8
_LARGEST_SLOT, _SMALLEST_SLOT = 64 << 20, 1 << 20
# A little under the 16MiB that users are told, so that 16MB passes too.
_LEAST_STAGING = 15 * 10**6
# A context must save this long, since the costs are estimates.
_WORTHWHILE_S = 0.1
# A teardown this long ends within the forward pass of memory profiling.
_HIDDEN_TEARDOWN_S = 1.0
# A context with its slots, and what building the model may need beside its weights.
_CONTEXT_BYTES, _SPARE_BYTES = 1 << 30, 4 << 30


@dataclass(frozen=True)
class PoolOptions:
    # With the engine's own. None leaves it to the costs.
    contexts: int | None = None
    staging: int = 2 << 30
    prewarm: bool = True
    profile: str = "h200"


@dataclass(frozen=True)
class Surroundings:
    serialized: bool
    # Of this host, which its workers share.
    cpus: int
    workers: int
    # GPU memory that will be left once the weights are in.
    free_bytes: int


@dataclass(frozen=True)
class PoolSize:
    contexts: int
    lanes_per_context: int
    slot_bytes: int

    @property
    def batches_in_flight(self) -> int:
        return 2 * self.contexts * self.lanes_per_context

    @property
    def gpu_bytes(self) -> int:
        """The most that the pool holds once its last batch has landed."""
        return self.contexts * _CONTEXT_BYTES


def read_options(extra_config: Mapping[str, Any]) -> PoolOptions:
    if not isinstance(extra_config, Mapping):
        raise CcError('write --model-loader-extra-config as a table, such as {"contexts": 4}')
    values = {}
    for key, value in extra_config.items():
        if key in STOCK_OPTIONS:
            continue
        if key not in _PARSERS:
            raise CcError(f"{LOAD_FORMAT} has no option {key!r}; it has {', '.join(_PARSERS)}")
        try:
            if value is not None:
                values[key] = _PARSERS[key](as_text(value))
        except CcError as error:
            raise CcError(f"{LOAD_FORMAT}'s option {key}: {error}") from None
    return PoolOptions(**values)


def are_pool_options(extra_config: object) -> bool:
    return isinstance(extra_config, Mapping) and extra_config.keys() <= {*_PARSERS, *STOCK_OPTIONS}


def size_pool(weight_bytes: int, options: PoolOptions, around: Surroundings) -> PoolSize:
    contexts = options.contexts or _best_count(weight_bytes, load_profile(options.profile), around)
    # A lane has a slot, and two batches in flight that may each hold as much again.
    slots_per_context = 3 * _LANES_PER_CONTEXT
    contexts = max(1, min(contexts, (options.staging // _SMALLEST_SLOT - 1) // slots_per_context))
    affordable = options.staging // (contexts * slots_per_context + 1)
    # Pinned memory is slow to get, so a small model has small slots.
    slot_bytes = min(_LARGEST_SLOT, affordable, max(_SMALLEST_SLOT, weight_bytes // 64))
    return PoolSize(contexts, _LANES_PER_CONTEXT, slot_bytes // 4096 * 4096)


def _best_count(weight_bytes: int, profile: Profile, around: Surroundings) -> int:
    if not around.serialized:
        return 1
    # NVIDIA calls the limit system-wide, but its open driver counts secure channels for each
    # GPU. A third of it is left to other engines there.
    allowed = profile.max_contexts * 2 // 3
    most = min(allowed, 1 + (around.free_bytes - _SPARE_BYTES) // _CONTEXT_BYTES)

    def cost(contexts: int) -> float:
        return _load_seconds(weight_bytes, contexts, profile, around) + _WORTHWHILE_S * contexts

    return min(range(1, max(1, most) + 1), key=cost)


def _load_seconds(size: float, contexts: int, profile: Profile, around: Surroundings) -> float:
    """Each context joins when it has been created, and a long teardown holds up profiling."""
    readable = _READ_GBPS_PER_CPU * max(1.0, around.cpus / around.workers)
    teardown_s = (contexts - 1) * profile.context_destroy_s * around.workers
    seconds = max(0.0, teardown_s - _HIDDEN_TEARDOWN_S)
    for alive in range(1, contexts + 1):
        rate = 1e9 * min(profile.total_h2d_gbps(alive), readable)
        spell = size / rate
        if alive < contexts:
            spell = min(spell, profile.context_create_s * around.workers)
        seconds, size = seconds + spell, size - spell * rate
    return seconds


def _parse_contexts(text: str) -> int | None:
    if text.lower() == "auto":
        return None
    if not (text.isdecimal() and len(text) < 9 and 1 <= int(text) <= MAX_CONTEXTS):
        raise CcError(f"expected auto or a number from 1 to {MAX_CONTEXTS}, not {text[:40]!r}")
    return int(text)


def _parse_staging(text: str) -> int:
    with suppress(CcError):
        if (size := parse_size(text)) >= _LEAST_STAGING:
            return size
    raise CcError(f"expected a size of 16MiB or more, such as 2GiB, not {text[:40]!r}")


def _parse_profile(text: str) -> str:
    load_profile(text)
    return text


_PARSERS: dict[str, Callable[[str], Any]] = {
    "contexts": _parse_contexts,
    "staging": _parse_staging,
    "prewarm": parse_bool,
    "profile": _parse_profile,
}
