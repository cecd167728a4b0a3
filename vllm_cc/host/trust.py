"""What a tenant could prove about this machine, and what it must take on trust."""

from dataclasses import dataclass

from vllm_cc.host import guest as guests
from vllm_cc.host.cc import MultiGpuMode
from vllm_cc.host.guest import Guest
from vllm_cc.host.machine import Machine

DISCLAIMER = "This report only reads what the kernel and the driver say. It verifies nothing."
_GUEST_TOOLS = {
    guests.TDX: "a TDX quote, with go-tdx-guest",
    guests.SEV_SNP: "an SEV-SNP report, with snpguest",
}


@dataclass(frozen=True)
class Claim:
    subject: str
    # The tool, or why there is none.
    detail: str


@dataclass(frozen=True)
class Trust:
    can_attest: list[Claim]
    cannot_attest: list[Claim]


def trust_in(machine: Machine, guest: Guest) -> Trust:
    can, cannot = [], []
    if guest.kind == guests.NONE:
        cannot.append(Claim("this machine", "it shows no confidential VM"))
    else:
        can.append(Claim("this VM", _GUEST_TOOLS.get(guest.kind, "the CPU vendor's tool")))
    if machine.cc.certain:
        can.append(Claim("each GPU and its firmware", "nvattest attest --device gpu"))
    else:
        cannot.append(Claim("the GPUs", machine.cc.reason))
    routing = Claim("the switches' routing", "no report covers where NVLink traffic can go")
    if machine.cc.multi_gpu is MultiGpuMode.PROTECTED_PCIE:
        can.append(Claim("the NVSwitches and their topology", "nv-ppcie-verifier"))
        why = "it runs in this VM, so only a measurement of your own image covers it"
        cannot += [Claim("the Fabric Manager", why), routing]
    elif any(gpu.fabric or gpu.active_nvlinks for gpu in machine.gpus or ()):
        why = "on an NVSwitch system, the host runs and configures it"
        cannot += [Claim("the Fabric Manager", why), routing]
    return Trust(can, cannot)
