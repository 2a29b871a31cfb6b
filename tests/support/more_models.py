"""Seeded models whose kernels or processors need a GPU, so that on a CPU they are only loaded."""

import json
import os
import re
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

from support import zoo
from support.dialects import edit_json
from support.models import ARCHITECTURES, SIZES

_TOKENS = {"image_token_id": 251, "video_token_id": 252, "vision_start_token_id": 253}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
_TOWER = {"depth": 1, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 128, "patch_size": 4}
_TOWER |= {"intermediate_size": 128}
_QWEN3_TOWER = {**_TOWER, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
_QWEN3_TEXT = {**SIZES, "head_dim": 32, "rope_parameters": {**ROPE, "mrope_interleaved": True}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
_QWEN3_5 = {
    **_QWEN3_TEXT,
    "head_dim": 128,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_QWEN3_5_TOWER = {**_QWEN3_TOWER, "deepstack_visual_indexes": []}
_QWEN3_5_EXPERTS = {**_EXPERTS, "moe_intermediate_size": 96, "shared_expert_intermediate_size": 64}
_GLM5 = {
    **zoo.KINDS["deepseek_v3"].sizes,
    "mlp_layer_types": ["dense", "sparse"],
    "index_n_heads": 32,
    "index_head_dim": 128,
}
_QWEN3_NEXT = _QWEN3_5 | _QWEN3_5_EXPERTS | {"rope_parameters": None}
_DEEPSEEK_V4 = {
    **SIZES,
    "num_key_value_heads": 1,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "q_lora_rank": 64,
    "o_groups": 2,
    "o_lora_rank": 64,
    "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"],
    "mlp_layer_types": ["hash_moe", "moe"],
}
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}
YARN |= {"beta_fast": 32, "beta_slow": 1}
_KIMI_LINEAR = {
    **SIZES,
    **{key: _GLM5[key] for key in _GLM5 if key.endswith(("rank", "heads", "dim", "size", "types"))},
    "q_lora_rank": None,
    "num_experts": 8,
    "num_experts_per_token": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_heads": 2,
    "routed_scaling_factor": 1.0,  # which SGLang's own experts would ignore on a CPU
}
_SMALL_TOWER = {"hidden_size": 64, "intermediate_size": 128}
_SMALL_TOWER |= {"num_hidden_layers": 1, "num_attention_heads": 2}
_KIMI_K25 = {
    "text_config": SIZES | zoo.KINDS["deepseek_v3"].sizes,
    "vision_config": _SMALL_TOWER,
    "projection_hidden_size": 64,
    "tie_word_embeddings": False,
}
_GEMMA4 = {
    **SIZES,
    "head_dim": 32,
    "global_head_dim": 64,
    "layer_types": ["sliding_attention", "full_attention"],
    "vocab_size_per_layer_input": 256,
    "hidden_size_per_layer_input": 32,
}
_GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 96,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
}
_MINIMAX_M3 = {
    "text_config": {
        **SIZES,
        **zoo.KINDS["minimax_m3"].sizes,
        "layer_types": ["full_attention", "minimax_m3_sparse"],
    },
    "vision_config": {**_SMALL_TOWER, "image_size": 56},
    "projector_hidden_size": 128,
}
_LLAMA4 = {
    "text_config": {
        **SIZES,
        "head_dim": 32,
        "num_local_experts": 4,
        "intermediate_size": 96,
        "intermediate_size_mlp": 256,
    },
    "vision_config": {
        "hidden_size": 64,
        "intermediate_size": 256,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 28,
        "vision_output_dim": 128,
        "projector_input_dim": 128,
        "projector_output_dim": 128,
    },
}


def _qwen(text, tower=_QWEN3_TOWER):
    return {"text_config": text, "vision_config": tower, **_TOKENS}


def _gemma4(text):
    tower = {"head_dim": 32, "num_key_value_heads": 2, "position_embedding_size": 16}
    return {"text_config": text, "vision_config": _SMALL_TOWER | tower}


# Each one's class in transformers, and its config.
MORE = {
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", _qwen(_QWEN3_5, _QWEN3_5_TOWER)),
    "qwen3_5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        _qwen(_QWEN3_5 | _QWEN3_5_EXPERTS, _QWEN3_5_TOWER),
    ),
    "glm5": ("GlmMoeDsaForCausalLM", SIZES | _GLM5),
    "qwen3_next": ("Qwen3NextForCausalLM", _QWEN3_NEXT),
    "deepseek_v32": ("DeepseekV32ForCausalLM", SIZES | _GLM5),
    "deepseek_v4": ("DeepseekV4ForCausalLM", _DEEPSEEK_V4),
    "kimi_linear": ("KimiLinearForCausalLM", _KIMI_LINEAR),
    "kimi_k25": ("Kimi_K25ForConditionalGeneration", _KIMI_K25),
    "gemma4": ("Gemma4ForConditionalGeneration", _gemma4(_GEMMA4)),
    "gemma4_moe": ("Gemma4ForConditionalGeneration", _gemma4(_GEMMA4 | _GEMMA4_EXPERTS)),
    "minimax_m3_vl": ("MiniMaxM3SparseForConditionalGeneration", _MINIMAX_M3),
    "llama4": ("Llama4ForConditionalGeneration", _LLAMA4),
    **{
        f"qwen3_vl_moe{case}": (
            "Qwen3VLMoeForConditionalGeneration",
            _qwen({**_QWEN3_TEXT, **_EXPERTS, "moe_intermediate_size": width}),
        )
        # With 64, gate_up_proj is square, and with 128, down_proj.
        for case, width in {"": 96, "-square_first": 64, "-square_second": 128}.items()
    },
    "qwen3_vl": ("Qwen3VLForConditionalGeneration", _qwen(_QWEN3_TEXT)),
    "qwen2_5_vl": (
        "Qwen2_5_VLForConditionalGeneration",
        _qwen({**SIZES, "rope_parameters": ROPE}, {**_TOWER, "fullatt_block_indexes": [0]}),
    ),
}
OTHERS = {
    **{name: sizes for name, (sizes, _) in ARCHITECTURES.items() if name not in zoo.KINDS},
    "smollm3": {},
    "olmo": {"num_key_value_heads": 4},
    "olmoe": {**_EXPERTS, "num_key_value_heads": 4},
    "afmoe": {**_EXPERTS, "moe_intermediate_size": 64, "head_dim": 32},
}
EVERY_KIND = [*zoo.KINDS, *MORE, *OTHERS]


def build(name, seed=0, sizes=None):
    """`sizes` replaces the config of one of `MORE`."""
    if name in zoo.KINDS:
        return zoo.build(name, seed)
    if name in OTHERS:
        config = transformers.AutoConfig.for_model(name, **{**SIZES, **OTHERS[name]})
        return zoo.seeded(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, seed)
    model_class = getattr(transformers, MORE[name][0])
    config = model_class.config_class(**json.loads(json.dumps(sizes or MORE[name][1])))
    return zoo.seeded(model_class, config, seed)


_PUBLISHED_NAMES = {
    "minimax_m3_vl": {r"0\.block_sparse_moe": "0.mlp"},
    "kimi_linear": {r"0\.block_sparse_moe": "0.mlp"},
    "kimi_k25": {r"model\.blocks": "model.layers", r"^model\.": "", r"encoder\.patch": "patch"},
    "deepseek_v4": {
        r"^model\.": "",
        "embed_tokens": "embed",
        r"hc_head\.hc": "hc_head",
        r"attn\.norm": "attn.kv_norm",
    },
}


def as_published(config):
    """SGLang reads these models' configs by the keys of their makers, not those of transformers."""
    kind, text, tower = config["model_type"], config.get("text_config"), config.get("vision_config")
    if kind == "deepseek_v4":
        ratios = [config["compress_rates"][layer] for layer in config.pop("layer_types")]
        hashed = config["mlp_layer_types"].count("hash_moe")
        config.update(compress_ratios=ratios, num_hash_layers=hashed, topk_method="noaux_tc")
        config.update(rope_parameters=None, rope_scaling=YARN)
    elif kind == "glm_moe_dsa":
        config["indexer_rope_interleave"] = True
    elif kind.startswith(("qwen3_5", "qwen3_next")):
        text = text or config
        text["full_attention_interval"] = text["layer_types"].index("full_attention") + 1
    elif kind == "kimi_linear":
        numbered = list(enumerate(config["layer_types"], 1))
        config["linear_attn_config"] = {
            "kda_layers": [i for i, layer in numbered if layer == "linear_attention"],
            "full_attn_layers": [i for i, layer in numbered if layer != "linear_attention"],
            "head_dim": config["linear_head_dim"],
            "num_heads": config["linear_num_heads"],
            "short_conv_kernel_size": config["linear_conv_kernel_dim"],
        }
        config.update(first_k_dense_replace=1, mla_use_nope=True)
    elif kind == "kimi_k25":
        config["architectures"] = ["KimiK25ForConditionalGeneration"]
        text["architectures"] = ["DeepseekV3ForCausalLM"]
        tower |= {f"vt_{key}": value for key, value in tower.items()}
        tower |= {"mm_hidden_size": tower["hidden_size"], "text_hidden_size": text["hidden_size"]}
    elif kind == "minimax_m3_vl":
        sparse = [int(layer != "full_attention") for layer in text.pop("layer_types")]
        text |= zoo.MINIMAX_M3_AS_PUBLISHED
        text["moe_layer_freq"] = [int(layer == "sparse") for layer in text["mlp_layer_types"]]
        text["sparse_attention_config"] = {
            "sparse_attention_freq": sparse,
            "sparse_disable_index_value": sparse,
            "sparse_num_index_heads": text["index_n_heads"],
            "sparse_index_dim": text["index_head_dim"],
            "sparse_block_size": text["index_block_size"],
            "sparse_topk_blocks": text["index_topk_blocks"],
            "sparse_local_block": text["index_local_blocks"],
            "sparse_init_block": 0,
        }
        merging = {key: tower[key] for key in ("spatial_merge_size", "temporal_patch_size")}
        tower.update(model_type="clip_vision_model", img_token_compression_config=merging)
        tower.update(position_embedding_type="rope", rope_mode="3d", vision_segment_max_frames=None)
        tower["rope_theta"] = tower.pop("rope_parameters")["rope_theta"]


def save(model, name, folder):
    """As the model's makers publish it, which is not always how transformers saves it."""
    file = zoo.save(model, name, folder) / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    stacks = {key: t.bfloat16() for key, t in model.state_dict().items() if ".experts." in key}
    if name.startswith("qwen3_vl_moe"):
        tensors |= {key: stack.mT.contiguous() for key, stack in stacks.items()}
    elif name == "qwen3_5_moe":
        tensors = {key: t for key, t in tensors.items() if ".experts." not in key} | stacks
    elif name == "minimax_m3_vl":  # SGLang's tower has this norm, and transformers' does not
        norm = "vision_tower.vision_model.post_layernorm"
        ones = torch.ones(model.config.vision_config.hidden_size)
        tensors |= {f"{norm}.weight": ones, f"{norm}.bias": 0 * ones}
    for pattern, published in _PUBLISHED_NAMES.get(name, {}).items():
        tensors = {re.sub(pattern, published, key): t for key, t in tensors.items()}
    save_file(tensors, file, {"format": "pt"})
    edit_json(folder / "config.json", as_published)
    return folder


def flags(name):
    if name in zoo.KINDS:
        return zoo.KINDS[name].flags
    return {"attention_backend": "triton", "disable_radix_cache": True} if name in MORE else {}


@contextmanager
def buildable():
    """These classes ask about the accelerator as they are built."""
    with ExitStack() as stack:
        if not torch.cuda.is_available():
            stack.enter_context(mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)))
            stack.enter_context(mock.patch("torch.cuda.current_device", return_value="cpu"))
            stack.enter_context(mock.patch.dict(os.environ, SGLANG_OPT_USE_TILELANG_MHC_PRE="0"))
        stack.enter_context(mock.patch("gc.collect"))  # most of a small model's start-up
        yield
