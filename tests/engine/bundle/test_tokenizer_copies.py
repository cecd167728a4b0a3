import copy
import threading

import pytest

from vllm_cc.engine.bundle import seams, tokenizer_copies

TEXT = "Every copy must tokenize this alike."


@pytest.fixture
def tokenizer(seeded_model, vllm_loaded):
    from vllm.tokenizers import get_tokenizer

    return get_tokenizer(str(seeded_model("tiny")))


def test_the_copies_are_made_after_the_launch_and_none_is_left_for_a_request(
    tokenizer, monkeypatch
):
    from vllm.tokenizers import hf

    expected, made, both_begun = tokenizer.encode(TEXT), [], threading.Barrier(2, timeout=60)

    class Copying:
        copy = staticmethod(copy.copy)

        @staticmethod
        def deepcopy(original):
            made.append(threading.current_thread())
            both_begun.wait()
            return copy.deepcopy(original)

    monkeypatch.setattr(hf, "copy", Copying)
    with seams.POOL_TOKENIZER.wrapped(tokenizer_copies._begin_empty):
        seams.POOL_TOKENIZER.get()(tokenizer, 2)
    assert isinstance(tokenizer, hf.ThreadSafeHFTokenizerMixin) and not made
    threads, launched = list(tokenizer_copies._waiting), []
    tokenizer_copies._fill(launched.append, "client")
    for thread in threads:
        thread.join()
    assert tokenizer.encode(TEXT) == expected
    assert set(made) == set(threads) and len(made) == 2 and launched == ["client"]
