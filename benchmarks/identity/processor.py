from typing import Any

import torch
from vllm.v1.worker.gpu.sample.logits_processor.interface import LogitsProcessor


class FavourFirstToken(LogitsProcessor):
    """Reads new prompts through a tensor that it kept, where a held upload would go unnoticed."""

    def __init__(self, vllm_config: Any, req_states: Any) -> None:
        self._all_tokens = req_states.all_token_ids.gpu
        self._first = torch.zeros(
            req_states.max_num_reqs, dtype=torch.int64, device=req_states.device
        )

    def apply_staged_writes(self) -> None:
        self._first.copy_(self._all_tokens[:, 0])

    def apply(self, logits: torch.Tensor, ctx: Any) -> torch.Tensor:
        favoured = self._first[ctx.expanded_idx_mapping][:, None]
        return logits.scatter_add_(1, favoured, torch.full_like(favoured, 7, dtype=logits.dtype))
