"""Reads the arguments of `vllm serve` with vLLM's own parser, so that they mean the same."""

import argparse
import dataclasses
import functools
import os
from typing import Any

import yaml
from vllm.entrypoints.cli.serve import ServeSubcommand

from vllm_cc.engine.cli.refusing_parser import RefusingParser
from vllm_cc.errors import CcError


@functools.cache
def _parsers() -> tuple[RefusingParser, argparse.ArgumentParser]:
    top = RefusingParser(prog="vllm")
    return top, ServeSubcommand().subparser_init(top.add_subparsers(dest="subparser"))


def _parse(words: list[str]) -> argparse.Namespace:
    try:
        return _parsers()[0].parse_args(["serve", *words])
    except (OSError, ValueError, LookupError, AttributeError, yaml.YAMLError) as error:
        raise CcError(f"vllm serve would refuse these arguments: {error}") from None


def require_model(words: list[str]) -> None:
    """vLLM would take a model of its own, or look on the Hub for a folder that is missing."""
    if (model := given_options(words).get("model")) is None:
        raise CcError("no model was given. Put its folder or name first, before the flags")
    if model.startswith(("/", "./", "../", "~")) and not os.path.exists(model):
        raise CcError(f"the model's folder {model} does not exist")


def parse_serve(words: list[str]) -> argparse.Namespace:
    """As `vllm serve` has them when it starts its engine."""
    args = _parse(words)
    ServeSubcommand().validate(args)
    args.model = args.model_tag or args.model
    return args


def given_options(words: list[str]) -> dict[str, Any]:
    """The options that differ from their defaults, a --config file's included, as plain data."""
    options = _differences(_as_data(_parse(words)), _as_data(_parse([])))
    if model := options.pop("model_tag", None):
        options["model"] = model
    return options


def _as_data(value: object) -> Any:
    if isinstance(value, argparse.Namespace) or dataclasses.is_dataclass(type(value)):
        value = vars(value)
    if isinstance(value, dict):
        return {str(key): _as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set):
        return [_as_data(item) for item in value]
    if value is None or type(value) in (bool, int, float, str):
        return value
    return getattr(value, "name", None) or str(value)


def _differences(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _differences(value, defaults[key])
        if isinstance(value, dict) and isinstance(defaults.get(key), dict)
        else value
        for key, value in given.items()
        if value != defaults.get(key)
    }
