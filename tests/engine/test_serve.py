"""A real `vllm serve --cc-aware`, with real weights, against the `openai` client."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.servers import MODEL
from vllm_cc.harness.server import total

QUESTIONS = ["What is the capital of France?", "Count to ten.", "Name three colours of the sea."]
NEW_TOKENS = 12


@pytest.fixture(scope="module")
def client(served):
    return openai.OpenAI(base_url=served.url + "/v1", api_key=served.api_key, max_retries=0)


@pytest.fixture(scope="module")
def reference():
    """Transformers' greedy reply to each question, as tokens and as text."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    replies = {}
    for question in QUESTIONS:
        prompt = tokenizer.apply_chat_template(
            chat(question), add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        output = model.generate(**prompt, max_new_tokens=NEW_TOKENS, do_sample=False)
        tokens = output[0, prompt["input_ids"].shape[1] :].tolist()
        replies[question] = tokens, tokenizer.decode(tokens, skip_special_tokens=True)
    return replies


def chat(question):
    return [{"role": "user", "content": question}]


def ask(client, question, **options):
    return client.chat.completions.create(
        model=MODEL,
        messages=chat(question),
        temperature=0,
        max_tokens=NEW_TOKENS,
        extra_body={"return_token_ids": True},
        **options,
    )


def crossings_during(served, work):
    before = served.metrics()
    work()
    after = served.metrics()
    return lambda name, **labels: total(after, name, **labels) - total(before, name, **labels)


def test_greedy_tokens_equal_transformers(client, reference):
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda question: ask(client, question), QUESTIONS))
    for question, reply in zip(QUESTIONS, replies, strict=True):
        [choice] = reply.choices
        assert (choice.token_ids, choice.message.content) == reference[question]


def test_a_streamed_reply_is_the_same(client, reference):
    chunks = [chunk.choices[0] for chunk in ask(client, QUESTIONS[1], stream=True)]
    tokens = [token for chunk in chunks for token in getattr(chunk, "token_ids", None) or []]
    text = "".join(chunk.delta.content or "" for chunk in chunks)
    assert (tokens, text) == reference[QUESTIONS[1]]


def test_the_logprobs_spell_the_reply_each_time(client, reference):
    for _ in range(2):
        [choice] = ask(client, QUESTIONS[1], logprobs=True, top_logprobs=3).choices
        best = [each.top_logprobs[0].token for each in choice.logprobs.content]
        assert "".join(best).removesuffix("<|im_end|>") == reference[QUESTIONS[1]][1]


def test_a_busy_step_crosses_at_most_once_each_way(served, client):
    def send(number):
        options = {"seed": number, "logprobs": 2, "extra_body": {"ignore_eos": True}}
        client.completions.create(
            model=MODEL, prompt=f"{number},", max_tokens=2 + number, **options
        )

    with ThreadPoolExecutor(3) as pool:
        moved = crossings_during(served, lambda: list(pool.map(send, range(6))))
    steps = moved("vllm_cc:steps_total")
    assert moved("vllm_cc:crossings_total", direction="download") == steps
    assert 0 < moved("vllm_cc:crossings_total", direction="upload") <= steps
    for direction in ("upload", "download"):
        assert moved("vllm_cc:crossing_bytes_total", direction=direction) > 0
        assert moved("vllm_cc:blocked_seconds_total", direction=direction) > 0


def test_steady_decode_uploads_nothing(served, client):
    options = {
        "model": MODEL,
        "prompt": "Once",
        "max_tokens": 10,
        "extra_body": {"ignore_eos": True},
    }
    moved = crossings_during(served, lambda: client.completions.create(**options))
    assert moved("vllm_cc:steps_total") >= 10
    assert moved("vllm_cc:crossings_total", direction="upload") == 1
    assert moved("vllm_cc:skipped_uploads_total") >= 9 * 3


def test_the_plan_is_logged_once_and_shown_in_the_metrics(served):
    log = served.output()
    assert log.count("plan:") == 1
    for setting in ("v10c", "skip-unchanged", "scheduling", "VLLM_NO_USAGE_STATS", "upload route"):
        assert f"  {setting}  " in log
    [info] = [sample.labels for sample in served.metrics() if sample.name == "vllm_cc:info"]
    assert info["mode"] == "off" and "v10c" in info["switches"].split(",")


def test_prompts_stay_out_of_the_log(served, client):
    ask(client, "zebra-canary-4417")
    assert "zebra-canary" not in served.output()
