"""The shapes of the models that the benchmarks use, and made-up checkpoints in one of them."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

_QWEN3 = {
    "dtype": "bfloat16",
    "eos_token_id": 151645,
    "head_dim": 128,
    "hidden_act": "silu",
    "max_position_embeddings": 40960,
    "num_attention_heads": 32,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "vocab_size": 151936,
}
CONFIGS: dict[str, dict[str, Any]] = {
    "qwen3-4b": {
        **_QWEN3,
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "hidden_size": 2560,
        "intermediate_size": 9728,
        "num_hidden_layers": 36,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
    "qwen3-30b-a3b": {
        **_QWEN3,
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "norm_topk_prob": True,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "tie_word_embeddings": False,
    },
}

# One layer of Qwen3-4B: 202 MB in bfloat16.
_LAYER = {
    "self_attn.q_proj": (4096, 2560),
    "self_attn.k_proj": (1024, 2560),
    "self_attn.v_proj": (1024, 2560),
    "self_attn.o_proj": (2560, 4096),
    "mlp.gate_proj": (9728, 2560),
    "mlp.up_proj": (9728, 2560),
    "mlp.down_proj": (2560, 9728),
    "self_attn.q_norm": (128,),
    "self_attn.k_norm": (128,),
    "input_layernorm": (2560,),
    "post_attention_layernorm": (2560,),
}
_LAYERS_PER_SHARD = 8


def _random(shape: tuple[int, ...]) -> torch.Tensor:
    return torch.randn(shape).mul_(0.02).add_(len(shape) == 1).bfloat16()


def write_layers(folder: Path, layers: int) -> None:
    """Qwen3-4B's config and that many of its layers, with random values."""
    folder.mkdir()
    config = {**CONFIGS["qwen3-4b"], "num_hidden_layers": layers}
    (folder / "config.json").write_text(json.dumps(config))
    layer = {name: _random(shape) for name, shape in _LAYER.items()}
    for first in range(0, layers, _LAYERS_PER_SHARD):
        shard = {
            f"model.layers.{number}.{name}.weight": weight.clone()
            for number in range(first, min(first + _LAYERS_PER_SHARD, layers))
            for name, weight in layer.items()
        }
        save_file(shard, folder / f"model-{first:05}.safetensors")


def write_model(folder: Path, layers: int) -> None:
    """The same with an embedding and the last norm, so that it can be served."""
    write_layers(folder, layers)
    embedding = _random((1187, 2560)).repeat(128, 1)
    rest = {"model.embed_tokens.weight": embedding, "model.norm.weight": _random((2560,))}
    save_file(rest, folder / "model-rest.safetensors")
