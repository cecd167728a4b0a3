import ctypes
import os
import threading
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.bridge.emulator.harness import emulated
from vllm_cc.bridge.emulator.ledger import MAX_THREADS, Crossings, create_ledger, read_ledger
from vllm_cc.errors import CcError

SET_THREAD_NAME = 15


@emulated(toll_us=0)
def test_threads_are_named_and_none_is_lost_past_the_limit(driver):
    def drain():
        ctypes.CDLL(None).prctl(SET_THREAD_NAME, b"drain")
        driver.download(8)

    for _ in range(MAX_THREADS + 5):
        thread = threading.Thread(target=drain)
        thread.start()
        thread.join()
    others, first, *_ = driver.ledger.threads
    assert (first.pid, first.name, first.downloads.count) == (os.getpid(), "drain", 1)
    assert first.tid != first.pid
    assert (others.name, others.downloads.count) == ("other threads", 5)
    assert driver.ledger.downloads.count == MAX_THREADS + 5


def test_a_new_ledger_is_empty_and_replaces_only_a_ledger(tmp_path):
    for _ in range(2):
        create_ledger(tmp_path / "new" / "ledger")
    assert read_ledger(tmp_path / "new" / "ledger").uploads == Crossings(0, 0, 0)
    (tmp_path / "notes").write_text("precious")
    with pytest.raises(CcError, match="not a ledger"):
        create_ledger(tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == "precious"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "not a ledger"),
        (lambda content: b"x" * 500, "not a ledger"),
        (lambda content: content[:200], "cut short"),
        (lambda content: content[:8] + b"\x09" + content[9:], "format version 9"),
    ],
)
def test_a_damaged_ledger_is_named(tmp_path, damage, message):
    create_ledger(path := tmp_path / "ledger")
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(CcError, match=message):
        read_ledger(path)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.integers(0, 500), st.binary(max_size=64))
def test_any_damage_gives_a_ledger_or_a_clear_error(tmp_path_factory, offset, noise):
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.unlink(missing_ok=True)
    create_ledger(path, max_threads=3)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(noise)
    with suppress(CcError):
        ledger = read_ledger(path)
        assert ledger.uploads.bytes == sum(thread.uploads.bytes for thread in ledger.threads)
