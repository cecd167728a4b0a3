"""Detects NVIDIA confidential computing."""

from ctypes import byref
from dataclasses import dataclass
from enum import StrEnum

import pynvml

from vllm_cc.host.nvml import NO_DRIVER, TOO_OLD, check, nvml_open

_PROTECTED_PCIE = 1
_NVLINK_ENCRYPTION = 2


class CcMode(StrEnum):
    OFF = "off"
    ON = "on"
    DEVTOOLS = "devtools"
    PPCIE = "ppcie"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class CcState:
    mode: CcMode
    reason: str

    @property
    def serialized(self) -> bool:
        """Whether copies cross the bridge. In doubt they do: the plan is right either way."""
        return self.mode is not CcMode.OFF


def detect_cc() -> CcState:
    try:
        with nvml_open():
            return _read_state()
    except pynvml.NVMLError as error:
        if error.value in NO_DRIVER:
            return CcState(CcMode.OFF, "no NVIDIA driver is loaded")
        return CcState(CcMode.UNKNOWN, f"NVML failed: {error}")


def _read_state() -> CcState:
    failure = None
    for read in (_read_settings, _read_legacy_state):
        try:
            state = _classify(*read())
        except pynvml.NVMLError as error:
            if error.value not in TOO_OLD:
                failure = error
            continue
        # The legacy call can't see Protected PCIe, so its "off" does not outweigh a failure.
        if failure is None or state.serialized:
            return state
    if failure is not None:
        raise failure
    return CcState(CcMode.OFF, "the driver or the GPU predates confidential computing")


def _read_settings() -> tuple[int, int, int]:
    if not hasattr(pynvml, "nvmlSystemGetConfComputeSettings"):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    settings = pynvml.c_nvmlSystemConfComputeSettings_v1_t()
    check(pynvml.nvmlSystemGetConfComputeSettings(byref(settings)))
    return settings.ccFeature, settings.devToolsMode, settings.multiGpuMode


def _read_legacy_state() -> tuple[int, int, int]:
    state = pynvml.nvmlSystemGetConfComputeState()
    return state.ccFeature, state.devToolsMode, 0


def _classify(feature: int, devtools: int, multi_gpu: int) -> CcState:
    # Under Protected PCIe the driver reports the feature itself as off.
    if not feature and multi_gpu != _PROTECTED_PCIE:
        if multi_gpu == _NVLINK_ENCRYPTION:
            return CcState(CcMode.OFF, "NVML reports NVLink encryption alone, which is not CC")
        return CcState(CcMode.OFF, "NVML reports confidential computing off")
    if devtools:
        return CcState(CcMode.DEVTOOLS, "NVML reports DevTools mode, which is not confidential")
    if multi_gpu == _PROTECTED_PCIE:
        return CcState(CcMode.PPCIE, "NVML reports Protected PCIe")
    return CcState(CcMode.ON, "NVML reports confidential computing on")
