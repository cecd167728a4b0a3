"""A real server whose KV cache holds one prompt at a time, so that the next evicts it."""

import os
import threading
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from tests.conftest import has_gpu
from tests.engine.offloading import PREFIX, Offloading, new_prompt, wait_for
from tests.servers import importing_from, serving
from vllm_cc.harness.server import total

BLOCK = 32
SETUPS = {
    "plain": ("tiny", 7, []),
    "hybrid": ("tiny-windowed", 12, ["--max-num-batched-tokens", "64"]),
    "two ranks": ("tiny", 7, ["-tp", "2"]),
    "uneven stages": ("tiny", 7, ["-pp", "2"]),
    "chunks": ("tiny", 7, ["--kv-transfer-config.kv_connector_extra_config.blocks_per_chunk", "2"]),
}


@pytest.fixture(
    scope="module",
    params=["plain", *(pytest.param(name, marks=pytest.mark.slow) for name in list(SETUPS)[1:])],
)
def running(request, seeded_model, tmp_path_factory):
    shape, blocks, flags = SETUPS[request.param]
    if has_gpu() and {"-tp", "-pp"} & set(flags):
        pytest.skip("needs the CPU preview, or two GPUs")
    folder = tmp_path_factory.mktemp("offload")
    (orders := folder / "orders").write_text("")
    flags = [*flags, "--cc-mode", "on", "--kv-offloading-size", "0.125", "--max-model-len", "160"]
    flags += ["--block-size", str(BLOCK), "--num-gpu-blocks-override", str(blocks)]
    flags += ["--kv-cache-memory-bytes", str(64 << 20), "--gpu-memory-utilization", "0.01"]
    flags += ["--worker-extension-cls", "tests.engine.kv_faults.Faults"]
    environ = {"KV_FAULT": str(orders)} | importing_from(Path(__file__).parents[2])
    environ |= {"VLLM_PP_LAYER_PARTITION": "1,3"} if "-pp" in flags else {}
    if has_gpu():
        flags += ["--max-num-seqs", "8"]
        environ |= {"VLLM_CC_CPU": "0", "VLLM_BATCH_INVARIANT": "1"}
    with serving(folder, *flags, model=seeded_model(shape), **environ) as server:
        yield Offloading(server, orders)


@pytest.fixture
def engine(running):
    yield running
    running.orders.write_text("")
    if running.server.process.poll() is None:
        wait_for(running.holds_no_block)


def test_a_restore_gives_the_tokens_and_logprobs_of_a_cache_hit(engine):
    at_first = engine.counts()
    prompt, on_a_hit = engine.stored_and_evicted()
    before = engine.counts()
    assert engine.ask(prompt) == on_a_hit
    moved = engine.changes_since(before)
    assert 0 < moved["restored"] <= before["stored"] - at_first["stored"]
    hits = total(engine.server.metrics(), "vllm:external_prefix_cache_hits_total")
    assert hits == PREFIX


@pytest.fixture
def at_first_sight(request):
    """Of a new prompt, only a sliding window is stored."""
    has_windows = request.node.callspec.params["running"] == "hybrid"
    return {"skipped", "stored"} if has_windows else {"skipped"}


def test_a_chat_that_grew_on_the_gpu_is_restored_up_to_its_last_turn_but_one(engine):
    def hits():
        return total(engine.server.metrics(), "vllm:external_prefix_cache_hits_total")

    chat, before = new_prompt(), hits()
    for turn in (2, 4):
        on_the_gpu = engine.ask(chat[: turn * BLOCK + 1])
    engine.evict()
    assert_same_but_for_rounding(engine.ask(chat), on_the_gpu)
    assert hits() - before == 2 * BLOCK


def test_the_first_reuse_is_a_miss_and_the_second_a_hit(engine, at_first_sight):
    prompt, before = new_prompt(), engine.counts()
    engine.ask(prompt)
    engine.evict()
    assert engine.changes_since(before).keys() == at_first_sight
    for expected in ({"skipped", "stored"}, {"skipped", "stored", "restored"}):
        engine.ask(prompt)
        engine.evict()
        assert engine.changes_since(before).keys() == expected


def test_salts_share_neither_counts_nor_blocks(engine, at_first_sight):
    prompt, before = new_prompt(), engine.counts()
    for salt in ("one", "two"):
        engine.ask(prompt, salt)
    assert engine.changes_since(before).keys() == at_first_sight
    engine.ask(prompt, "one")
    engine.evict()
    engine.ask(prompt, "three")
    assert engine.changes_since(before).keys() == {"skipped", "stored"}


def assert_same_but_for_rounding(recomputed, on_a_hit):
    assert recomputed[0] == on_a_hit[0] and recomputed[1] == pytest.approx(on_a_hit[1], abs=1e-3)


def test_a_failed_restore_is_recomputed(engine):
    prompt, on_a_hit = engine.stored_and_evicted()
    before = engine.counts()
    engine.orders.write_text("fail restore")
    assert_same_but_for_rounding(engine.ask(prompt), on_a_hit)
    assert engine.changes_since(before).keys() == {"failed"}
    engine.orders.write_text("")
    engine.evict()
    assert engine.ask(prompt) == on_a_hit


def test_a_failed_store_is_never_restored(engine):
    before = engine.counts()
    engine.orders.write_text("fail store")
    prompt, on_a_hit = engine.stored_and_evicted()
    engine.orders.write_text("")
    assert_same_but_for_rounding(engine.ask(prompt), on_a_hit)
    moved = engine.changes_since(before)
    assert "failed" in moved and "restored" not in moved


@pytest.mark.parametrize("writer", ["zeroes", "states"])
def test_a_block_is_stored_before_its_next_owner_writes_it(engine, writer, request):
    (mark := engine.orders.with_suffix(f".{writer}")).touch()
    request.addfinalizer(mark.unlink)
    engine.ask(prompt := new_prompt())
    wait_for(engine.holds_no_block)  # A sliding window is stored at once.
    engine.orders.write_text("hold store")
    on_a_hit = engine.ask(prompt)
    threading.Timer(1.5, engine.orders.write_text, [""]).start()
    engine.evict()
    before = engine.counts()
    assert engine.ask(prompt) == on_a_hit
    assert "restored" in engine.changes_since(before)


def test_an_abort_during_a_restore_harms_nobody(engine):
    prompt, on_a_hit = engine.stored_and_evicted()
    engine.start_a_held_restore(prompt).close()
    wait_for(lambda: not total(engine.server.metrics(), "vllm:num_requests_waiting"))
    engine.orders.write_text("")
    engine.evict()
    assert engine.ask(prompt) == on_a_hit


def test_an_engine_that_only_awaits_a_restore_idles_and_still_takes_requests(engine):
    prompt, _ = engine.stored_and_evicted()
    (idle := engine.orders.with_suffix(".idle")).unlink(missing_ok=True)
    with closing(engine.start_a_held_restore(prompt)):
        wait_for(idle.exists)
        tokens, _ = engine.ask(new_prompt(4))
    assert len(tokens) == 3


def test_no_file_holds_the_pool_and_sigterm_during_a_restore_ends_all(engine):
    prompt, _ = engine.stored_and_evicted()
    family = psutil.Process(engine.server.process.pid).children(recursive=True)
    assert not [
        m.path for p in family for m in p.memory_maps() if "offload" in os.path.basename(m.path)
    ]
    connection = engine.start_a_held_restore(prompt)
    engine.server.process.terminate()
    assert engine.server.process.wait(120) == 0
    connection.close()
    assert psutil.wait_procs(family, timeout=30)[1] == []
    assert not engine.server.was_killed()
