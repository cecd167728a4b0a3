"""How each shape is served, and how much of the GPU that takes."""

import json
from collections.abc import Collection
from typing import NamedTuple

from benchmarks.production.cases import CROWD, MANY, POISSON, STEADY, TRAFFIC, Case
from vllm_cc.harness.client import SERVED_NAME

PRODUCTION = ("hybrid-moe", "mla-moe", "sinks-moe", "windowed-moe")
DENSE = "8b"
_EVERYWHERE = (
    f"--served-model-name {SERVED_NAME} --load-format dummy --max-model-len 4608 "
    "--gpu-memory-utilization 0.02"
)
# A context, graphs and activations, as seen on an H200. Long prompts need more activations.
_STEADY_OVERHEAD_GIB, _TRAFFIC_OVERHEAD_GIB = 4.5, 7


class Deployment(NamedTuple):
    weights_gib: float
    # The KV cache for up to 32 requests, for 64 of chat-like traffic, and for 512 if it is to run.
    cache_gib: tuple[float, ...]
    flags: str = ""
    drafts: int = 0
    # Dummy weights never agree with their drafts, so the tokens that a step makes are set.
    accepted: float = 1
    # Traffic's lengths are divided by this, for the CPU preview.
    shorter: int = 1
    # vLLM refuses a hybrid whose cache has fewer blocks than --max-num-seqs.
    has_few_blocks: bool = False

    @property
    def cases(self) -> list[Case]:
        return [case for case in (*STEADY, *TRAFFIC) if _tier(case) < len(self.cache_gib)]

    def server_gib(self, cases: Collection[Case]) -> float:
        overhead = _STEADY_OVERHEAD_GIB if set(cases) <= set(STEADY) else _TRAFFIC_OVERHEAD_GIB
        return self.weights_gib + self._cache_for(cases) + overhead

    def serve_flags(self, cases: Collection[Case]) -> list[str]:
        # With fewer, vLLM's graphs would end below the 512 tokens that they have by default.
        most = (
            CROWD.requests if CROWD in cases else 128 if self.drafts or self.has_few_blocks else 256
        )
        flags = [*_EVERYWHERE.split(), *self.flags.split(), "--max-num-seqs", str(most)]
        flags += ["--kv-cache-memory-bytes", str(int(self._cache_for(cases) * 2**30))]
        mtp = {
            "method": "mtp",
            "num_speculative_tokens": self.drafts,
            "rejection_sample_method": "synthetic",
            "synthetic_acceptance_length": self.accepted,
        }
        return flags + (["--speculative-config", json.dumps(mtp)] if self.drafts else [])

    def _cache_for(self, cases: Collection[Case]) -> float:
        return self.cache_gib[max(map(_tier, cases))]


def _tier(case: Case) -> int:
    return {MANY: 1, POISSON: 1, CROWD: 2}.get(case, 0)


_GDN = "--gdn-prefill-backend triton"
_TEXT_MOSTLY = '--limit-mm-per-prompt {"image":1,"video":0} --skip-mm-profiling'
# In simulated runs, 64 requests held at most 51,000 tokens, and 512 held 320,000.
DEPLOYMENTS = {
    "hybrid-moe": Deployment(7, (8, 13.5), _GDN, drafts=3, accepted=2.8),
    "mla-moe": Deployment(10, (1.5, 3), drafts=1, accepted=1.8),
    "sinks-moe": Deployment(10.6, (1.5, 2)),
    "windowed-moe": Deployment(8.6, (5, 9.5), "--attention-backend TRITON_ATTN"),
    "hybrid-moe-vision": Deployment(8, (8, 13.5), f"{_GDN} {_TEXT_MOSTLY}", drafts=3, accepted=2.8),
    "8b": Deployment(13.8, (3, 6.5, 40)),
    "27b": Deployment(
        27.5, (8, 16), f"{_GDN} --language-model-only --quantization fp8", has_few_blocks=True
    ),
    "3b": Deployment(5.6, (1, 2, 11.5)),
    "tiny": Deployment(0, (0.06, 0.06), "--max-model-len 1024", shorter=50),
}
