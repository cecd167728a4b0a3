"""A pretend language model, with the rounding noise of a real one and faults to plant."""

import zlib
from dataclasses import dataclass

import numpy as np

from vllm_cc.verify.answers import Answer
from vllm_cc.verify.questions import TOP_LOGPROBS, Subject, write_questions

VOCABULARY = 64
SUBJECT = Subject(["base"], False, 256, list(range(VOCABULARY)) * 2, [1], [[5, 9, 7, 3]])
QUESTIONS = write_questions(SUBJECT, 96, 16)


def seeded(*parts):
    return np.random.default_rng(zlib.crc32(repr(parts).encode()))


@dataclass
class Model:
    noise: float = 0.0
    fault: str | None = None
    reads: bool = True

    def answers(self, rounding_seed, questions=QUESTIONS):
        rng = seeded(rounding_seed)
        return [self.answer(question.body, rng) for question in questions]

    def answer(self, body, rng):
        context, tokens, tops = list(body["prompt"]), [], []
        draws = seeded(body.get("seed"), self.fault == "wrong seed")
        for _ in range(body["max_tokens"]):
            logits = self.logits(context + tokens) + rng.normal(0, self.noise, VOCABULARY)
            logprobs = logits - np.logaddexp.reduce(logits)
            tops.append({int(t): float(logprobs[t]) for t in np.argsort(-logits)[:TOP_LOGPROBS]})
            if self.fault != "no penalty":
                seen = list(set(context + tokens))
                logits[seen] /= body["repetition_penalty"]
                logits[list(set(tokens))] -= body.get("presence_penalty", 0)
            if body["temperature"]:
                logits = logits / body["temperature"] + draws.gumbel(size=VOCABULARY)
            wrong = self.fault == "torn plain download" and not body["logprobs"]
            tokens.append(int(logits.argmin() if wrong else logits.argmax()))
        return Answer(tokens, tops if body["logprobs"] else [])

    def logits(self, context):
        if self.fault == "blind":
            context = []
        elif self.fault == "stale input" and len(context) % 29 == 0:
            context = context[:-1]
        logits = seeded(context).normal(0, 0 if self.fault == "flat" else 3, VOCABULARY)
        if self.reads and len(context) > 8 and context[-4:] == context[-8:-4]:
            logits[context[-4]] += 20 * (self.fault != "flat")
        return logits
