"""The replies that the benchmark replays: a small model's answers on two topics.

`python -m benchmarks.pacer.corpus` generates them again. A reply's topic is its prompt's.
"""

import gzip
import itertools
import json
import random
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

PATH = Path(__file__).with_name("replies.json.gz")
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 160
BATCH = 120

SUBJECTS = {
    "health": (
        "asthma, diabetes, migraine, depression, arthritis, insomnia, anemia, eczema, "
        "high blood pressure, kidney stones, pneumonia, hepatitis, epilepsy, back pain, gout, "
        "anxiety, skin cancer, acid reflux, shingles, thyroid disease"
    ),
    "programming": (
        "recursion, hash maps, SQL joins, unit tests, regular expressions, binary search, "
        "git branches, Python decorators, linked lists, memory leaks, REST APIs, threads, "
        "exceptions, sorting, pointers, JSON parsing, closures, caching, iterators, sockets"
    ),
}
# Both topics get the same questions, so that only the subject tells them apart.
QUESTIONS = (
    "What should I know about {}?",
    "Explain {} to a beginner.",
    "I am having trouble with {}. What can I do?",
    "What mistakes do people make with {}?",
    "Give me one tip about {}.",
    "Describe {} in two sentences.",
    "Where do I start with {}?",
    "Give me a short example about {}.",
    "Why should I care about {}?",
    "My friend asked me about {}. What do I say?",
)
SAMPLES_PER_PROMPT = 3


@dataclass(frozen=True)
class Reply:
    topic: str
    subject: str
    tokens: list[str]


def load() -> list[Reply]:
    return [Reply(**fields) for fields in json.loads(gzip.decompress(PATH.read_bytes()))]


def generate() -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    torch.set_num_threads(1)
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    prompts = SAMPLES_PER_PROMPT * [
        (topic, subject, question.format(subject))
        for topic, subjects in SUBJECTS.items()
        for subject, question in itertools.product(subjects.split(", "), QUESTIONS)
    ]
    random.Random(0).shuffle(prompts)
    replies = []
    for start in range(0, len(prompts), BATCH):
        batch = prompts[start : start + BATCH]
        answers = _answer(model, tokenizer, [prompt for _, _, prompt in batch])
        for (topic, subject, _), tokens in zip(batch, answers, strict=True):
            replies.append(asdict(Reply(topic, subject, tokens)))
        print(f"{len(replies)} of {len(prompts)} replies", flush=True)
    PATH.write_bytes(gzip.compress(json.dumps(replies).encode(), mtime=0))


def _answer(model: Any, tokenizer: Any, prompts: list[str]) -> list[list[str]]:
    chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    rows = model.generate(
        **inputs, max_new_tokens=MAX_TOKENS, do_sample=True, temperature=0.7, top_k=50
    )
    end = tokenizer.eos_token_id
    return [
        [tokenizer.decode([token]) for token in itertools.takewhile(lambda t: t != end, row)]
        for row in rows[:, inputs["input_ids"].shape[1] :].tolist()
    ]


if __name__ == "__main__":
    generate()
