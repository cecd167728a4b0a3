"""Model shapes, for measuring without a checkpoint."""

import json
import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _llama(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "vocab_size": 49152,
        "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    }


# Large initial weights spread the output over many tokens, so that a stale input shows.
_TINY = _llama(512, 1024, 4, 4, 2) | {"initializer_range": 0.08, "vocab_size": 2048}
SHAPES = {
    "8b": _llama(4096, 14336, 32, 32, 8),
    "3b": _llama(2048, 11008, 36, 16, 2),
    "draft": _llama(1024, 4096, 6, 8, 8),
    "moe": _llama(2048, 6144, 24, 32, 4)
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_experts": 32,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
    },
    "tiny": _TINY,
    "tiny-windowed": _TINY
    | {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"] * 2},
}


def write_shape(name: str, parent: Path, seeded: bool = False) -> Path:
    """A model folder. Unless `seeded` it has no weights, and needs --load-format dummy."""
    folder = parent / name
    folder.mkdir(parents=True, exist_ok=True)
    if seeded:
        _write_seeded_weights(SHAPES[name], folder)
    (folder / "config.json").write_text(json.dumps(SHAPES[name], indent=1))
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, file), folder / file)
    return folder


def _write_seeded_weights(config: dict[str, Any], folder: Path) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(**config)).save_pretrained(folder)
