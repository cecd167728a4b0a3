"""`make fork` and `make fork-export`, on a source tree of just the files that we patch."""

import os
import re
import shutil
import subprocess

import pytest

from patches.tool.__main__ import main
from patches.tool.fork import BASE_TAG
from patches.tool.scratch import installed_root
from patches.tool.series import FOLDER, read_series

SERIES = read_series()
EDITED = "vllm/platforms/cuda.py"


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost"]
    return subprocess.check_output(["git", *identity, *arguments], cwd=folder, text=True).strip()


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def append(file):
    file.write_text(file.read_text() + "# mine\n")


class Workshop:
    def __init__(self, folder):
        self.source, self.fork = folder / "vllm-0", folder / "fork"
        self.patches = shutil.copytree(FOLDER, folder / "patches")
        changed = {diff.path for patch in SERIES for diff in patch.diffs if not diff.creates}
        for path in {"vllm/__init__.py", *changed}:
            (self.source / path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(installed_root() / path, self.source / path)
        # A few files are executable in vLLM's source, and not in its wheel.
        for patch in SERIES:
            for path in re.findall(r"(?m)^index \S+ 100755\n--- a/(.*)", patch.path.read_text()):
                (self.source / path).chmod(0o755)

    def run(self, *arguments):
        return main(["--patches", str(self.patches), *arguments, "--fork", str(self.fork)])

    def make_fork(self):
        sdist = shutil.make_archive(self.source, "gztar", self.source.parent, self.source.name)
        return self.run("fork", "--from", sdist)


@pytest.fixture
def shop(tmp_path, monkeypatch):
    # As on a build machine, git knows nobody.
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)
    return Workshop(tmp_path)


@pytest.fixture
def forked(shop):
    assert shop.make_fork() == 0
    return shop


def test_one_commit_a_patch_and_the_same_files_back(forked):
    assert git(forked.fork, "rev-list", "--count", f"{BASE_TAG}..") == str(len(SERIES))
    git(forked.fork, "config", "diff.noprefix", "true")
    git(forked.fork, "config", "format.signOff", "true")
    assert forked.run("export") == 0
    assert contents(forked.patches) == contents(FOLDER)


def test_from_a_checkout_which_stays_as_it_was(shop):
    for command in ("init -q", "add .", "commit -qm upstream"):
        git(shop.source, *command.split())
    append(shop.source / EDITED)
    assert shop.run("fork", "--from", str(shop.source)) == 0
    assert git(shop.fork, "rev-parse", f"HEAD~{len(SERIES)}") == git(shop.source, "rev-parse", "@")
    assert git(shop.source, "status", "--porcelain") == f"M {EDITED}"


def test_edited_commits_replace_the_series_time_after_time(forked):
    git(forked.fork, "reset", "--hard", "HEAD~")
    for subject in ("First", "Second"):
        append(forked.fork / EDITED)
        git(forked.fork, "commit", "-am", subject)
        assert forked.run("export") == 0
    exported = [patch.path for patch in read_series(forked.patches)]
    assert exported == sorted(forked.patches.glob("*.patch"))
    assert [path.stem[5:] for path in exported[len(SERIES) - 1 :]] == ["First", "Second"]
    assert "+# mine" in exported[-1].read_text()


def test_a_fork_is_never_overwritten(forked, capsys):
    append(forked.fork / EDITED)
    assert forked.make_fork() == 2
    assert "not an empty folder" in capsys.readouterr().err
    assert (forked.fork / EDITED).read_text().endswith("# mine\n")


@pytest.mark.parametrize(
    ("mishap", "cause"),
    [
        (lambda shop: append(shop.fork / EDITED), "uncommitted work"),
        (lambda shop: append(shop.patches / SERIES[0].path.name), "has changed since"),
        (lambda shop: git(shop.fork, "reset", "--hard", BASE_TAG), "no commit after"),
        (lambda shop: git(shop.fork, "commit", "--allow-empty", "-m", "Empty"), "holds no diff"),
        (lambda shop: shutil.rmtree(shop.fork), "is not a fork"),
    ],
)
def test_export_refuses_to_lose_work(forked, capsys, mishap, cause):
    mishap(forked)
    before = contents(forked.patches)
    assert forked.run("export") == 2
    assert cause in capsys.readouterr().err
    assert contents(forked.patches) == before


def test_a_patch_that_does_not_apply_waits_to_be_mended(shop, capsys):
    file = shop.source / EDITED
    file.write_text(file.read_text().replace("_nvml_confidential_compute_enabled", "renamed"))
    assert shop.make_fork() == 2
    assert shop.run("export") == 2
    errors = capsys.readouterr().err
    assert "Protected PCIe" in errors and "in the middle of `git am`" in errors
    git(shop.fork, "am", "--skip")
    assert shop.run("export") == 0
    assert len(read_series(shop.patches)) == len(SERIES) - 1


@pytest.mark.parametrize(
    ("source", "cause"),
    [("patches/series", "not a sound"), ("vllm-0", "neither an sdist"), ("gone", "No such file")],
)
def test_a_bad_source_leaves_no_fork(shop, tmp_path, capsys, source, cause):
    assert shop.run("fork", "--from", str(tmp_path / source)) == 2
    assert cause in capsys.readouterr().err
    assert not shop.fork.exists()
