"""Arms with a name, flags, variables or an address of their own."""

import dataclasses
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from os.path import expanduser
from typing import TypeVar
from urllib.parse import urlsplit

from vllm_cc.bench.redaction import VARIABLE
from vllm_cc.errors import CcError
from vllm_cc.harness.arms import GOLD, STOCK, Arm
from vllm_cc.harness.cases import list_arms, parse_arms
from vllm_cc.harness.deployment import environment

MAX_ARMS = 32
_RUNNING = "server"
_NAME = re.compile(r"\s*([\w.+-]{1,40})\s*[:=](?!//)")
A = TypeVar("A", bound=Arm)


@dataclass(frozen=True)
class BenchArm(Arm):
    # Its name in the results, where that is not its kind.
    name: str | None = None
    flags: tuple[str, ...] = field(default=(), repr=False)
    variables: tuple[tuple[str, str], ...] = field(default=(), repr=False)
    # Set for a server that is already running, which we neither start nor stop.
    url: str | None = field(default=None, repr=False)

    def __str__(self) -> str:
        return str(Arm(self.name or self.kind, self.profile))

    def environment(self) -> dict[str, str]:
        environ = environment(Arm(self.kind, self.profile), may_download=True)
        own = dict(self.variables)
        if "PYTHONPATH" in own and "PYTHONPATH" in environ:
            # The inherited one may be how vllm-cc itself is found.
            own["PYTHONPATH"] += os.pathsep + environ["PYTHONPATH"]
        return environ | own


def read_arms(listed: str, described: Iterable[str], profiles: list[str]) -> tuple[BenchArm, ...]:
    """Those of --arms, then those of each --arm. A name that is taken gets a number."""
    arms: dict[str, BenchArm] = {}
    for text in [*map(shlex.quote, list_arms(listed)), *described]:
        for arm in _read_arm(text, profiles):
            first, number = arm.name or arm.kind, 1
            while str(arm) in arms:
                number += 1
                arm = dataclasses.replace(arm, name=f"{first}-{number}")
            arms[str(arm)] = arm
            if len(arms) > MAX_ARMS:
                raise CcError(f"at most {MAX_ARMS} arms can be compared")
    if not arms:
        raise CcError("no arm is named")
    return tuple(arms.values())


def baseline_of(arms: Sequence[A]) -> A:
    names = [str(arm).partition("@")[0] for arm in arms]
    return arms[next((names.index(name) for name in (GOLD, STOCK) if name in names), 0)]


def split_words(flag: str, text: str) -> list[str]:
    """As a shell would, with the line breaks of a pasted command."""
    try:
        return shlex.split(re.sub(r"\\\r?\n", " ", text))
    except ValueError as error:
        raise CcError(f"{flag}: {str(error).lower()}") from None


def _read_arm(text: str, profiles: list[str]) -> list[BenchArm]:
    """[NAME:] KIND [VARIABLE=VALUE ...] [FLAG ...], where KIND may be an address."""
    named = None if VARIABLE.fullmatch(text.strip()) else _NAME.match(text)
    if named and text[named.end() :][:1].isdigit():
        raise CcError("the address of a running server starts with http:// or https://")
    name = named[1] if named else None
    words = split_words("--arm", text[named.end() if named else 0 :])
    first_flag = next((n for n, word in enumerate(words) if word.startswith("-")), len(words))
    head, flags = words[:first_flag], words[first_flag:]
    # People also write a variable after the flags.
    while len(flags) > 1 and VARIABLE.fullmatch(flags[-1]):
        head.append(flags.pop())
    # The shell leaves a ~ inside quotes alone.
    variables = tuple((v[1], expanduser(v[2])) for word in head if (v := VARIABLE.fullmatch(word)))
    kinds = [word for word in head if not VARIABLE.fullmatch(word)]
    if len(kinds) != 1:
        raise CcError(
            'an --arm needs one kind or address, as in "small: stock --max-num-seqs 32" '
            'or "live: http://HOST:8000"'
        )
    if "://" in kinds[0]:
        if flags:
            raise CcError("a server that is already running can't be given flags")
        return [BenchArm(_RUNNING, None, name, (), variables, _base_url(kinds[0]))]
    arms = parse_arms(kinds[0], profiles)
    if any(re.match("--(no.)?cc.(aware|mode|variant)", flag) for flag in flags):
        raise CcError("an arm's kind sets --cc-aware: write cc-aware, or a variant such as v1+v10c")
    return [BenchArm(arm.kind, arm.profile, name, tuple(flags), variables) for arm in arms]


def _base_url(text: str) -> str:
    try:
        url = urlsplit(text)
        is_plain = url.hostname and url.port != 0 and not (url.username or url.query)
    except ValueError:
        is_plain = False
    if not is_plain or url.scheme not in ("http", "https"):
        raise CcError("write an arm's address as http://HOST:PORT, and its key as OPENAI_API_KEY")
    path = re.sub(r"(/v1(/chat)?(/completions|/models)?)?/*$", "", url.path)
    return f"{url.scheme}://{url.netloc}{path}"
