"""The options of vllm-cc bench, which benchmarks.benchmark_serving has too."""

import argparse
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vllm_cc.bench.arms import read_arms, split_words
from vllm_cc.bench.experiment import Experiment, read_cases
from vllm_cc.bench.sweeps import parse_goals, parse_rates
from vllm_cc.bench.verdicts import TIE_WITHIN
from vllm_cc.commands.options import number_from, seconds
from vllm_cc.errors import CcError
from vllm_cc.harness.cases import WORKLOADS, split_list
from vllm_cc.harness.deployment import without_command
from vllm_cc.harness.machine import on_cpu_preview, read_profiles

_ON_OR_OFF = argparse.BooleanOptionalAction


def add_options(parser: argparse.ArgumentParser, arms: str = "stock,cc-aware") -> None:
    _add_arms(parser, arms)
    _add_traffic(parser)
    _add_schedule(parser)
    _add_results(parser)
    _keep_typed_words(parser)


def _add_arms(parser: argparse.ArgumentParser, arms: str) -> None:
    parser.set_defaults(default_arms=arms)
    add = parser.add_argument_group("what to compare").add_argument
    add(
        "--arms",
        action="append",
        metavar="ARM[,ARM]",
        help="gold, unaware, stock, best-stock, cc-aware, a variant with + between its switches, "
        "or a running server's address. "
        f"@PROFILE emulates, and a bare @ does not (default: {arms})",
    )
    add(
        "--arm",
        action="append",
        metavar='"[NAME:] ARM [VARIABLE=VALUE ...] [FLAG ...]"',
        help="one more arm, with variables and flags of its own. It may be repeated",
    )
    add("--profile", default="", help="emulate these, for the arms that name none")


def _add_traffic(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what to send").add_argument
    add(
        "--load",
        action="append",
        metavar='"FLAG ..."',
        help="the flags of vllm bench serve, in quotes. It may be repeated",
    )
    add("--rates", metavar="N[,N]", help="send each --load at each of these requests a second")
    add(
        "--goal",
        action="append",
        metavar="ttft:500ms[,tpot:50ms]",
        help="show the highest rate whose p99 meets this (default: the load's --goodput)",
    )
    add(
        "--case",
        action="append",
        metavar="WORKLOAD:CONCURRENCY[,...][:ARM,...[:ROUNDS]]",
        help=f"may be repeated. Workloads: {', '.join(WORKLOADS)} (with no --load: decode:128)",
    )
    many = number_from(1, 1_000_000)
    add("--waves", type=many, help="requests in a case, over its concurrency (default: usually 3)")
    add("--max-requests", type=many, help="in a case, however many waves that leaves")


def _add_schedule(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("how to run").add_argument
    add("--rounds", type=number_from(1, 1000), default=3, help="(default: %(default)s)")
    add(
        "--side-by-side",
        action=_ON_OR_OFF,
        default=False,
        help="start all arms once, together. Their weights must fit the GPUs together",
    )
    add(
        "--share-stock",
        action="store_true",
        help="side by side, one server runs every stock@PROFILE, and its costs are switched",
    )
    add(
        "--timeout",
        type=seconds,
        default=3600,
        metavar="SECONDS",
        help="for a start or a run (default: %(default)s)",
    )
    add("--resume", action=_ON_OR_OFF, default=True, help="go on with an unfinished --output")


def _add_results(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the results").add_argument
    add(
        "--output",
        "-o",
        type=Path,
        default=Path("bench.json"),
        metavar="FILE",
        help="it holds no prompts, replies or keys (default: %(default)s)",
    )
    add("--plot", type=Path, metavar="FILE", help="(default: a .png beside --output)")
    add("--markdown", action="store_true", help="print the table as Markdown")
    add(
        "--tie-within",
        type=_percent,
        default=TIE_WITHIN,
        metavar="PERCENT",
        help=f"a smaller change is a tie, however low the noise (default: {100 * TIE_WITHIN:g})",
    )
    add("--label", default="", help="add this run to the output file, under this name")
    add("--keep", action="store_true", help="keep the cases in --output that are not run again")
    add("--logs", type=Path, metavar="FOLDER", help="keep the servers' logs, which are not safe")


def _keep_typed_words(parser: argparse.ArgumentParser) -> None:
    """Gives `args.typed`, and lets a value of --load be one that argparse takes for a flag."""
    parse = parser.parse_known_args

    def parse_known_args(args: Sequence[str] | None = None, namespace: Any = None) -> Any:
        typed = list(sys.argv[1:] if args is None else args)
        words, rest = [], iter(typed)
        for word in rest:
            if word == "--":
                words += [word, *rest]
            elif word in ("--load", "--arm"):
                words.append("=".join([word, *filter(None, [next(rest, None)])]))
            else:
                words.append(word)
        parsed, unknown = parse(words, namespace)
        parsed.typed = typed
        return parsed, unknown

    parser.parse_known_args = parse_known_args  # type: ignore[assignment, method-assign]


def read_experiment(args: argparse.Namespace, command: list[str], serve: list[str]) -> Experiment:
    profiles = split_list(args.profile)
    listed = ",".join(args.arms or ([] if args.arm else [args.default_arms]))
    arms = read_arms(listed, args.arm or [], profiles)
    loads = [_load_words(text) for text in args.load or []]
    texts = args.case or ([] if loads else ["smoke:2" if on_cpu_preview() else "decode:128"])
    cases = read_cases(texts, arms, profiles, args.rounds, args.waves, args.max_requests)
    if (args.rates or args.goal) and not loads:
        raise CcError("--rates and --goal need a --load")
    if args.share_stock and not args.side_by_side:
        raise CcError("--share-stock needs --side-by-side")
    needs_model = serve not in ([], ["--"]) or any(arm.url is None for arm in arms)
    experiment = Experiment(
        command=command,
        serve_words=without_command(serve, "bench") if needs_model else [],
        arms=arms,
        cases=cases,
        loads=loads,
        rates=parse_rates(args.rates) if args.rates is not None else [],
        goals=parse_goals(args.goal or []),
        rounds=args.rounds,
        side_by_side=args.side_by_side,
        share_stock=args.share_stock,
        tie_within=args.tie_within,
        timeout_s=args.timeout,
        output=args.output.expanduser(),
        label=args.label,
        keep=args.keep,
        resume=args.resume,
    )
    read_profiles(experiment.all_arms)
    return experiment


def _load_words(text: str) -> list[str]:
    words = split_words("--load", text)
    # People paste their whole command.
    for name in ("vllm", "bench", "serve"):
        words = words[1:] if words and Path(words[0]).name == name else words
    return words


def _percent(text: str) -> float:
    with suppress(ValueError):
        if 0 <= (percent := float(text.strip().removesuffix("%"))) <= 1000:
            return percent / 100
    raise argparse.ArgumentTypeError(f"expected 0 to 1000, not {text[:40]!r}")
