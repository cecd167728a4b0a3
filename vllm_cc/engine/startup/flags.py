"""Our flags on vLLM's own command line."""

import argparse
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, cast

from vllm_cc.engine.attest import options as attestation
from vllm_cc.engine.bundle import options as bundle
from vllm_cc.engine.startup import refusals
from vllm_cc.errors import CcError
from vllm_cc.moved import names_from
from vllm_cc.policy import settings
from vllm_cc.policy.offload import FAILURE_POLICY
from vllm_cc.policy.switches import parse_variant

if TYPE_CHECKING:
    from vllm import EngineArgs

# The flags ride in additional_config: LLM.from_engine_args rejects a new field of EngineArgs.
CONFIG_KEY = "vllm_cc"
KEY_OF_FLAG = {f"--cc-{key.replace('_', '-')}": key for key in settings.VARIABLES}
NO_CUSTOM_ALL_REDUCE = "--disable-custom-all-reduce"

_FILES = "engine.startup.config_file"
__getattr__ = names_from(__name__, load_yaml=_FILES, merge_yaml=_FILES)


def add_flags(
    original: Callable[..., argparse.ArgumentParser], parser: argparse.ArgumentParser
) -> argparse.ArgumentParser:
    parser = original(parser)
    refusals.show_without_traceback()
    group = parser.add_argument_group("CCAware", "Serving under NVIDIA confidential computing.")
    group.add_argument(
        "--cc-aware",
        action=argparse.BooleanOptionalAction,
        help="Detect confidential computing, and if it is on, cross the bridge between host and "
        "GPU as seldom as possible. Also VLLM_CC_AWARE=1.",
    )
    group.add_argument(
        "--cc-mode",
        type=_checked_by(settings.parse_mode),
        metavar="{auto,on,require}",
        help="`on` applies the plan whatever the host says. `require` refuses to serve unless the "
        "driver reports every GPU as confidential, which is not attestation. Also VLLM_CC_MODE.",
    )
    group.add_argument(
        "--cc-variant",
        type=_checked_by(parse_variant),
        metavar="NAME[,NAME]",
        help="Exactly these switches, in place of the default set; `vllm-cc variants` lists them. "
        "Also VLLM_CC_VARIANT.",
    )
    group.add_argument(
        "--cc-drain-timeout",
        type=_checked_by(settings.parse_seconds),
        metavar="SECONDS",
        help="End the server if a step's outputs take longer than this to reach the host "
        f"({settings.DEFAULT_DRAIN_TIMEOUT_S:g} unless set). Also VLLM_CC_DRAIN_TIMEOUT.",
    )
    group.add_argument(
        "--cc-ready-timeout",
        type=_checked_by(settings.parse_wait),
        metavar="SECONDS",
        help="Wait this long at start-up for the GPUs to be ready and their fabric to come up "
        f"({settings.DEFAULT_READY_TIMEOUT_S:g} unless set). Also VLLM_CC_READY_TIMEOUT.",
    )
    bundle.add_flags(group)
    attestation.add_flags(group)
    if (action := parser._option_string_actions.get(NO_CUSTOM_ALL_REDUCE)) is not None:
        _note_custom_all_reduce(action)
    if (action := parser._option_string_actions.get("--kv-transfer-config")) is not None:
        _note_failure_policy(action)
    return parser


def read_flags(
    original: Callable[..., "EngineArgs"], cls: type, args: argparse.Namespace
) -> "EngineArgs":
    engine_args = original(cls, args)
    flags = {key: getattr(args, f"cc_{key}", None) for key in settings.VARIABLES}
    if given := {key: value for key, value in flags.items() if value is not None}:
        extra = engine_args.additional_config
        earlier = extra.get(CONFIG_KEY, {})
        settings.read_settings(earlier, {})  # Refuses what is not a table of settings.
        engine_args.additional_config = {**extra, CONFIG_KEY: earlier | given}
        # Further API servers get these arguments, and read them before any plugin has loaded.
        args.additional_config = engine_args.additional_config
    return engine_args


def _note_custom_all_reduce(action: argparse.Action) -> None:
    """Records --no-disable-custom-all-reduce, whose parsed value looks like no choice at all."""

    def note(namespace: argparse.Namespace) -> None:
        if not namespace.disable_custom_all_reduce:
            namespace.cc_custom_all_reduce = True

    _after(action, note)


def _note_failure_policy(action: argparse.Action) -> None:
    """Has --kv-transfer-config also record whether its JSON names the failure policy."""
    parse, is_named = cast(Callable[[str], object], action.type), False

    @functools.wraps(parse)
    def parse_and_look(text: str) -> object:
        nonlocal is_named
        is_named = FAILURE_POLICY in text
        return parse(text)

    def note(namespace: argparse.Namespace) -> None:
        transfer = namespace.kv_transfer_config
        namespace.cc_kv_load_failure_policy = transfer.kv_load_failure_policy if is_named else None

    action.type = parse_and_look
    _after(action, note)


def _after(action: argparse.Action, note: Callable[[argparse.Namespace], None]) -> None:
    stock = type(action)

    def call(
        self: argparse.Action,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: str,
        flag: str | None = None,
    ) -> None:
        stock.__call__(self, parser, namespace, values, flag)
        note(namespace)

    action.__class__ = type(stock.__name__, (stock,), {"__call__": call})


def _checked_by(parse: Callable[[str], object]) -> Callable[[str], str]:
    """Refuses a bad value while parsing, but keeps the text, which any process can read."""

    def check(text: str) -> str:
        try:
            parse(settings.as_text(text))
        except CcError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return text

    return check
