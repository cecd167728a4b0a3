"""A patch as the text of a pull request, under the headings of vLLM's template."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from patches.tool.measured import speed_of
from patches.tool.notes import note_of
from patches.tool.scratch import write_scratch
from patches.tool.series import Patch, changes_of
from vllm_cc.errors import CcError

_PYTEST = f"-m pytest -q -c {os.devnull} --rootdir=. --import-mode=importlib -p no:cacheprovider"
_DISCLOSURE = (
    "AI assistance was used: a language model wrote this change, its tests and this description."
)


def pull_request(patch: Patch, root: Path, version: str, results: Path) -> str:
    """It runs the patch's tests on the vLLM in `root`, without the patch and with it."""
    note, paths = note_of(patch), [diff.path for diff in patch.diffs]
    tests = [path for path in paths if path.startswith("tests/")]
    motivation, *changes = patch.description.split("\n\n")
    speed = speed_of(patch, results) if note.trial else ""
    before, after = _summaries(patch, root, tests)
    related = "\n".join(f"- {line}" for line in note.related)
    parts = [
        f"# {patch.subject}",
        "### Motivation",
        _unwrapped(motivation),
        "### Modifications",
        *map(_unwrapped, changes),
        "\n".join(f"- `{path}`" for path in paths),
        "### Result",
        f"```bash\npytest {' '.join(tests)}\n```",
        f"On vLLM {version}:\n\n- Without the change: `{before}`\n- With it: `{after}`",
        speed,
        "### Details",
        note.limits,
        f"Related:\n\n{related}" if related else "",
        "TODO for the sender: say why no open pull request does this, and add the checklist.",
        _DISCLOSURE,
    ]
    return "\n\n".join(filter(None, parts))


def _unwrapped(paragraph: str) -> str:
    """GitHub shows each line break of a description."""
    return " ".join(paragraph.replace("\n- ", "\0- ").split()).replace("\0", "\n")


def _summaries(patch: Patch, root: Path, tests: list[str]) -> tuple[str, str]:
    if not tests:
        raise CcError(f"{patch.path.name} has no test")
    with tempfile.TemporaryDirectory() as temporary:
        patched = Path(temporary)
        write_scratch(root, changes_of([patch], root), patched)
        before, after = (_run(tests, patched, vllm) for vllm in (root, patched))
    if after.returncode or not before.returncode:
        wrong, how = (after, "fail with") if after.returncode else (before, "pass without")
        raise CcError(f"the tests of {patch.path.name} {how} it:\n{wrong.stdout[-2000:]}")
    return before.stdout.splitlines()[-1], after.stdout.splitlines()[-1]


def _run(tests: list[str], folder: Path, vllm: Path) -> subprocess.CompletedProcess[str]:
    search_path = os.pathsep.join(filter(None, [str(vllm), os.environ.get("PYTHONPATH")]))
    # With no plugin, vLLM is as a maintainer has it.
    environ = {"PYTHONPATH": search_path, "VLLM_PLUGINS": "", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    # -P keeps the folder's own, patched vllm/ off the path.
    command = [sys.executable, "-P", *_PYTEST.split(), "--color=no", *tests]
    return subprocess.run(
        command,
        env=os.environ | environ,
        cwd=folder,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
