"""vllm-cc warm"""

import argparse
import json
import os
import shutil
import sys
import time
from contextlib import ExitStack, redirect_stdout
from pathlib import Path

from vllm_cc.bridge.emulator.environment import PROFILE_VARIABLE
from vllm_cc.commands.options import log_folder, number_from, seconds, writable
from vllm_cc.engine.bundle import caches
from vllm_cc.engine.bundle.archive import write_bundle
from vllm_cc.engine.bundle.facts import FACTS_FILE
from vllm_cc.engine.bundle.folder import Folder
from vllm_cc.engine.bundle.options import WARMING_VARIABLE
from vllm_cc.errors import CcError
from vllm_cc.harness.arms import CC_AWARE, Arm
from vllm_cc.harness.cases import MAX_CONCURRENCY
from vllm_cc.harness.children import interrupt_on_signals
from vllm_cc.harness.client import Target
from vllm_cc.harness.deployment import STOP_PATIENCE_S, Deployment, environment, without_command
from vllm_cc.harness.exercise import exercise
from vllm_cc.harness.machine import on_cpu_preview
from vllm_cc.harness.progress import Progress
from vllm_cc.harness.server import VLLM_MODULE, Server
from vllm_cc.host.cc import detect_cc
from vllm_cc.policy.settings import VARIABLES

# The longest prompt, and the most requests at once.
_ON_GPU, _ON_CPU_PREVIEW = (16384, 256), (8, 2)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="BUNDLE", help="the file to write")
    add(
        "--prompt-tokens",
        type=number_from(1, 1 << 20),
        metavar="N",
        help=f"the longest prompt to send ({_ON_GPU[0]}, or what the model takes)",
    )
    add(
        "--concurrency",
        type=number_from(1, MAX_CONCURRENCY),
        metavar="N",
        help=f"the most requests to send at once (your --max-num-seqs, or {_ON_GPU[1]})",
    )
    add("--timeout", type=seconds, default=7200.0, help="for the server to start (2h)")
    add("--logs", type=Path, metavar="FOLDER", help="keep the server's log here")
    add("serve", nargs=argparse.REMAINDER, metavar="MODEL", help="then your flags for vllm serve")


def run(args: argparse.Namespace) -> int:
    words, output = without_command(args.serve, "warm"), writable(args.output)
    if output.exists() and not output.is_file():
        raise CcError(f"{output} is not a plain file")
    writable(output.with_name(output.name + ".part"))  # It is written beside, and then moved.
    interrupt_on_signals()
    progress = Progress()
    with ExitStack() as stack:
        folder = Folder()
        stack.callback(folder.remove)
        # vLLM logs to standard output, which is for the digest alone.
        with redirect_stdout(sys.stderr), progress.stage("Reading the arguments"):
            # Slow: it imports vLLM.
            from vllm_cc.engine.cli.serve_arguments import given_options, require_model

            deployment = Deployment(words, given_options(words))
            require_model(words)
        if deployment.options.get("cc_aware") is False:
            raise CcError("a bundle is for --cc-aware, so leave --no-cc-aware out")
        logs = log_folder(args.logs, "warm")
        try:
            _fill(folder.path, deployment, args, logs / "warm.log", progress)
        except CcError as error:
            raise CcError(f"{error}\nThe server's log is in {logs}.") from None
        if args.logs is None:
            shutil.rmtree(logs)
        digest = _save(folder.path, output, progress)
    print(digest)
    return 0


def _fill(
    folder: Path, deployment: Deployment, args: argparse.Namespace, log: Path, progress: Progress
) -> None:
    """The plan is forced on, since what it changes in vLLM's settings is in the caches' keys."""
    arm = Arm(CC_AWARE)
    arguments = ["serve", *deployment.arguments(arm), "--cc-attest=off", *_tuning(deployment)]
    server = Server(
        lambda listen: arm.command(VLLM_MODULE, [*arguments, *listen], Path()),
        server_environment(folder),
        log,
    )
    longest, most = _ON_CPU_PREVIEW if on_cpu_preview() else _ON_GPU
    if not on_cpu_preview():
        most = min(deployment.options.get("max_num_seqs", most), MAX_CONCURRENCY)
    try:
        with progress.stage("Starting the server, with empty caches"):
            server.wait_until_healthy(time.monotonic() + args.timeout)
        with progress.stage("Sending the shapes that serving meets"):
            target = Target(server.url, api_key=deployment.api_key)
            longest, most = args.prompt_tokens or longest, args.concurrency or most
            if not exercise(target, longest, most, progress.say):
                progress.say("It answered none, so the bundle holds only what start-up compiled.")
        if not server.is_healthy():
            raise CcError(f"the server failed on these requests:\n{server.last_words()}")
    finally:
        server.stop(STOP_PATIENCE_S)


def server_environment(folder: Path) -> dict[str, str]:
    # Offline, vLLM puts a Hub model's folder in place of its name, and so in the caches' keys.
    environ = environment(Arm(CC_AWARE), may_download=True)
    variant = {name: os.environ[name] for name in [VARIABLES["variant"]] if name in os.environ}
    return environ | variant | caches.variables(folder) | {WARMING_VARIABLE: str(folder)}


def _tuning(deployment: Deployment) -> list[str]:
    """The plan turns FlashInfer's autotuner off for want of a clock. An ordinary GPU has one."""
    setting, options = "enable_flashinfer_autotune", deployment.options
    is_chosen = setting in options or setting in options.get("kernel_config", {})
    has_clock = not (on_cpu_preview() or PROFILE_VARIABLE in os.environ or detect_cc().serialized)
    return ["--enable-flashinfer-autotune"] if has_clock and not is_chosen else []


def _save(folder: Path, output: Path, progress: Progress) -> str:
    made_for = json.loads((folder / FACTS_FILE).read_bytes())
    files = {cache.name: list(caches.files_of(cache, folder)) for cache in caches.CACHES}
    digest = write_bundle(output, folder, [f for each in files.values() for f in each], made_for)
    counts = ", ".join(f"{name} {len(each)}" for name, each in files.items() if each)
    progress.say(f"Wrote {output}, {output.stat().st_size / 2**20:.1f} MiB. Its files: {counts}")
    progress.say("It is for " + "; ".join(f"{fact} {value}" for fact, value in made_for.items()))
    return digest
