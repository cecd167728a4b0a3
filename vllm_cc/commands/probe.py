"""vllm-cc probe: measure the bridge between host and GPU."""

import argparse
import importlib.util
import json
import sys
from pathlib import Path

from rich.console import Console

from vllm_cc.bridge.probe.findings import SECTIONS, Findings
from vllm_cc.bridge.probe.report import findings_table, plot_findings
from vllm_cc.commands.options import writable
from vllm_cc.errors import CcError
from vllm_cc.policy.profile import MAX_CONTEXTS, format_profile

_PLOT_FORMATS = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("probe.toml"),
        metavar="FILE",
        help="where to save the profile, which emulate accepts (default: probe.toml)",
    )
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw a .png, .svg or .pdf")
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")
    parser.add_argument("--device", type=int, default=0, help="which GPU (default: 0)")
    parser.add_argument(
        "--max-contexts",
        type=int,
        default=24,
        metavar="N",
        help="measure bandwidth on up to this many contexts (default: 24)",
    )
    parser.add_argument(
        "--skip",
        action="extend",
        nargs="+",
        default=[],
        metavar="SECTION",
        help=f"leave out some of: {', '.join(SECTIONS)}",
    )


def run(args: argparse.Namespace) -> int:
    sections = _chosen_sections(args.skip)
    if not 2 <= args.max_contexts <= MAX_CONTEXTS:
        raise CcError(f"--max-contexts must be from 2 to {MAX_CONTEXTS}, not {args.max_contexts}")
    output = writable(args.output)
    plot = args.plot and _plottable(args.plot)

    from vllm_cc.bridge.probe.sections import run_probe  # loads CUDA, which --help does not need

    findings = run_probe(args.device, sections, args.max_contexts)
    if args.json:
        print(json.dumps(findings.to_json(), indent=1), flush=True)
    else:
        Console().print(findings_table(findings))
    for section, failure in findings.failures.items():
        print(f"vllm-cc probe: section {section} failed: {failure}", file=sys.stderr)
    _save(findings, output, plot)
    return 1 if findings.failures else 0


def _chosen_sections(skip: list[str]) -> list[str]:
    skipped = set(" ".join(skip).replace(",", " ").lower().split())
    if unknown := sorted(skipped - set(SECTIONS)):
        raise CcError(f"there is no section {unknown[0]}. The sections: {', '.join(SECTIONS)}")
    if skipped == set(SECTIONS):
        raise CcError("--skip leaves nothing to measure")
    return [section for section in SECTIONS if section not in skipped]


def _plottable(path: Path) -> Path:
    if path.suffix.lower() not in _PLOT_FORMATS:
        raise CcError(f"the name of the plot must end in one of {', '.join(_PLOT_FORMATS)}")
    if not importlib.util.find_spec("matplotlib"):
        raise CcError("--plot needs matplotlib: pip install 'vllm-cc[plot]'")
    return writable(path)


def _save(findings: Findings, output: Path, plot: Path | None) -> None:
    details = findings.to_json()
    details |= {f"measured_{key}": value for key, value in details.pop("measurements").items()}
    try:
        output.write_text(format_profile(findings.to_profile(), details), encoding="utf-8")
        if plot:
            plot_findings(findings, plot)
    except OSError as error:
        raise CcError(f"cannot save the results: {error}") from None
    print(f"Saved. To use it: vllm-cc emulate --profile {output} -- COMMAND", file=sys.stderr)
