"""vLLM's own processing of logprobs, with our cache of tokens' texts and without it."""

import inspect
import random
from collections import Counter

import numpy as np
import pytest

from tests.conftest import has_gpu
from tests.servers import MODEL
from vllm_cc.engine.streaming import seams, token_texts

pytestmark = pytest.mark.skipif(has_gpu(), reason="puts this process on the CPU preview")
# Its rare characters take several tokens each, whose texts depend on the tokens before.
TEXT = "Grüße 🦩 from the 龘 sea, 🦩 and the sea"
CANDIDATES = 3


@pytest.fixture(scope="module")
def tokenizers(vllm_loaded):
    """One of bytes, and one that marks spaces. The same ids mean other things in each."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    pieces = ["▁" + word for word in dict.fromkeys(TEXT.split())]
    marking = Tokenizer(models.WordLevel({piece: n for n, piece in enumerate(pieces)}))
    marking.pre_tokenizer, marking.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return AutoTokenizer.from_pretrained(MODEL), PreTrainedTokenizerFast(tokenizer_object=marking)


def logprobs_of(tokenizer, seed):
    from vllm.v1.engine import EngineCoreOutput
    from vllm.v1.engine.logprobs import LogprobsProcessor
    from vllm.v1.outputs import LogprobsLists

    rng, tokens = random.Random(seed), tokenizer.encode(TEXT)
    pool = sorted({*tokens, *range(5)})
    processor = LogprobsProcessor(tokenizer, [], None, 0.0, CANDIDATES, None)
    while tokens:
        # A step with drafts brings several tokens.
        step, tokens = tokens[: (count := rng.randint(1, 3))], tokens[count:]
        ids = np.array([[token, *rng.sample(pool, CANDIDATES)] for token in step])
        rows = LogprobsLists(ids, np.full(ids.shape, -1.0), np.ones(len(step), int))
        processor.update_from_output(EngineCoreOutput("a", step, new_logprobs=rows))
    return processor.logprobs


def test_the_texts_are_stocks_and_a_known_token_is_not_decoded_again(tokenizers, monkeypatch):
    seam, decoded = seams.TOKEN_TEXTS, Counter()
    stock = inspect.unwrap(seam.get())

    def counting(tokenizer, token_ids):
        decoded.update((tokenizer, each) for each in set(token_ids))
        return stock(tokenizer, token_ids)

    monkeypatch.setattr(seam.owner, seam.name, stock)
    cases = [(tokenizer, seed) for seed in range(20) for tokenizer in tokenizers]
    expected = [logprobs_of(*case) for case in cases]
    texts = {each.decoded_token for rows in expected for row in rows for each in row.values()}
    assert {"", "ü", " 🦩", " sea"} <= texts

    monkeypatch.setattr(seam.owner, seam.name, counting)
    token_texts.install.__wrapped__()
    assert [logprobs_of(*case) for case in cases] == expected
    assert set(decoded.values()) == {1}
