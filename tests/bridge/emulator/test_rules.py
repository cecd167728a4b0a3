"""The rules on pinned and mapped memory, and what NVML says."""

import ctypes
from ctypes import byref, c_int

import pynvml

from tests.bridge.emulator.driver import NOT_SUPPORTED, words
from tests.bridge.emulator.harness import emulated
from vllm_cc.host.cc import CcMode, detect_cc

DEVICE_POINTER, IS_MANAGED, MULTICAST = 3, 8, 132


def mapping_statuses(driver):
    host_location = (c_int * 8)(1, 0, 3, 0)
    return [
        driver.status("cuMemHostRegister_v2", driver.pageable, 64, 0),
        driver.status("cuMemHostGetDevicePointer_v2", words(0), driver.pinned, 0),
        driver.status("cuMemAllocManaged", words(0), 64, 1),
        driver.status("cuMemCreate", words(0), 64, host_location, 0),
        driver.status("cuPointerGetAttribute", words(0), DEVICE_POINTER, driver.pinned + 99),
    ]


def is_managed(driver, address):
    one, several = c_int(), c_int()
    driver.cuPointerGetAttribute(byref(one), IS_MANAGED, address)
    answers = words(ctypes.addressof(several))
    driver.cuPointerGetAttributes(1, byref(c_int(IS_MANAGED)), answers, address)
    assert one.value == several.value
    return bool(one.value)


def has_multicast(driver):
    supported = bool(driver.new("cuDeviceGetAttribute", MULTICAST, 0))
    assert driver.status("cuMulticastCreate", 0, 0) == (0 if supported else NOT_SUPPORTED)
    return supported


@emulated()
def test_mapping_is_refused_and_pinned_memory_says_it_is_managed(driver):
    assert mapping_statuses(driver) == [NOT_SUPPORTED] * 4 + [1]
    assert is_managed(driver, driver.pinned)
    assert is_managed(driver, driver.pinned + 10**9 - 1)
    assert not is_managed(driver, driver.device)
    assert driver.new("cuPointerGetAttribute", DEVICE_POINTER, driver.device) == driver.device
    driver.cuMemCreate(words(0), 64, (c_int * 8)(1, 0, 1, 0), 0)
    assert not has_multicast(driver)


@emulated("--allow-mapped-memory")
def test_one_setting_lifts_the_memory_rules_and_no_others(driver):
    assert mapping_statuses(driver) == [0] * 5
    assert not is_managed(driver, driver.pinned)
    assert detect_cc().mode is CcMode.ON
    driver.keep_busy(driver.stream, 0.05)
    driver.upload(8, driver.pageable)  # registered by now, so pinned
    assert not driver.is_busy(driver.stream)


@emulated(profile="none")
def test_none_changes_nothing(driver):
    assert mapping_statuses(driver) == [0] * 5
    assert not is_managed(driver, driver.pinned)
    assert has_multicast(driver)
    assert detect_cc().mode is CcMode.OFF
    assert len({driver.new("cuCtxCreate_v2", 0, 0) for _ in range(300)}) == 300


@emulated()
def test_nvml_reports_cc_on_and_passes_the_rest_through(driver):
    uninitialized = ctypes.CDLL("libnvidia-ml.so.1").nvmlSystemGetConfComputeState(words(0, 0))
    assert uninitialized == pynvml.NVML_ERROR_UNINITIALIZED
    assert detect_cc().mode is CcMode.ON
    pynvml.nvmlInit()
    state = pynvml.nvmlSystemGetConfComputeState()
    assert (state.ccFeature, state.devToolsMode) == (1, 0)
    assert pynvml.nvmlSystemGetConfComputeGpusReadyState() == 1
    assert pynvml.nvmlDeviceGetCount() == 1
