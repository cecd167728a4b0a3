import argparse
import re
from pathlib import Path

import pytest

from benchmarks.update_docs import with_current_figures
from vllm_cc.policy.settings import VARIABLES
from vllm_cc.policy.switches import Switch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "patches/README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_its_figures_are_those_in_the_results_files(page):
    assert page.read_text() == with_current_figures(page.read_text()), "run `make docs`"


@each_page
def test_its_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_flags_in_the_docs_are_the_flags_that_exist():
    from vllm_cc.engine.flags import add_flags

    ours = set(add_flags(lambda parser: parser, argparse.ArgumentParser())._option_string_actions)
    text = "".join(page.read_text() for page in PAGES)
    assert set(re.findall(r"--(?:no-)?cc-[a-z-]+", text)) == ours - {"-h", "--help"}
    assert all(variable in text for variable in VARIABLES.values())


def test_every_switch_is_documented():
    page = (ROOT / "docs/variants.md").read_text()
    assert [switch for switch in Switch if f"| `{switch}` |" not in page] == []
