"""Runs the tests that the patches carry, on a stock or a patched vLLM."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from patches.tool.scratch import installed_root, write_scratch
from patches.tool.series import changes_of

HERE = Path(__file__).resolve().parent
OUR_REPAIR = ("-p", "with_our_repair")


class Run:
    """The tests of `patches`, with or without their changes to vllm/."""

    def __init__(self, folder, patches, patched, options=()):
        root = installed_root()
        write_scratch(root, changes_of(patches, root), folder)
        self.job = {
            "tests": str(folder),
            "vllm": str(folder if patched else root),
            "report": str(folder / "report.xml"),
            "options": list(options),
        }

    def cases(self, patch, kind):
        """The messages of this patch's tests that ended as `kind`, by name."""
        modules = [Path(diff.path).stem for diff in patch.diffs if diff.path.startswith("tests/")]
        found = {}
        for case in ElementTree.parse(self.job["report"]).iter("testcase"):
            ends = [end for end in case if end.tag in ("failure", "error", "skipped")]
            # A module that can't be imported is reported under `name`.
            module = (case.get("classname") or case.get("name")).rpartition(".")[2]
            if module in modules and kind == (ends[0].tag if ends else "passed"):
                found[case.get("name")] = ends[0].text if ends else ""
        return found


def start(*runs):
    search_path = [str(HERE.parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    return subprocess.Popen(
        [sys.executable, HERE / "forked_pytest.py", json.dumps([run.job for run in runs])],
        env=os.environ
        | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTHONPATH": os.pathsep.join(search_path)},
    )


def assert_fails(run, patch):
    assert run.cases(patch, "error") == {}
    assert run.cases(patch, "failure")


def assert_passes(run, patch):
    assert run.cases(patch, "error") | run.cases(patch, "failure") == {}
    assert run.cases(patch, "passed")
