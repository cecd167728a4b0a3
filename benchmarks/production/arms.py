"""Which arms each case gets, and which server each arm is."""

from collections.abc import Mapping
from typing import Any

from benchmarks.production.cases import FEW, POISSON, Case
from vllm_cc.errors import CcError
from vllm_cc.harness.arms import CC_AWARE, GOLD, Arm
from vllm_cc.harness.cases import split_list
from vllm_cc.harness.tunings import BEST_STOCK

# The same server as CC_AWARE, while the emulator only counts.
UNEMULATED = "unemulated"
GOLD_AGAIN = "gold-again"
# In these gold runs twice a round, which shows the noise.
_NOISE_CASES = (Case("greedy", 8), FEW)


def read_arms(text: str, is_search: bool) -> list[str]:
    arms = list(dict.fromkeys(split_list(text.lower().replace("_", "-"))))
    parsed = [Arm.parse(arm) for arm in arms if arm not in (UNEMULATED, BEST_STOCK)]
    if any(arm.profile or "@" in text for arm in parsed):
        raise CcError("an arm has no @PROFILE here: --profile sets it for all but gold")
    if is_search and sum(arm.is_stock for arm in parsed) < max(2, len(arms)):
        raise CcError("a search compares two or more of stock and stock+TUNING, and nothing else")
    if not is_search and not {GOLD, CC_AWARE} <= set(arms):
        raise CcError(f"the arms must include {GOLD} and {CC_AWARE}")
    return arms


def arms_for(case: Case, asked: list[str], best: Mapping[str, Any] | None) -> list[str]:
    """`best` is what a search found for this case, if there was one."""
    arms = [best["arm"] if best and arm == BEST_STOCK else arm for arm in asked]
    left_out = [BEST_STOCK]
    if case == POISSON:
        # Where the arrivals set the rate, there is no tax to see, and no tuning is the fastest.
        left_out += [UNEMULATED, *(arm for arm in arms if Arm(arm).tunings)]
    again = [GOLD_AGAIN] if case in _NOISE_CASES and GOLD in arms else []
    return [arm for arm in dict.fromkeys(arms) if arm not in left_out] + again


def server_of(arm: str) -> str:
    return {GOLD_AGAIN: GOLD, UNEMULATED: CC_AWARE}.get(arm, arm)
