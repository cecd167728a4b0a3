"""The engines that are compared, and how each is started."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path

from vllm_cc.errors import CcError
from vllm_cc.harness.tunings import TUNINGS
from vllm_cc.policy.settings import VARIABLES
from vllm_cc.policy.switches import parse_variant

GOLD, UNAWARE, STOCK, CC_AWARE = "gold", "unaware", "stock", "cc-aware"
_STOCK_CC_SWITCH = {GOLD: None, UNAWARE: "0", STOCK: "1"}


@dataclass(frozen=True)
class Arm:
    # One of the four names above, stock+TUNING+..., or a variant with + between its switches.
    kind: str
    # What the emulator is to emulate. None runs without it.
    profile: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Arm":
        kind, _, profile = text.strip().partition("@")
        arm = cls(kind.lower().replace("_", "-"), profile or None)
        if arm.kind == GOLD and arm.profile not in (None, "none"):
            raise CcError(f"arm {text}: gold is stock with no emulation")
        if not set(arm.tunings) <= TUNINGS.keys():
            raise CcError(f"arm {text}: stock can be followed by +{', +'.join(TUNINGS)}")
        if arm.is_ours and arm.kind != CC_AWARE:
            try:
                parse_variant(arm.kind)
            except CcError as error:
                known = ", ".join([*_STOCK_CC_SWITCH, CC_AWARE])
                raise CcError(f"arm {text} is not one of {known}, and {error}") from None
        return arm

    def __str__(self) -> str:
        return f"{self.kind}@{Path(self.profile).stem}" if self.profile else self.kind

    @property
    def is_ours(self) -> bool:
        return self.kind not in _STOCK_CC_SWITCH and not self.is_stock

    @property
    def is_stock(self) -> bool:
        """Stock's CC path, tuned or not."""
        return self.kind.partition("+")[0] == STOCK

    @property
    def tunings(self) -> list[str]:
        return self.kind.split("+")[1:] if self.is_stock else []

    def command(self, module: str, arguments: list[str], ledger: Path) -> list[str]:
        """`python -m module arguments`, as this arm."""
        flags = ["--cc-aware", "--cc-mode", "on"] if self.is_ours else ["--no-cc-aware"]
        if self.is_ours and self.kind != CC_AWARE:
            flags += ["--cc-variant", self.kind]
        flags += [TUNINGS[name] for name in self.tunings]
        return self.emulated([sys.executable, "-m", module, *arguments, *flags], ledger)

    def emulated(self, command: list[str], ledger: Path) -> list[str]:
        if self.profile is None:
            return command
        emulate = ["emulate", "--profile", self.profile, "--ledger", str(ledger)]
        if self.kind == UNAWARE:
            # It would otherwise compute junk, as it does on real CC hardware.
            emulate.append("--allow-mapped-memory")
        return [sys.executable, "-m", "vllm_cc", *emulate, "--", *command]

    def environment(self) -> dict[str, str]:
        ours_to_set = {*VARIABLES.values(), "VLLM_CONFIDENTIAL_COMPUTE"}
        environ = {name: value for name, value in os.environ.items() if name not in ours_to_set}
        if (switch := _STOCK_CC_SWITCH.get(STOCK if self.is_stock else self.kind)) is not None:
            environ["VLLM_CONFIDENTIAL_COMPUTE"] = switch
        return environ | {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
