"""vLLM's kind of argument parser, which raises where vLLM's would exit."""

from typing import NoReturn

from vllm.utils.argparse_utils import FlexibleArgumentParser

from vllm_cc.errors import CcError

_UNKNOWN = "unrecognized arguments: "


class RefusingParser(FlexibleArgumentParser):
    command = "vllm serve"

    def error(self, message: str) -> NoReturn:
        words = message.removeprefix(_UNKNOWN).split() if message.startswith(_UNKNOWN) else []
        # The value of a mistyped flag may be a key.
        if flags := [word.partition("=")[0] for word in words if word.startswith("-")]:
            message = _UNKNOWN + " ".join(flags)
        # Our wrapper of `parse_args` hands a refusal back to this method.
        preface = f"{self.command} would refuse these arguments: "
        raise CcError(preface + message.removeprefix(preface))
