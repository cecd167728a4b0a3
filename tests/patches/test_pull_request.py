"""The text of a pull request, for a patch whose test needs no import of vLLM."""

import pytest

from patches.tool.__main__ import main

HAS_IT = "(Path(find_spec('vllm').origin).parent / 'new.py').exists()"
MESSAGE = """From 0000000000000000000000000000000000000000 Mon Sep 17 00:00:00 2001
Subject: [Bugfix] Add a file whose name is so long that git
 folds the line

It was
missing.

- Add it
  at last.
- Test it.
---
"""


def new_file(path, *lines):
    header = f"diff --git a/{path} b/{path}\n--- /dev/null\n+++ b/{path}\n"
    return f"{header}@@ -0,0 +1,{len(lines)} @@\n" + "".join(f"+{line}\n" for line in lines)


def ask(folder, claim, number="1"):
    imports = "from importlib.util import find_spec", "from pathlib import Path"
    test = new_file("tests/test_new.py", *imports, f"def test_it(): assert {claim}")
    (folder / "one.patch").write_text(MESSAGE + test + new_file("vllm/new.py", "pass"))
    (folder / "series").write_text("one.patch\none.patch\n")
    (folder / "notes.toml").write_text(
        '["[Bugfix] Add a file whose name is so long that git folds the line"]\n'
        'related = ["#7"]\ntrial = "decode"'
    )
    return main(["--patches", str(folder), "pr", number])


def test_it_has_the_message_the_real_results_and_the_disclosure(tmp_path, capsys):
    assert ask(tmp_path, HAS_IT) == 0
    text = capsys.readouterr().out
    assert text.startswith("# [Bugfix] Add a file whose name is so long that git folds the line\n")
    for part in (
        "### Motivation\n\nIt was missing.\n\n### Modifications\n\n- Add it at last.\n- Test it.\n",
        "pytest tests/test_new.py",
        "Without the change: `1 failed in",
        "With it: `1 passed in",
        "Its effect on speed is unmeasured.\n\n### Details",
        "- #7",
        "AI assistance was used",
    ):
        assert part in text


@pytest.mark.parametrize(
    ("claim", "number", "cause"),
    [
        ("True", "1", "pass without it"),
        ("False", "1", "fail with it"),
        (HAS_IT, "3", "no patch '3'"),
        (HAS_IT, "1,2", "for one patch"),
    ],
)
def test_it_prints_nothing_for_what_can_not_be_sent(tmp_path, capsys, claim, number, cause):
    assert ask(tmp_path, claim, number) == 2
    printed = capsys.readouterr()
    assert cause in printed.err and printed.out == ""
