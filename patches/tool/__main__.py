"""Work with the patch series: python -m patches.tool COMMAND."""

import argparse
import json
import sys
import tempfile
from importlib import metadata
from pathlib import Path

from patches.tool import download, fit
from patches.tool.fork import BASE_TAG, export_fork, make_fork
from patches.tool.measured import RESULTS
from patches.tool.notes import retiring_patches
from patches.tool.pin import pinned_files
from patches.tool.pull_request import pull_request
from patches.tool.scratch import installed_root, require_empty, write_scratch
from patches.tool.series import BASE_VERSION, FOLDER, changes_of, read_series, select
from vllm_cc.errors import CcError
from vllm_cc.supported import SUPPORTED_VLLM


def run_apply(args: argparse.Namespace) -> int:
    patches, root = read_series(args.patches), installed_root()
    if args.only is not None:
        patches = select(patches, args.only)
    write_scratch(root, changes_of(patches, root), args.to)
    print(f"Applied {len(patches)} of the patches. Use them with PYTHONPATH={args.to}")
    return 0


def run_fork(args: argparse.Namespace) -> int:
    require_empty(args.fork)
    with tempfile.TemporaryDirectory() as temporary:
        source = args.source or download.fetch_sdist(args.version, Path(temporary))
        make_fork(source, args.fork, args.patches)
    print(f"{args.fork} holds vLLM at the tag {BASE_TAG}, and then one commit a patch.")
    return 0


def run_export(args: argparse.Namespace) -> int:
    print("\n".join(export_fork(args.fork, args.patches)))
    return 0


def run_fit(args: argparse.Namespace) -> int:
    patches = read_series(args.patches)
    with tempfile.TemporaryDirectory() as temporary:
        if args.vllm is None:
            root = installed_root()
        elif (Path(args.vllm) / "vllm" / "__init__.py").is_file():
            root = _path(args.vllm)
        elif args.vllm[:1].isdigit():
            download.unpack_wheel(args.vllm, root := Path(temporary))
        else:
            raise CcError(f"{args.vllm!r} is neither a version nor a folder that holds vllm/")
        report = {"patches": fit.patch_misfits(patches, root), "seams": fit.seam_misfits(root)}
    retiring = retiring_patches(patches)
    print(json.dumps(report, indent=2) if args.json else fit.format_report(report, retiring))
    return int(any(any(misfits.values()) for misfits in report.values()))


def run_pr(args: argparse.Namespace) -> int:
    patch, *others = select(read_series(args.patches), args.number)
    if others:
        raise CcError("a pull request is for one patch")
    root = installed_root()
    print(f"Running the tests of {patch.path.name}, without it and with it.", file=sys.stderr)
    print(pull_request(patch, root, metadata.version("vllm"), args.results))
    return 0


def run_pin(args: argparse.Namespace) -> int:
    for file, text in pinned_files(FOLDER.parent, BASE_VERSION, SUPPORTED_VLLM[0]).items():
        file.write_text(text)
        print(f"Changed {file.name}")
    return 0


def _path(text: str) -> Path:
    return Path(text).expanduser().resolve()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m patches.tool", description=__doc__)
    parser.add_argument("--patches", type=_path, default=FOLDER, help="the folder with `series`")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    apply = commands.add_parser("apply", help="make a patched scratch copy of the installed vLLM")
    apply.add_argument("--to", type=_path, required=True, metavar="DIR", help="a new folder")
    apply.add_argument("--only", metavar="N,...", help="these patches, not the whole series")
    apply.set_defaults(run=run_apply)

    fork = commands.add_parser("fork", help="make a git repository with one commit a patch")
    base = fork.add_mutually_exclusive_group()
    base.add_argument("--from", dest="source", type=_path, help="an sdist or a git checkout")
    base.add_argument("--version", default=BASE_VERSION, help="the sdist to fetch (%(default)s)")
    fork.set_defaults(run=run_fork)

    export = commands.add_parser("export", help="write the fork's commits back as the series")
    export.set_defaults(run=run_export)
    for command in (fork, export):
        command.add_argument("--fork", type=_path, default="fork", metavar="DIR", help="(fork)")

    check = commands.add_parser("fit", help="report which patches and seams fit a vLLM")
    check.add_argument("vllm", nargs="?", help="a version, or a folder with vllm/ (the installed)")
    check.add_argument("--json", action="store_true", help="each name, with null or why not")
    check.set_defaults(run=run_fit)

    request = commands.add_parser("pr", help="run a patch's tests, and print a pull request's text")
    request.add_argument("number", metavar="N", help="the patch's place in the series")
    request.add_argument("--results", type=_path, default=RESULTS, help="benchmark_series's file")
    request.set_defaults(run=run_pr)

    pin = commands.add_parser("pin", help="copy vllm_cc/supported.py's versions where they recur")
    pin.set_defaults(run=run_pin)
    return parser


def main(argv: list[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    try:
        return args.run(args)
    except (CcError, OSError, UnicodeDecodeError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
