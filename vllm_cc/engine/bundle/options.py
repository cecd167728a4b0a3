"""The flags that name a bundle."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from vllm_cc.errors import CcError
from vllm_cc.policy.settings import VARIABLES, as_text, parse_digest

# In additional_config, it tells the workers which bundle is open, and where.
WORKER_KEY = "vllm_cc_bundle"
# `vllm-cc warm` sets this to the folder that its server is to fill.
WARMING_VARIABLE = "VLLM_CC_WARMING"
# Set to 1, it keeps the run before every CUDA graph's capture.
WARM_UPS_VARIABLE = "VLLM_CC_ALL_WARM_UPS"


class Options(NamedTuple):
    path: Path
    pinned: str | None


def add_flags(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--cc-cache",
        metavar="BUNDLE",
        help="Start from the compiled kernels in this file, which `vllm-cc warm` made. "
        "Also VLLM_CC_CACHE.",
    )
    group.add_argument(
        "--cc-cache-digest",
        metavar="DIGEST",
        help="Refuse a bundle that has any other digest. Also VLLM_CC_CACHE_DIGEST.",
    )


def read_options(given: Mapping[str, object], environ: Mapping[str, str]) -> Options | None:
    """The flags in `given` win over the variables. An empty --cc-cache asks for no bundle."""

    def read(key: str) -> str:
        value = given.get(key)
        return as_text(environ.get(VARIABLES[key], "") if value is None else value)

    path, pin = read("cache"), read("cache_digest")
    try:
        pinned = parse_digest(pin) if pin else None
    except CcError as error:
        raise CcError(f"--cc-cache-digest (or VLLM_CC_CACHE_DIGEST): {error}") from None
    if pinned and not path and given.get("cache") is None:
        raise CcError("--cc-cache-digest needs --cc-cache, which names the bundle")
    return Options(Path(path).expanduser().absolute(), pinned) if path else None


def digest_in(additional_config: Mapping[str, Mapping[str, str]]) -> str | None:
    return additional_config.get(WORKER_KEY, {}).get("digest")
