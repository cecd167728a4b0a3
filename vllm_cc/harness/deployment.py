"""The operator's `vllm serve` command, and what verify and bench change in it."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_cc.errors import CcError
from vllm_cc.harness.arms import CC_AWARE, Arm
from vllm_cc.harness.client import SERVED_NAME
from vllm_cc.policy.pool import LOAD_FORMAT, STOCK_OPTIONS, are_pool_options
from vllm_cc.policy.settings import VARIABLES, as_text
from vllm_cc.policy.switches import Switch, Variant, parse_variant

_ONE_HOST = "it compares servers on one host. Run it there with a model that fits"
_OWN_SERVER = "it needs one server that answers HTTP. Leave that flag out"
_UNSUPPORTED = {
    "nnodes": _ONE_HOST,
    "data_parallel_external_lb": _ONE_HOST,
    "data_parallel_hybrid_lb": _ONE_HOST,
    "data_parallel_rank": _ONE_HOST,
    "data_parallel_start_rank": _ONE_HOST,
    "data_parallel_multi_port_external_lb": _OWN_SERVER,
    "headless": _OWN_SERVER,
    "grpc": _OWN_SERVER,
}
# Emptied, so that each server speaks plain HTTP on loopback, and takes nobody's socket.
_LISTENING = ("uds", "ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "grpc_port")
# Emptied too, or the server would turn some of the questions away.
_QUEUE_LIMITS = ("max_num_queued_reqs", "max_num_queued_tokens")
_LOADER_OPTIONS = "--model-loader-extra-config"
_KEPT_VARIABLES = (
    *(VARIABLES[key] for key in VARIABLES.keys() - {"aware", "mode", "variant"}),
    "VLLM_HOST_IP",
)
STOP_PATIENCE_S = 60


def without_command(words: list[str], command: str = "verify") -> list[str]:
    """People paste their whole command."""
    words = words[1:] if words[:1] == ["--"] else words
    if words[1:2] == ["serve"] and Path(words[0]).name == "vllm":
        words = words[1:]
    words = words[1:] if words[:1] == ["serve"] else words
    if not words:
        raise CcError(f"no model was given. Try: vllm-cc {command} -- MODEL [FLAG ...]")
    return words


@dataclass(frozen=True)
class Deployment:
    words: list[str]
    # What vLLM makes of the words, where that differs from its defaults.
    options: Mapping[str, Any]

    def __post_init__(self) -> None:
        for name, why in _UNSUPPORTED.items():
            if name in self.options:
                raise CcError(f"it can't run with {flag_of(name)}: {why}")

    @property
    def api_key(self) -> str | None:
        return (self.options.get("api_key") or [os.environ.get("VLLM_API_KEY")])[0]

    @property
    def variant(self) -> Variant:
        text = as_text(self.options.get("cc_variant") or os.environ.get(VARIABLES["variant"], ""))
        variant = parse_variant(text) if text else Variant()
        if self.options.get("load_format") == LOAD_FORMAT:
            return Variant(variant.switches | {Switch.POOL_LOADER}, variant.from_default)
        return variant

    @property
    def names_our_loader(self) -> bool:
        """By its format, or by options that only it takes."""
        if "load_format" in self.options:
            return self.options["load_format"] == LOAD_FORMAT
        options = self._loader_options
        return are_pool_options(options) and not options.keys() <= set(STOCK_OPTIONS)

    @property
    def _loader_options(self) -> dict[str, Any]:
        return self.options.get("model_loader_extra_config") or {}

    def arguments(self, arm: Arm) -> list[str]:
        """In vLLM the last of a flag wins, over a --config file too."""
        # The counts of steps and of drafts are among the statistics.
        words = [word for word in self.words if word.replace("_", "-") != "--disable-log-stats"]
        words += [
            f"{flag_of(name)}=" for name in _LISTENING + _QUEUE_LIMITS if name in self.options
        ]
        if "cc_mode" in self.options and not arm.is_ours:
            words.append("--cc-mode=auto")  # Stock can't meet a requirement.
        if "enable_ssl_refresh" in self.options:
            words.append("--no-enable-ssl-refresh")
        if self.names_our_loader:
            # It is left to its switch, so that stock is stock and the search can turn it off.
            words.append("--load-format=auto")
            if Switch.POOL_LOADER not in self._switches_of(arm):
                kept = json.dumps(
                    {k: v for k, v in self._loader_options.items() if k in STOCK_OPTIONS}
                )
                words = [*_without_dotted(words, _LOADER_OPTIONS), _LOADER_OPTIONS, kept]
        return [*words, "--served-model-name", SERVED_NAME]

    def _switches_of(self, arm: Arm) -> frozenset[Switch]:
        if not arm.is_ours:
            return frozenset()
        return (self.variant if arm.kind == CC_AWARE else parse_variant(arm.kind)).switches


def environment(arm: Arm, may_download: bool = False) -> dict[str, str]:
    defaults = {
        **({} if may_download else {"HF_HUB_OFFLINE": "1"}),
        # Stock otherwise kills its engine at once, and the same GPUs must serve the next.
        "VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS": str(STOP_PATIENCE_S // 2),
    }
    kept = {name: os.environ[name] for name in _KEPT_VARIABLES if name in os.environ}
    # The Rust frontend has none of our metrics.
    return defaults | arm.environment() | kept | {"VLLM_USE_RUST_FRONTEND": "0"}


def _without_dotted(words: list[str], flag: str) -> list[str]:
    """`--flag.key value` wins over `--flag`, wherever it stands."""
    kept, rest = [], iter(words)
    for word in rest:
        if not word.replace("_", "-").startswith(flag + "."):
            kept.append(word)
        elif "=" not in word:
            next(rest, None)
    return kept


def flag_of(option: str) -> str:
    return "--" + option.replace("_", "-")
