"""The report of `vllm-cc doctor`, as data and as text.

Format version 1 has `can_serve`, `guest`, `cc`, `driver`, `gpus`, `fabric`, `tensor_parallel`,
`software`, `swiotlb`, `trust` and `findings`. A finding has a `check`, `level`, `cause` and
`remedy`, and says whether it is `transient`. `null` means unknown, or not applicable.
"""

import textwrap
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from vllm_cc.host import confidential
from vllm_cc.host.checks import check_fit, check_host
from vllm_cc.host.fabric import partition_of
from vllm_cc.host.findings import Finding, Level, errors_in
from vllm_cc.host.guest import Guest, detect_guest
from vllm_cc.host.machine import Gpu, Machine
from vllm_cc.host.software import Software, check_libraries, check_software, read_software
from vllm_cc.host.trust import DISCLAIMER, trust_in

FORMAT_VERSION = 1
_WIDTH, _LABEL_WIDTH = 100, 19


@dataclass(frozen=True)
class Report:
    machine: Machine
    guest: Guest
    software: Software
    visible: tuple[Gpu, ...]
    tensor_parallel_size: int | None
    findings: list[Finding]
    preview: bool = False
    strict: bool = False

    @property
    def is_confidential(self) -> bool:
        return confidential.why_not_confidential(self.machine.cc, self.preview) is None

    @property
    def can_serve(self) -> bool:
        return not errors_in(self.findings)

    @property
    def fits(self) -> bool | None:
        unknown = self.machine.has_driver and self.machine.gpus is None
        if self.tensor_parallel_size is None:
            return None
        # The preview's workers are processes, and need no GPU each.
        if self.preview:
            return True
        if unknown:
            return None
        return self.tensor_parallel_size <= len(self.visible)


def examine(
    machine: Machine,
    environ: Mapping[str, str],
    tensor_parallel_size: int | None,
    preview: bool,
    strict: bool = False,
) -> Report:
    guest, software = detect_guest(machine.cpu_caps), read_software(environ)
    visible = machine.visible_gpus(environ.get("CUDA_VISIBLE_DEVICES"))
    used = visible[:tensor_parallel_size]
    findings = [
        *check_host(machine, guest, used, used, environ),
        *check_software(software, machine.cuda_version),
        *check_libraries(software, machine.cc, len(used)),
    ]
    if strict:
        findings += confidential.require_confidential_gpu(machine.cc, preview, "--strict")
        findings += confidential.require_confidential_guest(guest, "--strict")
    if preview:
        cause = "VLLM_CC_CPU selects the CPU preview, which needs no GPU and is slow."
        findings.append(Finding("gpu", Level.NOTE, cause, "Unset it to serve on a GPU."))
    else:
        findings += check_fit(machine, visible, tensor_parallel_size)
    findings.sort(key=lambda finding: list(Level).index(finding.level))
    return Report(
        machine, guest, software, visible, tensor_parallel_size, findings, preview, strict
    )


def as_data(report: Report) -> dict[str, Any]:
    machine, cc = report.machine, report.machine.cc
    gpus = [asdict(gpu) | {"visible": gpu in report.visible} for gpu in machine.gpus or ()]
    return {
        "format_version": FORMAT_VERSION,
        "can_serve": report.can_serve,
        "guest": asdict(report.guest),
        "cc": asdict(cc)
        | {"serialized": cc.serialized, "confidential": report.is_confidential}
        | {"ready": machine.ready},
        "swiotlb": machine.swiotlb and asdict(machine.swiotlb),
        "driver": {"version": machine.driver, "cuda": _cuda_version(machine)},
        "gpus": gpus,
        "fabric": {
            "nvlink_encrypted": cc.nvlink_encrypted,
            "partition": asdict(partition_of(machine)),
        },
        "tensor_parallel": {"size": report.tensor_parallel_size, "fits": report.fits},
        "software": asdict(report.software),
        "trust": {"note": DISCLAIMER} | asdict(trust_in(machine, report.guest)),
        "findings": [asdict(finding) for finding in report.findings],
    }


def as_text(report: Report) -> str:
    trust = trust_in(report.machine, report.guest)
    sections = {
        "Host": list(_host_rows(report)),
        "GPUs and fabric": list(_gpu_rows(report)),
        "Software": list(_software_rows(report.software)),
        "Trust": [
            *(("You can attest", f"{c.subject}: {c.detail}") for c in trust.can_attest),
            *(("You cannot attest", f"{c.subject}: {c.detail}") for c in trust.cannot_attest),
            ("", DISCLAIMER),
        ],
        "Findings": [
            row
            for finding in report.findings
            for row in ((finding.level.upper(), finding.cause), ("  what to do", finding.remedy))
        ],
    }
    blocks = [
        "\n".join([title, *(_row(*row) for row in rows)])
        for title, rows in sections.items()
        if rows
    ]
    return "\n\n".join([*blocks, _verdict(report)])


def _row(label: str, text: str) -> str:
    start = f"  {label:{_LABEL_WIDTH}}"
    indents: dict[str, Any] = {"initial_indent": start, "subsequent_indent": " " * len(start)}
    return textwrap.fill(text, _WIDTH, break_on_hyphens=False, **indents)


def _host_rows(report: Report) -> Iterator[tuple[str, str]]:
    machine, cc = report.machine, report.machine.cc
    yield "Guest", f"{report.guest.kind} ({report.guest.reason})"
    yield "CC mode", f"{cc.mode}{', emulated' * cc.emulated} ({cc.reason})"
    if machine.has_driver:
        ready = _either(machine.ready, "ready", "not ready")
        yield "Ready state", ready if cc.serialized else "does not apply with CC off"
        cuda = _cuda_version(machine)
        yield "Driver", (machine.driver or "unknown") + f", for CUDA up to {cuda}" * bool(cuda)
    if machine.swiotlb is not None:
        yield "SWIOTLB", f"{machine.swiotlb.size_bytes >> 20} MiB"


def _gpu_rows(report: Report) -> Iterator[tuple[str, str]]:
    machine = report.machine
    for gpu in machine.gpus or ():
        hidden = "; hidden by CUDA_VISIBLE_DEVICES" * (gpu not in report.visible)
        yield f"GPU {gpu.index}", _describe(gpu) + hidden
    if machine.gpus:
        partition = partition_of(machine)
        verdict = _either(partition.valid, "valid", "not valid", "none to judge")
        yield "Partition", f"{verdict} ({partition.size} here; {partition.reason})"
        yield "NVLink encryption", _either(machine.cc.nvlink_encrypted, "on", "off")
    if (size := report.tensor_parallel_size) is not None:
        fit = _either(report.fits, "fits", "does not fit", "may fit")
        yield "Tensor parallel", f"{size} {fit}" + ", as processes on the CPU" * report.preview


def _describe(gpu: Gpu) -> str:
    if gpu.lost is not None:
        return f"can't be reached ({gpu.lost})"
    links = "NVLinks unknown" if gpu.active_nvlinks is None else f"{gpu.active_nvlinks} NVLinks"
    if gpu.fabric is None:
        fabric = "no fabric"
    elif gpu.fabric.clique is None:
        fabric = f"fabric {gpu.fabric.state}"
    else:
        health = gpu.fabric.health.replace("unknown", "health unknown")
        fabric = f"fabric {gpu.fabric.state}, {health}, clique {gpu.fabric.clique}"
    return f"{gpu.name or 'unnamed'}; {links.replace(' NV', ' active NV')}; {fabric}"


def _software_rows(software: Software) -> Iterator[tuple[str, str]]:
    support = _either(software.vllm_supported, "supported", "not supported")
    yield "vLLM", f"{software.vllm}, {support}" if software.vllm else "not installed"
    plugin = _either(software.plugin_installed, "installed", "not installed")
    excluded = ", excluded by VLLM_PLUGINS" * (not software.plugin_allowed)
    yield "vllm-cc", f"{software.vllm_cc}, plugin {plugin}{excluded}"
    crypto, nccl = software.libcrypto, software.nccl
    yield "Driver's OpenSSL", f"{crypto.version}, {crypto.path}" if crypto else "missing"
    yield "NCCL", nccl.version if nccl else "unknown"


def _verdict(report: Report) -> str:
    if not report.can_serve:
        what = "This host fails --strict" if report.strict else "Serving can't work here"
        return f"{what} until the errors above are mended."
    effect = "applies its plan" if report.machine.cc.serialized else "changes nothing"
    verdict = f"Nothing here stops serving. --cc-aware {effect} on this host."
    if report.strict:
        return f"{verdict}\nThe GPUs and the guest are confidential. {confidential.NOT_ATTESTATION}"
    return verdict


def _cuda_version(machine: Machine) -> str | None:
    version = machine.cuda_version
    return f"{version // 1000}.{version % 1000 // 10}" if version else None


def _either(value: bool | None, yes: str, no: str, unknown: str = "unknown") -> str:
    return unknown if value is None else yes if value else no
