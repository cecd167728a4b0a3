"""Model shapes, for measuring without a checkpoint."""

import copy
import json
import shutil
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# A seeded checkpoint has two LoRA adapters, in folders of this name and a number.
ADAPTER = "adapter"
# Added after the tokenizer's own, in this order.
_VISION_TOKENS = {
    "<|vision_start|>": ("vision_start_token_id", 49152),
    "<|image_pad|>": ("image_token_id", 49153),
    "<|vision_end|>": ("vision_end_token_id", 49154),
    "<|video_pad|>": ("video_token_id", 49155),
}
IMAGE_PLACEHOLDER = [token for _, token in _VISION_TOKENS.values()][:3]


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
    "tiny-moe": _TINY
    | {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 256,
    },
    "tiny-windowed": _TINY
    | {"sliding_window": 32, "layer_types": ["sliding_attention", "full_attention"] * 2},
    "tiny-mla": _TINY
    | {
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "head_dim": 64,
        "q_lora_rank": None,
        "first_k_dense_replace": _TINY["num_hidden_layers"],
    },
    "tiny-mamba": _TINY
    | {
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "model_type": "granitemoehybrid",
        "layer_types": ["mamba", "attention"] * 2,
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "attention_multiplier": 0.09,
        "mamba_n_heads": 16,
        "mamba_d_state": 32,
    },
    "tiny-vision": {
        "architectures": ["Qwen2VLForConditionalGeneration"],
        "model_type": "qwen2_vl",
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "text_config": {
            key: value for key, value in _TINY.items() if key not in ("architectures", "model_type")
        }
        | {
            "vocab_size": 49216,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [16, 24, 24],
            },
        },
        "vision_config": {"depth": 1, "embed_dim": 128, "num_heads": 2, "hidden_size": 512},
        **dict(_VISION_TOKENS.values()),
    },
}


def write_shape(name: str, parent: Path, seeded: bool = False) -> Path:
    """A model folder. Unless `seeded` it has no weights, and needs --load-format dummy."""
    folder = parent / name
    folder.mkdir(parents=True, exist_ok=True)
    for file in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(hf_hub_download(TOKENIZER, file), folder / file)
    if seeded:
        _write_seeded_weights(SHAPES[name], folder)
    (folder / "config.json").write_text(json.dumps(SHAPES[name], indent=1))
    if "vision_config" in SHAPES[name]:
        _write_image_processor(folder)
    return folder


def _write_seeded_weights(config: dict[str, Any], folder: Path) -> None:
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    kind = AutoModelForImageTextToText if "vision_config" in config else AutoModelForCausalLM
    kind.from_config(AutoConfig.for_model(**copy.deepcopy(config))).save_pretrained(folder)

    rank, width = 8, config.get("text_config", config)["hidden_size"]
    layer = "base_model.model.model.layers.0.self_attn.o_proj"
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["o_proj"]}
    for adapter in (folder / f"{ADAPTER}1", folder / f"{ADAPTER}2"):
        adapter.mkdir(exist_ok=True)
        (adapter / "adapter_config.json").write_text(json.dumps(settings))
        sizes = {f"{layer}.lora_A.weight": (rank, width), f"{layer}.lora_B.weight": (width, rank)}
        weights = {name: torch.randn(size) / 5 for name, size in sizes.items()}
        save_file(weights, adapter / "adapter_model.safetensors")


def _write_image_processor(folder: Path) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(_VISION_TOKENS), special_tokens=True)
    tokenizer.save_pretrained(folder)
    settings = {
        "processor_class": "Qwen2VLProcessor",
        "image_processor_type": "Qwen2VLImageProcessor",
        "size": {"shortest_edge": 56 * 56, "longest_edge": 112 * 112},
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
