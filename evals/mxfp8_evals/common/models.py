"""Reads a model's layer shapes from its config, and writes Qwen3-4B with random weights."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.checkpoint.dialects.base import text_config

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
_RANK = {
    "dtype": "bfloat16",
    "eos_token_id": 1,
    "first_k_dense_replace": 1,
    "hidden_act": "silu",
    "max_position_embeddings": 8192,
    "n_shared_experts": 1,
    "norm_topk_prob": True,
    "num_experts_per_tok": 8,
    "num_nextn_predict_layers": 0,
    "tie_word_embeddings": False,
}
_AFTER_THE_FIRST = [0] + [1] * 23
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
    # One of four tensor-parallel ranks of GLM-4.5-Air: 32 layers, and experts padded to 384.
    "glm-air-rank": {
        **_RANK,
        "architectures": ["Glm4MoeForCausalLM"],
        "model_type": "glm4_moe",
        "attention_bias": True,
        "head_dim": 128,
        "hidden_size": 4096,
        "intermediate_size": 2816,
        "moe_intermediate_size": 384,
        "n_group": 1,
        "n_routed_experts": 128,
        "num_attention_heads": 24,
        "num_hidden_layers": 32,
        "num_key_value_heads": 2,
        "pad_token_id": 0,
        "partial_rotary_factor": 0.5,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "routed_scaling_factor": 1.0,
        "topk_group": 1,
        "use_qk_norm": False,
        "vocab_size": 37888,
    },
    # One of eight tensor-parallel ranks of DeepSeek-V3, with 16 layers.
    "deepseek-v3-rank": {
        **_RANK,
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "hidden_size": 7168,
        "intermediate_size": 2304,
        "kv_lora_rank": 512,
        "moe_intermediate_size": 256,
        "moe_layer_freq": 1,
        "n_group": 8,
        "n_routed_experts": 256,
        "num_attention_heads": 16,
        "num_hidden_layers": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid",
        "topk_group": 4,
        "topk_method": "noaux_tc",
        "v_head_dim": 128,
        "vocab_size": 16256,
    },
    # One of eight tensor-parallel ranks of MiniMax-M3: one dense layer, and 23 with experts and
    # sparse attention. SGLang reads these keys whatever the model type is.
    "minimax-m3-rank": {
        "architectures": ["MiniMaxM3SparseForCausalLM"],
        "model_type": "minimax_m2",
        "bos_token_id": 0,
        "dense_intermediate_size": 1536,
        "dtype": "bfloat16",
        "eos_token_id": 1,
        "head_dim": 128,
        "hidden_act": "swigluoai",
        "hidden_size": 6144,
        "intermediate_size": 384,
        "max_position_embeddings": 8192,
        "moe_layer_freq": _AFTER_THE_FIRST,
        "n_shared_experts": 1,
        "num_attention_heads": 8,
        "num_experts_per_tok": 4,
        "num_hidden_layers": len(_AFTER_THE_FIRST),
        "num_key_value_heads": 1,
        "num_local_experts": 128,
        "qk_norm_type": "per_head",
        "rms_norm_eps": 1e-6,
        "rope_theta": 5e6,
        "rotary_dim": 64,
        "routed_scaling_factor": 2.0,
        "scoring_func": "sigmoid",
        "shared_intermediate_size": 384,
        "sparse_attention_config": {
            "sparse_attention_freq": _AFTER_THE_FIRST,
            "sparse_block_size": 128,
            "sparse_disable_index_value": _AFTER_THE_FIRST,
            "sparse_index_dim": 128,
            "sparse_init_block": 0,
            "sparse_local_block": 1,
            "sparse_num_index_heads": 1,
            "sparse_topk_blocks": 16,
        },
        "swiglu_alpha": 1.702,
        "swiglu_limit": 7.0,
        "tie_word_embeddings": False,
        "use_gemma_norm": True,
        "use_qk_norm": True,
        "use_routing_bias": True,
        "vocab_size": 25088,
    },
}


class Experts(NamedTuple):
    number: int
    top_k: int
    hidden: int
    intermediate: int


def read_config(model: str) -> dict[str, Any]:
    """The config.json of a model, given as a name in CONFIGS, a folder or a hub id."""
    if model in CONFIGS:
        return CONFIGS[model]
    return files.read_json(files.locate(model, wanted=["config.json"]) / "config.json")


def layer_shapes(model: str, tp: int, ep: int) -> tuple[list[tuple[int, int]], Experts | None]:
    """The [N, K] of each dense layer on one rank, and the sizes of that rank's experts, if any."""
    config = text_config(read_config(model), f"{model}/config.json")

    def size(*keys: str, default: int | None = None) -> int:
        value = next((v for key in keys if (v := config.number(key, 0)) > 0), default)
        if value is None:
            raise ValueError(f"{model}/config.json has no {keys[0]}; name its layers with --shape")
        return value

    def share(total: int, what: str, ranks: int) -> int:
        if total % ranks:
            raise ValueError(f"{model}: {what} of {total} cannot be split over {ranks} ranks")
        return total // ranks

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    width = size("head_dim", default=hidden // heads)
    queries = share(heads, "a head count", tp) * width
    keys = max(1, size("num_key_value_heads", default=heads) // tp) * width
    dense = [(queries + 2 * keys, hidden), (hidden, queries)]
    count = size("num_experts", "num_local_experts", "n_routed_experts", default=0)
    mlp = size("shared_expert_intermediate_size", default=0) if count else size("intermediate_size")
    if mlp:
        mlp = share(mlp, "an intermediate size", tp)
        dense += [(2 * mlp, hidden), (hidden, mlp)]
    if not count:
        return dense, None
    inner = share(
        size("moe_intermediate_size", "intermediate_size"), "an expert", share(tp, "--tp", ep)
    )
    own = share(count, "an expert count", ep)
    return dense, Experts(own, min(own, size("num_experts_per_tok")), hidden, inner)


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


def as_fp8(w: torch.Tensor, block: tuple[int, int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Elements, and a float scale for each block. A size of 0 stands for the whole axis."""
    (n, k), (rows, columns) = (
        w.shape,
        (size or whole for size, whole in zip(block, w.shape, strict=True)),
    )
    tiles = F.pad(w.float(), (0, -k % columns, 0, -n % rows))
    tiles = tiles.unflatten(1, (-1, columns)).unflatten(0, (-1, rows))
    scales = tiles.abs().amax((1, 3), keepdim=True).clamp(min=1e-12) / 448
    elements = (tiles / scales).flatten(2).flatten(0, 1)[:n, :k]
    return elements.to(torch.float8_e4m3fn).contiguous(), scales.squeeze((1, 3))


def write_model(folder: Path, layers: int, fp8_block: tuple[int, int] | None = None) -> None:
    """Writes a checkpoint with Qwen3-4B's shapes, `layers` layers and random weights."""
    folder.mkdir()
    config = {**CONFIGS["qwen3-4b"], "num_hidden_layers": layers}
    layer = {f"{name}.weight": _random(shape) for name, shape in _LAYER.items()}
    if fp8_block is not None:
        declared = fp8_block if min(fp8_block) else None
        config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": declared}
        for name in [name for name in layer if "_proj" in name]:
            layer[name], layer[f"{name}_scale_inv"] = as_fp8(layer[name], fp8_block)
    (folder / "config.json").write_text(json.dumps(config))
    for first in range(0, layers, _LAYERS_PER_SHARD):
        shard = {
            f"model.layers.{number}.{name}": weight.clone()
            for number in range(first, min(first + _LAYERS_PER_SHARD, layers))
            for name, weight in layer.items()
        }
        save_file(shard, folder / f"model-{first:05}.safetensors")
    embedding = _random((1187, 2560)).repeat(128, 1)
    rest = {"model.embed_tokens.weight": embedding, "model.norm.weight": _random((2560,))}
    save_file(rest, folder / "model-rest.safetensors")
