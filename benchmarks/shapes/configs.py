"""Each shape's config.json."""

from typing import Any

# Added after the tokenizer's own, in this order.
VISION_TOKENS = {
    "<|vision_start|>": ("vision_start_token_id", 49152),
    "<|image_pad|>": ("image_token_id", 49153),
    "<|vision_end|>": ("vision_end_token_id", 49154),
    "<|video_pad|>": ("video_token_id", 49155),
}
IMAGE_PLACEHOLDER = [token for _, token in VISION_TOKENS.values()][:3]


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
        "max_position_embeddings": 8192,
        "rms_norm_eps": 1e-5,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "tie_word_embeddings": False,
        "dtype": "bfloat16",
    }


# Large initial weights spread the output over many tokens, so that a stale input shows.
_TINY = _llama(512, 1024, 4, 4, 2) | {
    "initializer_range": 0.08,
    "vocab_size": 2048,
    "max_position_embeddings": 4096,
}
_COMMON = {"vocab_size": 49152, "bos_token_id": 1, "eos_token_id": 2, "dtype": "bfloat16"}
_LONG_CONTEXT = _COMMON | {"max_position_embeddings": 32768}

# The next four have their model's depth and widths, but fewer experts, so that several servers
# fit one GPU. This one is after Qwen3.6-35B-A3B: GDN beside full attention, and an MTP layer.
_HYBRID = _LONG_CONTEXT | {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text",
    "num_hidden_layers": 40,
    "full_attention_interval": 4,
    "mtp_num_hidden_layers": 1,
    "hidden_size": 2048,
    "head_dim": 256,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "num_experts": 16,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
# After GLM-4.7-Flash: latent attention, and an MTP layer.
_MLA = _LONG_CONTEXT | {
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "model_type": "glm4_moe_lite",
    "num_hidden_layers": 47,
    "num_nextn_predict_layers": 1,
    "hidden_size": 2048,
    "num_attention_heads": 20,
    "num_key_value_heads": 20,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e6},
    "first_k_dense_replace": 1,
    "intermediate_size": 10240,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "topk_method": "noaux_tc",
}
# After gpt-oss-20b: attention sinks and sliding windows.
_SINKS = _COMMON | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_hidden_layers": 24,
    "hidden_size": 2880,
    "head_dim": 64,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "sliding_window": 128,
    "num_local_experts": 8,
    "num_experts_per_tok": 4,
    "intermediate_size": 2880,
}
# After Gemma-4-26B-A4B: sliding windows, and global heads of 512.
_WINDOWED = _LONG_CONTEXT | {
    "architectures": ["Gemma4ForCausalLM"],
    "model_type": "gemma4_text",
    "num_hidden_layers": 30,
    "hidden_size": 2816,
    "hidden_size_per_layer_input": 0,
    "head_dim": 256,
    "global_head_dim": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "intermediate_size": 2112,
    "enable_moe_block": True,
    "num_experts": 16,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "final_logit_softcapping": 30.0,
}
_TWIN = {
    "num_hidden_layers": 4,
    "hidden_size": 512,
    "vocab_size": 2048,
    "initializer_range": 0.08,
    "tie_word_embeddings": False,
}
_TINY_HYBRID = (
    _HYBRID
    | _TWIN
    | {
        "full_attention_interval": 2,
        "num_attention_heads": 4,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 256,
        "shared_expert_intermediate_size": 256,
    }
)


def _with_vision(hybrid: dict[str, Any], depth: int, width: int, heads: int) -> dict[str, Any]:
    """The form in which the hybrid ships."""
    rope = hybrid["rope_parameters"] | {"mrope_section": [11, 11, 10], "mrope_interleaved": True}
    text = {key: value for key, value in hybrid.items() if key != "architectures"}
    return {
        "architectures": ["Qwen3_5MoeForConditionalGeneration"],
        "model_type": "qwen3_5_moe",
        "dtype": "bfloat16",
        "tie_word_embeddings": False,
        "text_config": text | {"vocab_size": 49216, "rope_parameters": rope},
        "vision_config": {
            "depth": depth,
            "hidden_size": width,
            "intermediate_size": 4 * width,
            "num_heads": heads,
            "patch_size": 16,
            "out_hidden_size": hybrid["hidden_size"],
        },
        **dict(VISION_TOKENS.values()),
    }


def _dense_27b() -> dict[str, Any]:
    """After Qwen3.6-27B, at its full size: the hybrid's layers, with no experts."""
    shipped = _with_vision(_HYBRID, depth=27, width=1152, heads=18)
    text = {k: v for k, v in shipped["text_config"].items() if "expert" not in k and "moe" not in k}
    text |= {
        "model_type": "qwen3_5_text",
        "vocab_size": 248320,
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
        "mamba_ssm_dtype": "float32",
    }
    return shipped | {
        "architectures": ["Qwen3_5ForConditionalGeneration"],
        "model_type": "qwen3_5",
        "text_config": text,
        "vision_config": shipped["vision_config"] | {"out_hidden_size": text["hidden_size"]},
    }


SHAPES: dict[str, dict[str, Any]] = {
    "hybrid-moe": _HYBRID,
    "hybrid-moe-vision": _with_vision(_HYBRID, depth=27, width=1152, heads=18),
    "mla-moe": _MLA,
    "sinks-moe": _SINKS,
    "windowed-moe": _WINDOWED,
    "tiny-hybrid-moe": _TINY_HYBRID,
    "tiny-hybrid-moe-vision": _with_vision(_TINY_HYBRID, depth=1, width=128, heads=2),
    "tiny-mla-moe": _MLA
    | _TWIN
    | {
        "num_attention_heads": 8,
        "num_key_value_heads": 8,
        "q_lora_rank": 128,
        "intermediate_size": 512,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 256,
    },
    "tiny-sinks-moe": _SINKS
    | _TWIN
    | {
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "sliding_window": 32,
        "num_experts_per_tok": 2,
        "intermediate_size": 512,
    },
    "tiny-windowed-moe": _WINDOWED
    | _TWIN
    | {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "sliding_window": 32,
        "intermediate_size": 512,
        "num_experts": 8,
        "top_k_experts": 2,
        "moe_intermediate_size": 256,
    },
    "27b": _dense_27b(),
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
        **dict(VISION_TOKENS.values()),
    },
}
