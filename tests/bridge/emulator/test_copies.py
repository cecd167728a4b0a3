"""What a copy waits for. Times are only ever lower bounds, so a slow machine cannot fail them."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.bridge.emulator.driver import MB, seconds, words
from tests.bridge.emulator.harness import emulated


@emulated(toll_us=20_000, h2d_gbps=1, d2h_gbps=0.5)
def test_a_copy_pays_the_toll_and_its_bytes(driver):
    assert seconds(driver.upload, 1) >= 0.02
    assert seconds(driver.upload, 30 * MB) >= 0.05
    assert seconds(driver.download, 30 * MB) >= 0.08
    assert driver.ledger.uploads.blocked_s >= 0.07
    assert driver.ledger.downloads.blocked_s >= 0.08


@emulated(toll_us=20_000)
def test_the_toll_follows_the_wait_for_the_stream(driver):
    def behind_work(copy):
        driver.keep_busy(driver.stream, 0.05)
        copy()

    assert seconds(behind_work, lambda: driver.upload(8)) >= 0.07
    assert seconds(behind_work, lambda: driver.download(8)) >= 0.07
    assert seconds(behind_work, lambda: driver.upload(65537, driver.pageable)) >= 0.07


@emulated(toll_us=20_000)
def test_small_pageable_uploads_and_local_copies_do_not_wait(driver):
    driver.keep_busy(driver.stream, 600)
    assert seconds(driver.upload, 65536, driver.pageable) >= 0.02
    driver.cuMemcpyDtoDAsync_v2(driver.device, driver.device + MB, MB, driver.stream)
    driver.cuMemcpyAsync(driver.device, driver.device + MB, MB, driver.stream)
    driver.cuMemcpyAsync(driver.pinned, driver.pageable, 8, driver.stream)
    assert driver.is_busy(driver.stream)
    assert driver.crossed == (1, 65536, 0, 0)


@emulated(profile="harsh")
def test_harsh_blocks_pageable_uploads_and_charges_each_piece(driver):
    driver.keep_busy(driver.stream, 0.1)
    driver.upload(8, driver.pageable)
    assert not driver.is_busy(driver.stream)
    batch = words(*[driver.pinned] * 100), words(*[driver.device] * 100), words(*[8] * 100), 100
    assert seconds(driver.cuMemcpyBatchAsync_v2, *batch, 0, 0, 0, driver.stream) >= 100 * 330e-6
    assert driver.crossed == (1, 8, 100, 800)


@emulated()
def test_waiting_for_a_stream_leaves_the_channel_free(driver):
    driver.keep_busy(driver.stream, 60)
    waiter = threading.Thread(target=driver.download, args=(8,))
    waiter.start()
    while not driver.variable("waits").value:
        time.sleep(0.001)
    driver.upload(8, stream=driver.new("cuStreamCreate", 1))
    assert waiter.is_alive()
    driver.keep_busy(driver.stream, 0)
    waiter.join()


@emulated(toll_us=10_000)
def test_streams_of_one_context_take_turns(driver):
    streams = [driver.new("cuStreamCreate", 1) for _ in range(4)] * 4
    with ThreadPoolExecutor(4) as pool:
        elapsed = seconds(lambda: list(pool.map(lambda one: driver.download(8, one), streams)))
    assert elapsed >= 16 * 0.01
    assert driver.ledger.downloads.count == 16


@emulated()
def test_a_failed_or_empty_copy_is_not_counted_and_frees_the_channel(driver):
    driver.variable("next_result").value = 700
    assert driver.status("cuMemcpyHtoD_v2", driver.device, driver.pinned, 8) == 700
    driver.upload(0)
    driver.cuMemcpy2D_v2(None)
    driver.upload(8)
    assert driver.crossed == (1, 8, 0, 0)


@emulated(batch_pays_per_piece=True, toll_us=0)
def test_random_batches_are_counted_exactly(driver):
    generator = random.Random(7)
    devices = [driver.new("cuMemAlloc_v2", 4096) for _ in range(3)]
    places = [*devices, driver.new("cuMemHostAlloc", 4096, 0), driver.pinned, driver.pageable]
    expected = [0, 0, 0, 0]
    for _ in range(200):
        pieces = [
            (generator.choice(places), generator.choice(places), generator.randrange(50))
            for _ in range(generator.randrange(1, 12))
        ]
        for target, source, size in pieces:
            if size and (target in devices) != (source in devices):
                column = 0 if target in devices else 2
                expected[column] += 1
                expected[column + 1] += size
        columns = [words(*column) for column in zip(*pieces, strict=True)]
        driver.cuMemcpyBatchAsync_v2(*columns, len(pieces), 0, 0, 0, driver.stream)
        assert driver.crossed == tuple(expected)
