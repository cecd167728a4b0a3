"""vllm-cc verify: compare --cc-aware with stock vLLM, on the operator's own model and GPUs."""

import argparse
import dataclasses
import json
import os
import shutil
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from vllm_cc.bridge.emulator.environment import PROFILE_VARIABLE
from vllm_cc.commands.options import log_folder, number_from, seconds, writable
from vllm_cc.errors import CcError
from vllm_cc.harness import privacy
from vllm_cc.harness.cases import MAX_CONCURRENCY, split_list
from vllm_cc.harness.children import interrupt_on_signals
from vllm_cc.harness.client import keep_loopback_from_proxies
from vllm_cc.harness.deployment import Deployment, without_command
from vllm_cc.harness.machine import on_cpu_preview
from vllm_cc.harness.progress import Progress
from vllm_cc.harness.prompts import Prompt, read_prompts
from vllm_cc.policy.profile import load_profile
from vllm_cc.policy.settings import as_text
from vllm_cc.policy.switches import Switch
from vllm_cc.verify.display import show
from vllm_cc.verify.host import require_download, run_doctor, run_plan, run_probe
from vllm_cc.verify.questions import FEWEST_QUESTIONS
from vllm_cc.verify.report import make_report
from vllm_cc.verify.trial import ON_CPU_PREVIEW, ON_GPU, Bench, Effort
from vllm_cc.verify.verdict import Verdict, Verification

_EXIT_CODES = {Verdict.PASS: 0, Verdict.MISMATCH: 1, Verdict.INCONCLUSIVE: 3}
_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] -- MODEL [FLAG OF vllm serve ...]"
    parser.epilog = (
        "The GPUs must be free. It exits with 0 on a pass, 1 on a mismatch, 2 on bad input, and 3 "
        "if it can't tell, as when stock vLLM answers junk. The CPU preview has smaller defaults."
    )
    add = parser.add_argument
    add(
        "-o",
        "--output",
        type=Path,
        default=Path("verify.json"),
        metavar="FILE",
        help="where to save the report, which is safe to share (default: %(default)s)",
    )
    add("--json", action="store_true", help="print the report in place of the table")
    add("--logs", type=Path, metavar="FOLDER", help="keep the servers' logs, which are not safe")
    add(
        "--questions",
        type=number_from(FEWEST_QUESTIONS, 10_000),
        metavar="N",
        help=f"requests whose answers are compared (default: {ON_GPU.questions})",
    )
    add(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="also ask these, up to --questions of them: JSON lines of prompts or chats, or a .txt",
    )
    add(
        "--concurrency",
        dest="concurrencies",
        type=_concurrencies,
        metavar="N[,N]",
        help=f"measure speed at these (default: {','.join(map(str, ON_GPU.concurrencies))})",
    )
    add(
        "--rounds",
        type=number_from(1, 1000),
        metavar="N",
        help=f"of each speed measurement (default: {ON_GPU.rounds})",
    )
    add(
        "--timeout",
        dest="timeout_s",
        type=seconds,
        metavar="SECONDS",
        help=f"for a start, a request or a round (default: {ON_GPU.timeout_s:g})",
    )
    add(
        "--emulate",
        metavar="PROFILE",
        help="run the servers under `vllm-cc emulate`. `none` only counts, stock's crossings too",
    )
    add("--no-probe", action="store_true", help="do not measure the bridge first")
    add(
        "--untrained",
        action="store_true",
        help="the model has random weights: send it token ids, and expect no sense",
    )
    add("serve", nargs=argparse.REMAINDER, metavar="MODEL", help="then your flags for vllm serve")


def run(args: argparse.Namespace) -> int:
    words, output = without_command(args.serve), writable(args.output)
    args.emulate = _checked_profile(args.emulate)
    path = vars(args).get("prompts")  # A caller written for 0.1 has none.
    if path and args.untrained:
        raise CcError("--untrained sends only token ids, so it can't take --prompts")
    prompts = read_prompts(path) if path else []
    interrupt_on_signals()
    keep_loopback_from_proxies()
    progress = Progress()
    # vLLM logs to standard output, which is for the report alone.
    with redirect_stdout(sys.stderr):
        with progress.stage("Reading the host and the arguments"):
            run_doctor()
            # Slow: it imports vLLM.
            from vllm_cc.engine.cli.serve_arguments import given_options, require_model

            deployment = Deployment(words, given_options(words))
            require_model(words)
            require_download(deployment.options)
            doctor = run_doctor(deployment.options.get("tensor_parallel_size", 1))
        report, exit_code = _verify(args, deployment, prompts, doctor, progress)
    text = json.dumps(report, indent=1)
    if args.json:
        print(text)
    else:
        show(report)
    try:
        output.write_text(text + "\n")
    except OSError as error:
        raise CcError(f"cannot save the report to {output}: {error.strerror}") from None
    print(f"The report is {output}. It holds no prompts, keys or host names.", file=sys.stderr)
    return exit_code


def _verify(
    args: argparse.Namespace,
    deployment: Deployment,
    prompts: list[Prompt],
    doctor: dict[str, Any],
    progress: Progress,
) -> tuple[dict[str, Any], int]:
    effort, variant, logs = _effort(args), deployment.variant, log_folder(args.logs, "verify")
    bench = Bench(deployment, effort, logs, progress, prompts)
    verification = Verification(bench, variant, args.emulate, progress)
    outcome, probe, plan = verification.outcome, None, []
    emulated = args.emulate or os.environ.get(PROFILE_VARIABLE, "none")
    try:
        with progress.stage("Making the plan"):
            plan = run_plan(deployment.words)
        if not (args.no_probe or on_cpu_preview()):
            try:
                with progress.stage("Probing the bridge"):
                    probe = run_probe(args.emulate, logs, effort.timeout_s)
            except CcError as error:
                progress.say(str(error))
                outcome.notes.append("The probe failed, so the report has no profile.")
        verification.run(
            under_cc=doctor["cc"]["serialized"] or emulated != "none",
            stock_is_forced=os.environ.get("VLLM_CONFIDENTIAL_COMPUTE") == "1",
        )
        exit_code = _EXIT_CODES[outcome.verdict]
        loader_is_off = Switch.POOL_LOADER in outcome.culprits or outcome.flags == "--no-cc-aware"
        if loader_is_off and deployment.names_our_loader:
            outcome.notes.append("Also leave out --load-format and --model-loader-extra-config.")
    except KeyboardInterrupt:
        outcome.reasons.append("it was interrupted")
        exit_code = _INTERRUPTED
    if args.logs or exit_code:
        progress.say(f"The servers' logs are in {logs}. Read them before you share them.")
    else:
        shutil.rmtree(logs, ignore_errors=True)
    setting = {
        "measured_on": _machine(doctor, emulated),
        "effort": dataclasses.asdict(effort),
        "options": privacy.public_options(deployment.options),
        "doctor": doctor,
        "probe": probe,
        "decisions": plan,
    }
    private = privacy.private_words(deployment.options, os.environ)
    return make_report(outcome, privacy.scrub(setting, private)), exit_code


def _effort(args: argparse.Namespace) -> Effort:
    names = ("questions", "concurrencies", "rounds", "timeout_s")
    given = {name: value for name in names if (value := getattr(args, name)) is not None}
    default = ON_CPU_PREVIEW if on_cpu_preview() else ON_GPU
    return dataclasses.replace(default, reads_text=not args.untrained, **given)


def _machine(doctor: dict[str, Any], emulated: str) -> str:
    if on_cpu_preview():
        return "the CPU preview, whose speed says nothing of a GPU's"
    gpu = next((gpu["name"] for gpu in doctor["gpus"] if gpu["visible"]), None) or "a GPU"
    if emulated != "none":
        return f"{gpu}, emulating {Path(emulated).stem}, which is not CC hardware"
    if doctor["cc"]["serialized"]:
        return f"{gpu}, in CC mode {doctor['cc']['mode']}"
    return f"{gpu} with CC off, where the plan had to be forced with --cc-mode on"


def _checked_profile(name: str | None) -> str | None:
    if name is None:
        return None
    if on_cpu_preview():
        raise CcError("--emulate needs a GPU, and VLLM_CC_CPU selects the CPU preview")
    if PROFILE_VARIABLE in os.environ:
        raise CcError("this is already running under vllm-cc emulate, so leave --emulate out")
    if name.strip().lower() == "none":
        return "none"
    load_profile(name)
    return name


def _concurrencies(text: str) -> tuple[int, ...]:
    levels = map(number_from(1, MAX_CONCURRENCY), split_list(as_text(text)) or [text])
    return tuple(dict.fromkeys(levels))
