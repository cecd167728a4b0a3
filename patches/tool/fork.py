"""The series as a git repository of vLLM's source, one commit a patch, and the way back."""

import hashlib
import shutil
import subprocess
import tarfile
import tempfile
from pathlib import Path

from patches.tool.diff import parse
from patches.tool.scratch import require_empty
from patches.tool.series import read_series
from vllm_cc.errors import CcError

BASE_TAG = "vllm-cc-base"
BRANCH = "vllm-cc"
# Digests of the patch folder's states that this fork's commits account for.
_KNOWN_STATES = ".git/vllm-cc-series"
# Spelled out, so that nobody's git configuration changes the files.
_FORMAT = (
    "--zero-commit --keep-subject --abbrev=12 --unified=3 --src-prefix=a/ --dst-prefix=b/ "
    "--suffix=.patch --diff-algorithm=myers --no-signature --no-signoff --no-renames --no-thread "
    "--no-cover-letter --no-base --no-notes"
)


def make_fork(source: Path, fork: Path, patch_folder: Path) -> None:
    patches = read_series(patch_folder)
    require_empty(fork)
    try:
        if source.is_dir():
            _clone(source, fork)
        else:
            _import_sdist(source, fork)
        if not (fork / "vllm" / "__init__.py").is_file():
            raise CcError(f"{source} is not vLLM's source: it has no vllm/__init__.py")
        _git(fork, "tag", "--force", "--no-sign", BASE_TAG)
    except BaseException:
        shutil.rmtree(fork, ignore_errors=True)
        raise
    _remember(fork, patch_folder)
    try:
        if patches:
            _git(fork, *_identity(fork), "am", "--keep", "--3way", *(str(p.path) for p in patches))
    except CcError as error:
        raise CcError(
            f"{error}\nThe fork in {fork} waits at that patch. Mend it there, then run "
            "`git am --continue`, or drop it with `git am --skip`."
        ) from None


def export_fork(fork: Path, patch_folder: Path) -> list[str]:
    _require_settled(fork)
    if _digest(patch_folder) not in (fork / _KNOWN_STATES).read_text().split():
        raise CcError(
            f"{patch_folder} has changed since {fork} was made, and exporting would undo that. "
            "Move the fork aside, make a new one, and cherry-pick your commits into it."
        )
    with tempfile.TemporaryDirectory() as temporary:
        _git(fork, "format-patch", *_FORMAT.split(), "-o", temporary, BASE_TAG)
        exported = {file.name: file.read_bytes() for file in sorted(Path(temporary).iterdir())}
    if not exported:
        raise CcError(f"{fork} has no commit after the tag {BASE_TAG}")
    for name, content in exported.items():
        try:
            parse(content.decode())
        except CcError as error:
            raise CcError(f"{name} can't join the series: {error}") from None

    retired = [patch.path for patch in read_series(patch_folder) if patch.path.name not in exported]
    for name, content in exported.items():
        (patch_folder / name).write_bytes(content)
    (patch_folder / "series").write_text("".join(f"{name}\n" for name in exported))
    for file in retired:
        file.unlink()
    _remember(fork, patch_folder)
    return list(exported)


def _clone(checkout: Path, fork: Path) -> None:
    if not (checkout / ".git").exists():
        raise CcError(f"{checkout} is neither an sdist nor the top of a git checkout")
    commit = _git(checkout, "rev-parse", "HEAD")
    _git(checkout, "clone", "--quiet", "--no-checkout", ".", str(fork))
    _git(fork, "checkout", "--quiet", "-B", BRANCH, commit)


def _import_sdist(sdist: Path, fork: Path) -> None:
    def without_top_folder(member: tarfile.TarInfo, path: str) -> tarfile.TarInfo | None:
        name = member.name.partition("/")[2]
        return tarfile.data_filter(member.replace(name=name), path) if name else None

    try:
        with tarfile.open(sdist) as archive:
            fork.mkdir(parents=True, exist_ok=True)
            archive.extractall(fork, filter=without_top_folder)
    except (tarfile.TarError, EOFError):
        raise CcError(f"{sdist} is not a sound .tar.gz archive") from None
    _git(fork, "init", "--quiet", "--initial-branch", BRANCH)
    _git(fork, "add", "--all", "--force")
    _git(fork, *_identity(fork), "commit", "--quiet", "--message", f"Import {sdist.name}")


def _require_settled(fork: Path) -> None:
    if not (fork / _KNOWN_STATES).is_file():
        raise CcError(f"{fork} is not a fork that `make fork` made")
    if any((fork / ".git" / name).exists() for name in ("rebase-apply", "rebase-merge")):
        raise CcError(f"{fork} is in the middle of `git am` or a rebase. Finish that first.")
    if changed := _git(fork, "status", "--porcelain"):
        raise CcError(f"{fork} has uncommitted work, which no patch would hold:\n{changed}")
    if _git(fork, "rev-list", "--merges", f"{BASE_TAG}..HEAD"):
        raise CcError(f"{fork} has a merge after {BASE_TAG}. Rebase it into one line of commits.")


def _digest(patch_folder: Path) -> str:
    files = [patch_folder / "series", *sorted(patch_folder.glob("*.patch"))]
    return hashlib.sha256(b"\0".join(file.read_bytes() for file in files)).hexdigest()


def _remember(fork: Path, patch_folder: Path) -> None:
    with (fork / _KNOWN_STATES).open("a") as states:
        print(_digest(patch_folder), file=states)


def _identity(fork: Path) -> list[str]:
    """Git refuses to commit without one, and a build machine may have none."""
    try:
        _git(fork, "var", "GIT_COMMITTER_IDENT")
    except CcError:
        return ["-c", "user.name=vllm-cc", "-c", "user.email=vllm-cc@localhost"]
    return []


def _git(folder: Path, *arguments: str) -> str:
    if shutil.which("git") is None:
        raise CcError("the fork needs git, which is not on PATH")
    done = subprocess.run(["git", *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise CcError(f"git failed in {folder}:\n{(done.stdout + done.stderr).strip()}")
    return done.stdout.rstrip()
