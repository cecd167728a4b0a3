import ctypes

from tests.bridge.emulator.driver import MB, seconds, words
from tests.bridge.emulator.harness import emulated


def function(parameter_bytes, is_kernel=False):
    return words(parameter_bytes, is_kernel)


@emulated(kernel_launch_extra_us=10_000, graph_launch_extra_us=30_000)
def test_launches_cost_more_and_stay_asynchronous(driver):
    graph = driver.capture(
        lambda: driver.cuMemcpyDtoDAsync_v2(*[driver.device] * 2, 8, driver.stream)
    )
    executable = driver.new("cuGraphInstantiateWithFlags", graph, 0)
    driver.keep_busy(driver.stream, 600)
    assert seconds(driver.launch, function(64)) >= 0.01
    assert seconds(driver.cuGraphLaunch, executable, driver.stream) >= 0.03
    assert (driver.ledger.kernel_launches, driver.ledger.graph_launches) == (1, 1)
    assert driver.crossed == (0, 0, 0, 0)


@emulated(toll_us=10_000)
def test_oversized_parameters_are_an_upload(driver):
    usual, large, kernel = function(4096), function(5096), function(6096, is_kernel=True)
    driver.keep_busy(driver.stream, 600)
    driver.launch(usual)
    assert driver.crossed == (0, 0, 0, 0)
    assert seconds(driver.launch, large) >= 0.01
    driver.launch(kernel)
    assert driver.crossed == (2, 3000, 0, 0)

    size = words(4100)
    driver.launch(usual, extra=words(1, driver.pageable, 2, ctypes.addressof(size), 0))
    node = words(0, 0, 0, 0, 0, 0, 0, ctypes.addressof(kernel), 0)
    driver.cuGraphExecKernelNodeSetParams_v2(1, 2, node)
    assert driver.crossed == (4, 5004, 0, 0)


@emulated()
def test_a_function_is_asked_about_once_until_an_unload(driver):
    functions = [function(64) for _ in range(300)]
    for one in functions:
        driver.launch(one)
    queries = driver.variable("parameter_queries").value
    for one in functions:
        driver.launch(one)
    assert driver.variable("parameter_queries").value == queries

    driver.cuModuleUnload(1)
    functions[0][0] = 8192
    driver.launch(functions[0])
    assert driver.crossed == (1, 4096, 0, 0)


@emulated(toll_us=10_000, h2d_gbps=1)
def test_captured_copies_cross_at_each_replay(driver):
    graph = driver.capture(lambda: (driver.upload(20 * MB), driver.upload(8), driver.download(4)))
    executable = driver.new("cuGraphInstantiateWithFlags", graph, 0)
    assert driver.crossed == (0, 0, 0, 0)
    for replays in (1, 2):
        driver.keep_busy(driver.stream, 0.02)
        assert seconds(driver.cuGraphLaunch, executable, driver.stream) >= 0.05
        assert not driver.is_busy(driver.stream)
        assert driver.crossed == (2 * replays, (20 * MB + 8) * replays, replays, 4 * replays)


@emulated()
def test_an_updated_or_destroyed_graph_is_charged_as_it_now_is(driver):
    executable = driver.new(
        "cuGraphInstantiateWithParams", driver.capture(lambda: driver.upload(8)), 0
    )
    driver.cuGraphExecUpdate_v2(executable, driver.capture(lambda: driver.upload(100)), 0)
    driver.cuGraphLaunch_ptsz(executable, driver.stream)
    driver.cuGraphExecDestroy(executable)
    driver.cuGraphLaunch(executable, driver.stream)
    assert driver.crossed == (1, 100, 0, 0)


@emulated()
def test_a_copy_does_not_spoil_a_capture_on_another_stream(driver):
    other = driver.new("cuStreamCreate", 1)
    driver.capture(lambda: driver.download(8, other))
    assert driver.crossed == (0, 0, 1, 8)
