"""Setting a name that vLLM has dropped, or reading it with a default, would raise nothing."""

import ast
import re
from pathlib import Path

import pytest

from vllm_cc.engine import seams

ENGINE = Path(seams.__file__).parent
# Objects of Python's, argparse's and torch's.
NOT_VLLMS = {"sys", "logging", "threading", "warnings", "record", "action", "torch", "args", "util"}


def is_self(node):
    return isinstance(node, ast.Name) and node.id == "self"


def own_fields():
    for file in ENGINE.parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.AnnAssign) and isinstance(node.target, ast.Name):
                yield node.target.id
            elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                yield from [node.attr] * is_self(node.value)


def silent_uses(source):
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(owner, name, ast.Store()) if not is_self(owner):
                pass
            case ast.Call(ast.Name("getattr" | "setattr"), [owner, ast.Constant(name), _]):
                pass
            case ast.Call(ast.Name("hasattr"), [owner, ast.Constant(name)]):
                pass
            case _:
                continue
        if ast.unparse(owner).split(".")[0] not in NOT_VLLMS:
            yield name


def test_every_such_name_is_a_seam_or_our_own():
    declared = " ".join(f"{s.target} {s.mentions} {s.fields}" for s in seams.SEAMS)
    known = {*re.findall(r"\w+", declared), *own_fields(), "twin"}
    unknown = [
        f"{file.relative_to(ENGINE)}: {name}"
        for file in ENGINE.rglob("*.py")
        for name in silent_uses(file.read_text())
        if name not in known and not name.startswith(("cc_", "__"))
    ]
    assert unknown == []


@pytest.mark.parametrize(
    "source", ["a.b.gone = 1", "getattr(a, 'gone', ())", "hasattr(a, 'gone')", "a.gone, b = c"]
)
def test_each_form_is_noticed(source):
    assert list(silent_uses(source)) == ["gone"]
