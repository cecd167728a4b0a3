"""Every form of every call is hooked, counted, and passed on unchanged."""

import ctypes
import importlib.util
import re
import subprocess
from pathlib import Path

import pytest

from tests.bridge.emulator.driver import DEVICE, HOST, PER_THREAD, UNIFIED, invoke, words
from tests.bridge.emulator.harness import COMPILER, SOURCES, emulated


def cuda_headers():
    for package, folder in (("nvidia", "cu13/include"), ("triton", "backends/nvidia/include")):
        spec = importlib.util.find_spec(package)
        for root in spec.submodule_search_locations if spec else ():
            if (Path(root) / folder / "cudaTypedefs.h").exists():
                return Path(root) / folder
    return None


needs_headers = pytest.mark.skipif(not cuda_headers(), reason="no installed wheel has cuda.h")


def copy_calls(driver):
    """Name, version, symbol, arguments less the stream, and direction. Each is 24 bytes."""
    device, host = driver.device, driver.pinned
    flat = words(0, 0, HOST, host, 0, 0, 8, 0, 0, DEVICE, 0, device, 0, 8, 8, 3)
    sides = [[0, 0, 0, 0, UNIFIED, 0, address, 0, 0, 4, 3] for address in (device, host)]
    solid = words(*sides[0], *sides[1], 4, 3, 2)
    for name, version, suffix, arguments, direction in [
        ("cuMemcpy", 4000, "", (device, host, 24), "up"),
        ("cuMemcpy", 4000, "", (driver.pageable, device, 24), "down"),
        ("cuMemcpyHtoD", 3020, "_v2", (device, host, 24), "up"),
        ("cuMemcpyDtoH", 3020, "_v2", (host, device, 24), "down"),
        ("cuMemcpyDtoD", 3020, "_v2", (device, host, 24), "up"),
        ("cuMemcpyHtoA", 3020, "_v2", (77, 0, host, 24), "up"),
        ("cuMemcpyAtoH", 3020, "_v2", (host, 77, 0, 24), "down"),
        ("cuMemcpyPeer", 4000, "", (host, 0, device, 0, 24), "down"),
        ("cuMemcpy2D", 3020, "_v2", (flat,), "up"),
        ("cuMemcpy3D", 3020, "_v2", (solid,), "down"),
        ("cuMemcpy3DPeer", 4000, "", (solid,), "down"),
    ]:
        yield name, version, name + suffix, arguments, direction
        yield f"{name}Async", version, f"{name}Async{suffix}", arguments, direction
    yield "cuMemcpy2DUnaligned", 3020, "cuMemcpy2DUnaligned_v2", (flat,), "up"

    batch = (words(device, device + 64), words(host, host + 64), words(8, 16), 2, 11, 12, 1)
    yield "cuMemcpyBatchAsync", 12080, "cuMemcpyBatchAsync", (*batch, 13), "up"
    yield "cuMemcpyBatchAsync", 13000, "cuMemcpyBatchAsync_v2", batch, "up"
    solids = words(*[1, device, 0, 0, 0, 1, host, 0, 0, 0, 2, 3, 2, 1] * 2)
    yield "cuMemcpy3DBatchAsync", 12080, "cuMemcpy3DBatchAsync", (2, solids, 13, 0), "down"
    yield "cuMemcpy3DBatchAsync", 13000, "cuMemcpy3DBatchAsync_v2", (2, solids, 0), "down"


def check_every_copy(driver):
    for name, version, symbol, arguments, direction in copy_calls(driver):
        is_async = "Async" in name
        arguments = (*arguments, driver.stream) if is_async else arguments
        sent = [item if isinstance(item, int) else ctypes.addressof(item) for item in arguments]
        for flags in (0, PER_THREAD):
            form = symbol + ("" if not flags else "_ptsz" if is_async else "_ptds")
            routes = [driver.library[form]]
            for hidden in (0, 1):
                driver.variable("hides_addresses").value = hidden
                routes.append(driver.look_up(name, version, flags))
            for function in routes:
                before = driver.crossed
                assert invoke(function, *arguments) == 0
                assert driver.last_call(len(sent)) == (form, sent)
                added = tuple(now - then for now, then in zip(driver.crossed, before, strict=True))
                assert added == ((1, 24, 0, 0) if direction == "up" else (0, 0, 1, 24))


@emulated()
def test_every_copy_is_counted_by_symbol_and_by_lookup(driver):
    check_every_copy(driver)


@emulated(profile="none")
def test_none_counts_the_same_and_never_waits(driver):
    driver.keep_busy(driver.stream, 600)
    check_every_copy(driver)
    assert driver.variable("waits").value == 0


@emulated()
def test_a_per_thread_form_waits_for_the_per_thread_stream(driver):
    driver.cuMemcpyDtoHAsync_v2(driver.pinned, driver.device, 8, 0)
    assert driver.variable("per_thread_waits").value == 0
    driver.cuMemcpyDtoHAsync_v2_ptsz(driver.pinned, driver.device, 8, 0)
    assert driver.variable("per_thread_waits").value > 0


@emulated()
def test_every_launch_is_counted(driver):
    function = words(8, 0)
    shape = (function, 1, 2, 3, 4, 5, 6, 7, driver.stream, 9)
    for name, arguments in [
        ("cuLaunchKernel", (*shape, 0)),
        ("cuLaunchCooperativeKernel", shape),
        ("cuLaunchKernelEx", (words(0, 0, 0, 0, driver.stream, 0, 0), function, 9, 0)),
    ]:
        sent = [item if isinstance(item, int) else ctypes.addressof(item) for item in arguments]
        for flags, form in ((0, name), (PER_THREAD, f"{name}_ptsz")):
            for route in (driver.library[form], driver.look_up(name, 13000, flags)):
                assert invoke(route, *arguments) == 0
                assert driver.last_call(len(sent)) == (form, sent)
    assert driver.ledger.kernel_launches == 12


@emulated()
def test_a_form_from_the_future_is_left_alone(driver):
    invoke(driver.look_up("cuMemcpy3DBatchAsync", 99000), 1, 2, 3, 4)
    assert driver.last_call(4) == ("cuMemcpy3DBatchAsync_v9", [1, 2, 3, 4])
    invoke(driver.look_up("cuMemcpyHtoD", 99000), driver.device, driver.pinned, 8)
    assert driver.crossed == (1, 8, 0, 0)


@needs_headers
@emulated()
def test_every_version_in_nvidias_header_has_a_hook_of_its_own(driver):
    families = r"cuMemcpy(?!\w*(?:AtoA|AtoD|DtoA|WithAttr))\w*?|cuLaunchKernel\w*?|cuCtxCreate"
    pattern = rf"\*PFN_({families}|cuGraphLaunch)_v(\d+)(_pt..)?\)"
    declared = re.findall(pattern, (cuda_headers() / "cudaTypedefs.h").read_text())
    declared = [form for form in declared if 3020 <= int(form[1]) <= 13000]
    assert len(declared) > 50
    real = ctypes.CDLL("libreal-cuda.so")
    hooks = set()
    for name, version, suffix in declared:
        flags, unhooked = PER_THREAD if suffix else 0, words(0)
        invoke(real.cuGetProcAddress, name.encode(), unhooked, int(version), flags)
        hook = ctypes.cast(driver.look_up(name, int(version), flags), ctypes.c_void_p).value
        assert hook not in (None, unhooked[0], *hooks)
        hooks.add(hook)


@needs_headers
def test_our_declarations_match_nvidias_header():
    check = Path(__file__).with_name("abi_check.c")
    includes = [f"-I{cuda_headers()}", f"-I{SOURCES}"]
    result = subprocess.run([*COMPILER, "-fsyntax-only", *includes, check], capture_output=True)
    assert result.returncode == 0, result.stderr.decode()
