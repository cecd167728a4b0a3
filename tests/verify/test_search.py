import math

from hypothesis import given
from hypothesis import strategies as st

from vllm_cc.policy.switches import DEFAULT, Variant, parse_variant
from vllm_cc.verify.search import find_culprits, spell

some_switches = st.frozensets(st.sampled_from(sorted(DEFAULT)))


@given(st.lists(some_switches.filter(bool), min_size=1, max_size=3))
def test_what_is_left_was_seen_to_agree(faults):
    """A fault shows when all of its switches are on."""
    tried = {}

    def agrees(kept):
        assert kept not in tried and kept != DEFAULT
        return tried.setdefault(kept, not any(fault <= kept for fault in faults))

    culprits = set(find_culprits(DEFAULT, agrees))
    assert tried[DEFAULT - culprits]
    assert culprits <= frozenset().union(*faults) and len(culprits) <= len(faults)


@given(st.sampled_from(sorted(DEFAULT)))
def test_one_culprit_takes_few_starts(culprit):
    tried = []
    assert find_culprits(DEFAULT, lambda kept: tried.append(kept) or culprit not in kept) == [
        culprit
    ]
    assert len(tried) <= math.ceil(math.log2(len(DEFAULT) + 1)) + 1


@given(some_switches)
def test_a_fault_in_no_switch_is_blamed_on_none(switches):
    assert find_culprits(switches, lambda kept: False) is None


@given(some_switches, st.booleans())
def test_the_printed_variant_means_what_was_tried(kept, from_default):
    assert parse_variant(spell(Variant(DEFAULT, from_default), kept)) == Variant(kept, from_default)
