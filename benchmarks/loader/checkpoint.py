"""Llama checkpoints of a given size, with random weights."""

import json
import math
import os
from pathlib import Path
from typing import Any

from benchmarks.shapes import SHAPES, write_shape

_SHARD_BYTES = 4 << 30


def write_checkpoint(gib: float, parent: Path) -> Path:
    import torch
    from safetensors.torch import save_file

    shape = "8b" if gib >= 8 else "3b" if gib >= 0.75 else "tiny"
    folder, config = write_shape(shape, parent / f"{gib:g}GiB"), dict(SHAPES[shape])
    table = (config["vocab_size"], config["hidden_size"])
    ends = {"model.embed_tokens": table, "lm_head": table, "model.norm": table[1:]}
    layer = _layer(config)
    count = max(1, math.ceil((gib * 2**30 - _bytes(ends)) / _bytes(layer)))
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": count}))

    per_shard = _SHARD_BYTES // _bytes(layer)
    shards = [ends] + [
        {
            f"model.layers.{number}.{name}": size
            for number in range(first, min(count, first + per_shard))
            for name, size in layer.items()
        }
        for first in range(0, count, per_shard)
    ]
    # Drawn once, since drawing is slower than the disk.
    torch.manual_seed(0)
    noise = (torch.randn(max(map(math.prod, [table, *layer.values()]))) / 50).bfloat16()
    index: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {f"{n}.weight": noise[: math.prod(s)].view(s).clone() for n, s in shard.items()}
        save_file(tensors, folder / file)
        index |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
    return folder


def size_of(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors"))


def set_page_cache(folder: Path, cached: bool) -> None:
    for path in folder.glob("*.safetensors"):
        with path.open("rb", buffering=0) as file:
            os.fsync(file.fileno())
            if cached:
                room = bytearray(16 << 20)
                while file.readinto(room):
                    pass
            else:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _layer(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    query, key = (config[f"num_{n}_heads"] * config["head_dim"] for n in ("attention", "key_value"))
    return {
        "self_attn.q_proj": (query, hidden),
        "self_attn.k_proj": (key, hidden),
        "self_attn.v_proj": (key, hidden),
        "self_attn.o_proj": (hidden, query),
        "mlp.gate_proj": (mlp, hidden),
        "mlp.up_proj": (mlp, hidden),
        "mlp.down_proj": (hidden, mlp),
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
    }


def _bytes(sizes: dict[str, Any]) -> int:
    return 2 * sum(map(math.prod, sizes.values()))
