"""The series itself, the scratch copy and the fit report."""

import json
import re
import shutil
import subprocess
import tomllib
from unittest.mock import Mock

import pytest

from patches.tool.__main__ import main
from patches.tool.fit import format_report, seam_misfits
from patches.tool.notes import retiring_patches
from patches.tool.pin import pinned_files
from patches.tool.scratch import installed_root
from patches.tool.series import FOLDER, changes_of, read_series
from vllm_cc.supported import BASE_VERSION, SUPPORTED_VLLM

SERIES = read_series()
CHANGED = sorted({diff.path for patch in SERIES for diff in patch.diffs if not diff.creates})


@pytest.fixture
def tree(tmp_path):
    """Real copies of the installed files that the series changes."""
    for path in CHANGED:
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(installed_root() / path, tmp_path / path)
    return tmp_path


def test_series_and_readme_list_every_patch():
    assert [patch.path for patch in SERIES] == sorted(FOLDER.glob("*.patch"))
    readme = (FOLDER / "README.md").read_text()
    assert [patch for patch in SERIES if f"({patch.path.name})" not in readme] == []


@pytest.mark.parametrize("patch", SERIES, ids=lambda patch: patch.path.name[:4])
def test_each_has_a_test_and_stands_without_us(patch):
    assert {diff.path.partition("/")[0] for diff in patch.diffs} == {"vllm", "tests"}
    assert "vllm_cc" not in patch.path.read_text()


@pytest.mark.parametrize("patches", [SERIES, *([patch] for patch in SERIES)])
def test_git_applies_them_alone_and_in_series_as_we_do(tree, patches):
    ours = changes_of(patches, tree)
    for patch in patches:
        subprocess.run(["git", "apply", "-p1", patch.path], cwd=tree, check=True)
    assert {path: (tree / path).read_text() for path in ours} == ours


def test_scratch_copy_leaves_the_installed_vllm_alone(tmp_path):
    root = installed_root()
    before = {path: (root / path).read_text() for path in CHANGED}
    assert main(["apply", "--to", str(tmp_path), "--only", "2,0003"]) == 0
    assert {path: (root / path).read_text() for path in CHANGED} == before
    expected = before | changes_of(SERIES[1:3], root)
    assert {path: (tmp_path / path).read_text() for path in expected} == expected


@pytest.mark.parametrize(("only", "cause"), [("1", "not an empty folder"), ("99", "no patch '99'")])
def test_apply_refuses_and_changes_nothing(tmp_path, capsys, only, cause):
    (tmp_path / "mine").touch()
    assert main(["apply", "--to", str(tmp_path), "--only", only]) == 2
    assert cause in capsys.readouterr().err
    assert [entry.name for entry in tmp_path.iterdir()] == ["mine"]


@pytest.mark.heavy
def test_fit_names_what_has_moved(tree, capsys):
    (tree / "vllm/__init__.py").touch()
    (tree / "vllm/platforms/cuda.py").write_text("rewritten = True\n")
    (tree / "vllm/engine").mkdir()
    (tree / "vllm/engine/arg_utils.py").write_text(
        "class EngineArgs:\n"
        "    def add_cli_args(group): ...\n"
        "    def create_engine_config(self): ...\n"
    )
    assert main(["fit", str(tree), "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    for patch, why in zip(SERIES, report["patches"].values(), strict=True):
        touches = "vllm/platforms/cuda.py" in [diff.path for diff in patch.diffs]
        assert "vllm/platforms/cuda.py differs" in why if touches else why is None
    seams = {target.rpartition(".")[2]: why for target, why in report["seams"].items()}
    assert seams["create_engine_config"] is None
    assert "takes (group)" in seams["add_cli_args"] and "gone" in seams["from_cli_args"]


@pytest.mark.heavy
@pytest.mark.slow
def test_every_seam_fits_a_vllm_that_has_the_series(tmp_path):
    assert main(["apply", "--to", str(tmp_path)]) == 0
    assert {target: why for target, why in seam_misfits(tmp_path).items() if why} == {}


def test_each_patch_has_a_note_and_the_fit_report_names_it_beside_its_seams():
    notes = tomllib.loads((FOLDER / "notes.toml").read_text())
    assert list(notes) == [patch.subject for patch in SERIES]
    dump = "vllm.v1.engine.core:dump_engine_exception"
    [number] = [n for n, patch in enumerate(SERIES, 1) if "crash dumps" in patch.subject]
    report = format_report({"seams": {dump: None}}, retiring_patches(SERIES))
    assert f"fits  {dump} (see patch {number})" in report


def test_the_supported_versions_are_copied_from_one_place():
    project = FOLDER.parent
    assert pinned_files(project, BASE_VERSION, SUPPORTED_VLLM[0]) == {}, "run patches.tool pin"
    changed = pinned_files(project, "1.9.2", "1.8")
    assert '"vllm>=1.8,<1.10",' in changed[project / "pyproject.toml"]
    assert "VLLM_IMAGE=vllm/vllm-openai:v1.9.2\n" in changed[project / "Dockerfile"]


@pytest.mark.parametrize(("vllm", "cause"), [("nowhere", "neither"), ("1 2", "not a version")])
def test_fit_refuses_what_is_no_vllm(capsys, vllm, cause):
    assert main(["fit", vllm]) == 2
    assert cause in capsys.readouterr().err


def test_wide_graphs_step_aside_for_the_sizes_of_their_patch():
    from vllm_cc.engine.graphs.wide import sizes_for

    def added_to(widest):
        config = Mock(scheduler_config=Mock(max_num_batched_tokens=8192, max_num_seqs=1024))
        config.model_config.max_model_len = 4096
        config.compilation_config.prefill_cudagraph_capture_token_sizes = [1, widest]
        config.parallel_config = Mock(tensor_parallel_size=1)
        vars(config.model_config).update(
            is_moe=False, is_hybrid=False, get_hidden_size=lambda: 4096
        )
        return sizes_for(config)

    [patch] = [patch for patch in SERIES if "wider prefill graphs" in patch.subject]
    patched = int(re.findall(r"max_prefill_tokens=(\d+)", patch.path.read_text())[-1])
    assert added_to(512)[-1] == patched and added_to(patched) == []
