"""Checks that several commands make of their options."""

import argparse
import os
from pathlib import Path

from vllm_cc.errors import CcError
from vllm_cc.policy import settings


def seconds(text: str) -> float:
    try:
        return settings.parse_seconds(settings.as_text(text))
    except CcError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def writable(path: Path) -> Path:
    """Checked beforehand, so that a typing error does not cost the measurements."""
    path = path.expanduser()
    if path.is_dir():
        raise CcError(f"{path} is a folder; name a file")
    if not path.parent.is_dir():
        raise CcError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise CcError(f"cannot write {path}: no permission. Name a file elsewhere")
    return path
