"""Sizes and durations, as people type them."""

import re

from vllm_cc.errors import CcError

_QUANTITY = re.compile(r"(\d{1,15}(?:\.\d*)?|\.\d+)\s*([a-z]*)")
_SECONDS = {"ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmg", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


def parse_duration(text: str, bare_unit: str = "s") -> float:
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or (unit := match[2] or bare_unit) not in _SECONDS:
        raise CcError(f"{text!r} is not a duration; write it like 25ms, 2s or 10min")
    return float(match[1]) * _SECONDS[unit]


def parse_size(text: str) -> int:
    match = _QUANTITY.fullmatch(text.strip().lower())
    if not match or match[2] not in _BYTES:
        raise CcError(f"{text!r} is not a size; write it like 1200, 64KiB or 16MB")
    return round(float(match[1]) * _BYTES[match[2]])


def format_duration(seconds: float) -> str:
    return f"{seconds * 1000:g}ms" if 0 < seconds < 1 else f"{seconds:g}s"


def format_size(size: int) -> str:
    for unit in ("GiB", "MiB", "KiB"):
        if size and size % _BYTES[unit.lower()] == 0:
            return f"{size // _BYTES[unit.lower()]}{unit}"
    return f"{size}B"
