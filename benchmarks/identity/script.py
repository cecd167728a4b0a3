"""The scripted workloads. A request arrives or aborts at a given step, so every run is alike."""

import functools
import random
from dataclasses import dataclass, field
from typing import Any

from benchmarks.shapes import SHAPES

VOCABULARY = SHAPES["tiny"]["vocab_size"]
MAX_MODEL_LEN = 288
_SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "n": {"type": "integer"}, "s": {"type": "string"}},
    "required": ["ok", "n", "s"],
}


@dataclass(frozen=True)
class Scenario:
    shape: str = "tiny"
    # Engine flags. {model} stands for the checkpoint.
    flags: tuple[str, ...] = ()
    sampled: bool = True
    # Speculation refuses some sampling options.
    rare_options: bool = True
    pooling: bool = False
    # Requests then carry one of this many LoRA adapters or images, or none.
    adapters: int = 0
    images: int = 0
    batch_invariant: bool = True
    # A second group of layers needs blocks of its own. With fewer, more requests are preempted.
    extra_blocks: int = 0
    # vLLM then chooses the graphs' sizes, and `wide-graphs` adds to them.
    default_graph_sizes: bool = False
    # Requests then come in waves, between which every step only decodes.
    steady: bool = False
    # Tensor-parallel ranks, which share the one GPU.
    ranks: int = 1
    # Data-parallel engines, which share the one GPU, their experts and the requests.
    engines: int = 1
    # vLLM then sizes the KV cache, as by default, and maps most of it only after its warm-up.
    default_cache: bool = False


_DRAFT = '{"method": "draft_model", "model": "{model}", "num_speculative_tokens": 3}'
_MTP = ("--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}')
_GDN = ("--gdn-prefill-backend", "triton")
_HYBRID = _MTP + _GDN
_TRITON = ("--attention-backend", "TRITON_ATTN")
# With more rows and drafts, vLLM's own graphs would hold every step.
_FEW_ROWS = ("--max-num-seqs", "8")
_ONE_IMAGE = ("--limit-mm-per-prompt", '{"image": 1, "video": 0}', "--skip-mm-profiling")
_steady = functools.partial(Scenario, steady=True, rare_options=False)
_wide = functools.partial(_steady, default_graph_sizes=True)
_tiled = functools.partial(_wide, sampled=False, batch_invariant=False)
SCENARIOS = {
    "steady": _steady(),
    "steady-speculative": _steady(flags=("--speculative-config", _DRAFT), extra_blocks=-56),
    "hybrid-moe": _steady("tiny-hybrid-moe", _HYBRID, extra_blocks=-40),
    "hybrid-moe-vision": _steady(
        "tiny-hybrid-moe-vision",
        _HYBRID + _ONE_IMAGE,
        extra_blocks=-40,
        images=40,
    ),
    "mla-moe": _steady("tiny-mla-moe", _MTP, extra_blocks=-56),
    "sinks-moe": _steady("tiny-sinks-moe", extra_blocks=10),
    "windowed-moe": _steady("tiny-windowed-moe", _TRITON, extra_blocks=10),
    "two-ranks": _steady("tiny-mla-moe", _MTP, extra_blocks=-56, ranks=2),
    "two-ranks-dense": _steady(extra_blocks=-56, ranks=2),
    "default-cache": _steady(default_cache=True),
    "default-cache-hybrid": _steady("tiny-hybrid-moe", _HYBRID, default_cache=True),
    "two-ranks-hybrid": _tiled("tiny-hybrid-moe", _HYBRID + _FEW_ROWS, ranks=2),
    "lockstep": _wide("tiny-moe", ("--enable-expert-parallel",), engines=2),
    "lockstep-mla": _wide("tiny-mla-moe", _MTP + _FEW_ROWS, extra_blocks=-56, engines=2),
    "lockstep-hybrid": _wide(
        "tiny-hybrid-moe",
        (*_HYBRID, *_FEW_ROWS, "--enable-expert-parallel"),
        extra_blocks=-72,
        engines=2,
    ),
    "wide-hybrid": _wide("tiny-hybrid-moe", _HYBRID + _FEW_ROWS, extra_blocks=-72),
    "wide-mla": _wide("tiny-mla-moe", _MTP + _FEW_ROWS, extra_blocks=-56),
    "wide-windowed": _wide("tiny-windowed-moe", _TRITON, extra_blocks=10),
    "tiled-hybrid": _tiled("tiny-hybrid-moe", _HYBRID + _FEW_ROWS),
    "tiled-mla": _tiled("tiny-mla-moe", _MTP + _FEW_ROWS),
    "hybrid-without-drafts": _wide("tiny-hybrid-moe", _GDN, sampled=False, extra_blocks=-72),
    "mixed": Scenario(),
    "offload": Scenario(flags=("--kv-offloading-size", "0.25")),
    "greedy": Scenario(sampled=False),
    # Batch invariance turns off FlashAttention's tile planning, so this one keeps it.
    "tiled": Scenario(sampled=False, batch_invariant=False),
    "windowed": Scenario(
        shape="tiny-windowed",
        extra_blocks=10,
        flags=(
            *("--scheduling-policy", "priority"),
            *("--logits-processors", "benchmarks.identity.processor:FavourFirstToken"),
        ),
    ),
    "speculative": Scenario(flags=("--speculative-config", _DRAFT), rare_options=False),
    "tiled-speculative": Scenario(
        flags=("--speculative-config", _DRAFT), sampled=False, batch_invariant=False
    ),
    "wide": Scenario(default_graph_sizes=True),
    "tiled-wide": Scenario(sampled=False, batch_invariant=False, default_graph_sizes=True),
    "wide-speculative": Scenario(
        flags=("--speculative-config", _DRAFT, *_FEW_ROWS),
        rare_options=False,
        default_graph_sizes=True,
    ),
    "lora": Scenario(flags=("--enable-lora", "--max-loras", "2"), sampled=False, adapters=2),
    "vision": Scenario(
        shape="tiny-vision",
        flags=_ONE_IMAGE,
        sampled=False,
        images=40,
    ),
    "pooling": Scenario(flags=("--runner", "pooling", "--convert", "embed"), pooling=True),
}


@dataclass(frozen=True)
class Request:
    name: str
    arrives: int
    prompt: list[int]
    options: dict[str, Any] = field(default_factory=dict)
    priority: int = 0
    aborts: int | None = None
    # Numbered from 1. 0 is none.
    adapter: int = 0
    image: int = 0


def write_script(scenario: Scenario, count: int, longest_reply: int) -> list[Request]:
    rng = random.Random(0)

    def tokens(length: int) -> list[int]:
        return [rng.randrange(20, VOCABULARY) for _ in range(length)]

    prefixes = [tokens(length) for length in (32, 64, 100)]
    requests, step = [], 0
    for number in range(count):
        # Bursts fill the batch and the cache. In the gaps, steps repeat and rows fall free.
        if scenario.steady:
            step += longest_reply // 2 * (number % 30 in (2, 7, 10))
        else:
            step += longest_reply if number % 60 == 59 else rng.choice([0, 0, 0, 1, 1, 2])
        shared = rng.choice(prefixes) if rng.random() < 0.4 else []
        # Repeated lengths put the same values into a row that another request has just left.
        length = rng.choice([16, 16, rng.randint(1, 120)])
        options = {"max_tokens": rng.randint(1, longest_reply), "temperature": 0.0, "logprobs": 2}
        if scenario.sampled:
            options |= _sampling_options(rng, scenario.rare_options)
        if scenario.steady and number % 5:
            # One request with a schema keeps its whole batch on the ordinary path.
            options.pop("structured_outputs", None)
        aborts = step + rng.randint(1, longest_reply) if rng.random() < 0.1 else None
        priority = rng.randrange(4) if "priority" in scenario.flags else 0
        extras = rng.randint(0, scenario.adapters), rng.choice([0, rng.randint(0, scenario.images)])
        prompt = shared + tokens(length)
        requests.append(Request(f"r{number}", step, prompt, options, priority, aborts, *extras))
    return requests


def _sampling_options(rng: random.Random, rare: bool) -> dict[str, Any]:
    seeded = {"temperature": rng.choice([0.5, 1.0, 1.4]), "seed": rng.randrange(1 << 40)}
    choices: list[tuple[float, dict[str, Any]]] = [
        (0.5, seeded),
        (0.15, {"top_k": rng.randint(2, 50)}),
        (0.1, {"top_p": rng.uniform(0.5, 0.95)}),
        (
            0.2,
            {"repetition_penalty": rng.uniform(0.2, 1.8), "presence_penalty": rng.uniform(-2, 2)},
        ),
        (0.1, {"frequency_penalty": rng.uniform(-2, 2)}),
        (0.4, {"logprobs": None}),
        (0.08, {"structured_outputs": {"json": _SCHEMA}}),
    ]
    if rare:
        choices += [
            (0.05, {"prompt_logprobs": 1}),
            (0.1, {"logit_bias": {rng.randrange(VOCABULARY): rng.uniform(4, 9) for _ in range(3)}}),
            (0.05, {"min_p": 0.05}),
        ]
    return {
        k: v for chance, options in choices if rng.random() < chance for k, v in options.items()
    }
