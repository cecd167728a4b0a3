import argparse
import importlib
import re
from pathlib import Path

import pytest

from benchmarks.update_docs import BLOCKS, with_current_figures
from tests.conftest import has_gpu
from tests.engine.conftest import vllm_loaded  # noqa: F401
from vllm_cc.cli import COMMANDS
from vllm_cc.policy.settings import VARIABLES
from vllm_cc.policy.switches import Switch

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), ROOT / "patches/README.md", *ROOT.glob("docs/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
FLAG = re.compile(r"(?<![\w#-])--[a-z][\w-]*")
COMMAND = re.compile(r"(?:^|[ /])vllm(?:-cc | (?=serve))([a-z]+)(?![\w-])([^|;#]*)")
OTHER_PROGRAMS_FLAGS = {
    "docker": "--build --build-arg --build-context --entrypoint --gpus --rm --shm-size",
    "git": "--continue --keep --signoff",
    "pip": "--no-deps --no-index",
    "ray": "--num-gpus",
}


def anchors(page):
    headings = re.findall(r"^#+ (.*)$", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_its_figures_are_those_in_the_results_files(page):
    assert page.read_text() == with_current_figures(page.read_text()), "run `make docs`"


def test_every_table_that_can_be_made_is_on_a_page():
    text = "".join(page.read_text() for page in PAGES)
    assert [name for name in BLOCKS if f"<!-- results:{name} -->" not in text] == []


@each_page
def test_its_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_flags_in_the_docs_are_the_flags_that_exist():
    from vllm_cc.engine.startup.flags import add_flags

    ours = set(add_flags(lambda parser: parser, argparse.ArgumentParser())._option_string_actions)
    text = "".join(page.read_text() for page in PAGES)
    assert set(re.findall(r"--(?:no-)?cc-[a-z-]+", text)) == ours - {"-h", "--help"}
    assert all(variable in text for variable in VARIABLES.values())


def code_in(page):
    """Each line of its code blocks, and each span of code in its text."""
    parts = page.read_text().replace("\\\n", " ").split("```")
    lines = [line for block in parts[1::2] for line in block.splitlines()]
    return lines + [span for text in parts[::2] for span in re.findall(r"`([^`]+)`", text)]


def flags_of(parser):
    flags = set(parser._option_string_actions)
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            flags = flags.union(*map(flags_of, action.choices.values()))
    return flags


@pytest.fixture(scope="module")
def flags(vllm_loaded):  # noqa: F811
    """Those of each of our commands, and of `vllm serve`."""
    from vllm_cc.engine.cli.bench_arguments import load_parser
    from vllm_cc.engine.cli.serve_arguments import _parsers

    found = {"serve": flags_of(_parsers()[1]), "load": flags_of(load_parser())}
    for name in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"vllm_cc.commands.{name}").add_arguments(parser)
        found[name] = flags_of(parser)
    return found


@pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview")
@each_page
def test_its_commands_take_the_flags_that_it_gives_them(page, flags):
    for code in code_in(page):
        for name, rest in re.findall(COMMAND, code):
            assert name in flags, code
            own, _, passed_on = rest.partition(" -- ")
            if name == "bench":
                for option, owner in (("--load", "load"), ("--arm", "serve")):
                    quoted = f'{option} "([^"]*)"'
                    assert set(FLAG.findall(" ".join(re.findall(quoted, own)))) <= flags[owner]
                    own = re.sub(quoted, "", own)
            assert set(FLAG.findall(own)) <= flags[name], code
            if name in ("verify", "bench") or "vllm serve" in passed_on:
                assert set(FLAG.findall(passed_on)) <= flags["serve"], code


@pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview")
@each_page
def test_every_flag_that_it_names_exists(page, flags):
    known = set(" ".join(OTHER_PROGRAMS_FLAGS.values()).split()).union(*flags.values())
    for folder in ("benchmarks", "patches", "docker"):
        for script in (ROOT / folder).rglob("*.py"):
            for name in re.findall(r'add(?:_argument)?\(\s*"--([\w-]+)"', script.read_text()):
                known |= {f"--{name}", f"--no-{name}"}
    assert set(FLAG.findall(page.read_text())) - known == set()


@pytest.mark.parametrize("name", ["verify", "bench"])
def test_every_option_is_documented(name):
    parser = argparse.ArgumentParser(add_help=False)
    importlib.import_module(f"vllm_cc.commands.{name}").add_arguments(parser)
    page = (ROOT / f"docs/{name}.md").read_text()
    assert {flag for flag in flags_of(parser) if flag.replace("--no-", "-") not in page} == set()


def test_every_switch_is_documented():
    page = (ROOT / "docs/variants.md").read_text()
    assert [switch for switch in Switch if f"| `{switch}` |" not in page] == []
