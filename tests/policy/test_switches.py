import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_cc.cli import main
from vllm_cc.errors import CcError
from vllm_cc.policy.switches import DEFAULT, UNDESCRIBED, Switch, conflicts_of, parse_variant


@pytest.mark.parametrize(
    ("text", "switches"),
    [
        ("none", set()),
        ("v1,v10c", {"v1", "v10c"}),
        (" V1 , skip_unchanged,", {"v1", "skip-unchanged"}),
        ("none+sync", {"sync"}),
        ("default", DEFAULT),
        ("default,sync,no-v1", DEFAULT - {"v1"} | {"sync"}),
        ("no-mixed-graphs", DEFAULT - {"mixed-graphs"}),
    ],
)
def test_a_variant_is_exactly_what_it_names(text, switches):
    assert parse_variant(text).switches == switches


@pytest.mark.parametrize("name", UNDESCRIBED)
def test_a_patch_that_the_paper_leaves_out_says_so_and_lists_the_rest(name):
    with pytest.raises(CcError, match=f"paper does not describe {name}.*v1, v4, v5, v8, v9, v10c"):
        parse_variant(name)


@given(st.sets(st.sampled_from(list(Switch)), min_size=1, max_size=4))
def test_a_set_is_refused_exactly_when_a_pair_conflicts(switches):
    if any(rival in switches for switch in switches for rival in conflicts_of(switch)):
        with pytest.raises(CcError, match="conflict"):
            parse_variant(",".join(switches))
    else:
        assert parse_variant(",".join(switches)).switches == switches


def test_a_conflict_with_the_default_set_says_how_to_resolve_it():
    with pytest.raises(CcError, match="Add no-mixed-graphs"):
        parse_variant("default,v9")


def test_the_command_lists_every_switch(capsys):
    assert main(["variants", "--json"]) == 0
    assert [s["name"] for s in json.loads(capsys.readouterr().out)["switches"]] == list(Switch)
    assert main(["variants"]) == 0
    listed = capsys.readouterr().out
    assert all(switch in listed for switch in Switch)
