"""Finds the switches at fault, in few trials: each costs a start of the server."""

import bisect
import functools
from collections.abc import Callable

from vllm_cc.policy.switches import DEFAULT, Switch, Variant, in_order


def find_culprits(
    switches: frozenset[Switch], agrees: Callable[[frozenset[Switch]], bool]
) -> list[Switch] | None:
    """`switches` is known to fail. What is left of it without the culprits was seen to agree.

    None if it fails even with no switch at all.
    """
    passes = functools.cache(lambda kept: kept != switches and agrees(kept))
    suspects, culprits, cleared = in_order(switches), [], 0

    def fails_with_first(count: int) -> bool:
        return not passes(frozenset(suspects[:count]))

    while fails_with_first(len(suspects)):
        # The shortest run of suspects that fails ends in a culprit.
        count = bisect.bisect_left(range(len(suspects)), True, lo=cleared, key=fails_with_first)
        if count == 0:
            return None
        cleared = count - 1
        culprits.append(suspects.pop(cleared))
    return culprits


def spell(variant: Variant, kept: frozenset[Switch]) -> str:
    """The value of --cc-variant that leaves `kept` of this variant."""
    if not variant.from_default:
        return ",".join(in_order(kept)) or "none"
    removed = [f"no-{switch}" for switch in in_order(DEFAULT - kept)]
    return ",".join(["default", *in_order(kept - DEFAULT), *removed])
