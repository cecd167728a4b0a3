"""Notices answers that no working model gives. To agree with those would prove nothing."""

from collections.abc import Sequence

from vllm_cc.verify.answers import Answer, Answers
from vllm_cc.verify.comparison import distances, summarize
from vllm_cc.verify.questions import GREEDY, POOLED, REFRAIN, Question

_FLAT_SPREAD = 1e-3
_WILD_LOGPROB_GAP, _WILD_VECTOR_GAP = 2.0, 0.2


def signs_of_junk(questions: Sequence[Question], passes: Sequence[Answers]) -> list[str]:
    answered = [
        (question, answer)
        for answers in passes
        for question, answer in zip(questions, answers, strict=True)
        if answer is not None
    ]
    if not all(answer.is_finite for _, answer in answered):
        return ["its answers hold a NaN or an infinity"]
    pooled = questions[0].kind == POOLED
    plain = [answer for question, answer in answered if question.kind in (GREEDY, POOLED)]
    refrains = [(q.expected, answer.tokens) for q, answer in answered if q.kind == REFRAIN]
    noise = [d for again in passes[1:] for d in distances(questions, passes[0], again)]
    wild = _WILD_VECTOR_GAP if pooled else _WILD_LOGPROB_GAP
    signs = {
        "it gives every prompt the same answer": _all_alike(plain),
        "it finds every token equally likely": not pooled and all(map(_is_flat, plain)),
        "it can't go on with a phrase that it has just read several times": bool(refrains)
        and not any(_follows(*pair) for pair in refrains),
        "it answers the same question quite differently each time": summarize(noise)["median_gap"]
        > wild,
    }
    return [sign for sign, shows in signs.items() if shows]


def _all_alike(answers: list[Answer]) -> bool:
    first = answers[0]
    return all((a.logprobs[:1], a.vector) == (first.logprobs[:1], first.vector) for a in answers)


def _is_flat(answer: Answer) -> bool:
    return all(max(top.values()) - min(top.values()) < _FLAT_SPREAD for top in answer.logprobs)


def _follows(expected: list[int], tokens: list[int]) -> bool:
    return 2 * sum(a == b for a, b in zip(expected, tokens, strict=False)) > len(expected)
