"""Our applier, with git as the reference."""

import subprocess

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from patches.tool.diff import parse
from vllm_cc.errors import CcError

LINES = st.sampled_from(["a\n", "b\n", "\n", "-- c\n", "++ d\n", "@@ -1 +1 @@\n", "e\f\n", "f\r\n"])
TEXTS = st.builds(lambda lines, end: "".join(lines) + end, st.lists(LINES), st.sampled_from("z\n"))
EDIT = "diff --git a/f b/f\n--- a/f\n+++ b/f\n@@ -1,2 +1,2 @@\n one\n-two\n+2\n"


@settings(max_examples=60)
@example(old=None, new="")
@given(old=st.none() | TEXTS, new=st.none() | TEXTS)
def test_applies_what_git_wrote(tmp_path_factory, old, new):
    if old == new:
        return
    folder = tmp_path_factory.mktemp("diff")
    for side, text in (("a", old), ("b", new)):
        (folder / side).mkdir()
        if text is not None:
            (folder / side / "f").write_bytes(text.encode())
    command = ["git", "diff", "--no-index", "--no-prefix", "a", "b"]
    (diff,) = parse(subprocess.run(command, cwd=folder, capture_output=True).stdout.decode())
    assert (diff.path, diff.apply(old)) == ("f", new)


def test_follows_lines_that_have_moved():
    assert parse(EDIT)[0].apply("zero\none\ntwo\n") == "zero\none\n2\n"


@pytest.mark.parametrize(
    ("patch", "text", "cause"),
    [
        (EDIT, "uno\ntwo\n", "f differs near line 1"),
        (EDIT, None, "f is missing"),
        (EDIT.replace("--- a/f", "--- /dev/null"), "", "f already exists"),
        (EDIT.removesuffix("+2\n"), "", "cut short"),
        (EDIT.replace("+++ b/f", "+++ b/../f"), "", "not a path inside the tree"),
        ("diff --git a/f b/f\nGIT binary patch\n", "", "only changes to text"),
        ("prose\n", "", "no diff"),
    ],
)
def test_names_what_is_wrong(patch, text, cause):
    with pytest.raises(CcError, match=cause):
        parse(patch)[0].apply(text)
