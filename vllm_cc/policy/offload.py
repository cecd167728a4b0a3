"""What the plan chooses for KV offload, and whether its pool fits the host."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_cc.errors import CcError
from vllm_cc.host.memory import Room

CPU_SPEC, OUR_SPEC = "CPUOffloadingSpec", "BridgeOffloadingSpec"
OUR_SPEC_MODULE = "vllm_cc.engine.offload.spec"
TIMEOUT_OPTION, GPU_BLOCKS_OPTION = "cc_timeout_s", "cc_gpu_blocks"
STATE_GROUPS_OPTION = "cc_state_groups"
THRESHOLD, FAILURE_POLICY = "store_threshold", "kv_load_failure_policy"

_STORE_THRESHOLD = 2
_TIERED_SPEC = "TieringOffloadingSpec"


@dataclass(frozen=True)
class Offload:
    """As the user set it up. None where they gave nothing."""

    spec: str = CPU_SPEC
    store_threshold: int | None = None
    failure_policy: str | None = None
    # Why our route can't attach to this vLLM, if it can't.
    misfit: str | None = None


class Choice(NamedTuple):
    setting: str
    value: object
    # None where the user chose.
    reason: str | None
    # For the connector's extra config, or for its FAILURE_POLICY.
    changes: dict[str, Any]


def choose_offload(given: Offload, wants_route: bool, timeout_s: float) -> Iterator[Choice]:
    is_cpu = given.spec in (CPU_SPEC, OUR_SPEC)
    if not is_cpu:
        reason = f"{given.spec} has its own; tiers on disk or the network leave the guest"
        yield Choice("KV route", "stock", reason, {})
    elif given.misfit or not wants_route:
        yield Choice("KV route", "stock", given.misfit or "the variant has no kv-route", {})
    else:
        ours = {"spec_name": OUR_SPEC, "spec_module_path": OUR_SPEC_MODULE}
        reason = "blocks cross packed, off the engine thread, into private memory"
        yield Choice("KV route", "sliced", reason, ours | {TIMEOUT_OPTION: timeout_s})

    if given.store_threshold is not None:
        yield Choice(THRESHOLD, given.store_threshold, None, {})
    elif is_cpu:
        changes = {THRESHOLD: _STORE_THRESHOLD}
        yield Choice(THRESHOLD, _STORE_THRESHOLD, "offload only blocks seen twice", changes)
    else:
        verdict = "rejects it" if given.spec == _TIERED_SPEC else "is not known to accept it"
        yield Choice(THRESHOLD, "unset", f"{given.spec} {verdict}", {})

    policy = given.failure_policy or "recompute"
    why = None if given.failure_policy else "a failed restore costs time, and not the request"
    yield Choice(FAILURE_POLICY, policy, why, {FAILURE_POLICY: policy})


def require_room(pool_bytes: float, room: Room) -> None:
    if pool_bytes > room.bytes:
        raise CcError(
            f"KV offload needs {pool_bytes / 2**30:.2f} GiB on this host, for all its ranks, and "
            f"only {room.bytes / 2**30:.2f} GiB is available, by {room.limited_by}. Lower "
            "--kv-offloading-size, which is in GiB for each engine."
        )
