"""A small seeded model of each architecture in docs/models.md, as transformers defines it."""

import copy
import json
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from mxfp8_kernels import quantize
from support.models import SIZES

# Of a logprob. In float32 and weight-only, only the order of sums differs from `rounded`.
TOLERANCE = 1e-4

_PROJECTION = r"(layers|blocks)\.\d+\..*(_proj|_mqa|put_linear|dense|fc[12]|qkv|\.proj)(\.weight)?$"
_PROJECTION += r"|layers\.\d+\..*_proj\.linear\.weight"
_PROJECTION += r"|merger\.mlp|in_proj_(qkv|z)|wq_b|\d\.per_layer_(input_gate|projection)"


class Kind(NamedTuple):
    stem: str  # of its config's and its model's class
    sizes: dict
    layers: int  # how many SGLang serves in MXFP8
    flags: dict = {}  # noqa: RUF012  # what SGLang needs for it on a CPU
    published: Callable | None = None  # edits what transformers saves, to what SGLang expects


def _nemotron_as_published(config, tensors):
    names = {"full_attention": "attention", "linear_attention": "mamba"}
    config["layers_block_type"] = [names.get(kind, kind) for kind in config["layers_block_type"]]


MINIMAX_M3_AS_PUBLISHED = {
    "architectures": ["MiniMaxM3SparseForCausalLM"],
    "model_type": "minimax_m2",
    "hidden_act": "swigluoai",
    "n_shared_experts": 1,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "use_qk_norm": True,
    "use_gemma_norm": True,
    "qk_norm_type": "per_head",
}


def _minimax_m3_as_published(config, tensors):
    config.update(MINIMAX_M3_AS_PUBLISHED, moe_layer_freq=[0, 1])
    for name in [name for name in tensors if ".mlp." in name]:
        tensor = tensors.pop(name)
        name = name.replace("1.mlp.", "1.block_sparse_moe.").replace("gate.e_score", "e_score")
        block, _, stack = name.rpartition(".")
        if tensor.ndim == 3:
            parts = ("w2",) if stack == "down_proj" else ("w1", "w3")
            for expert, matrix in enumerate(tensor):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    tensors[f"{block}.{expert}.{part}.weight"] = rows.clone()
        elif "gate_up" in name:
            for part, rows in zip(("gate", "up"), tensor.chunk(2), strict=True):
                tensors[name.replace("gate_up", part)] = rows.clone()
        else:
            tensors[name] = tensor


_ROUTED = {
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "n_group": 2,
    "topk_group": 1,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
}
_LATENT = {
    **_ROUTED,
    "first_k_dense_replace": 1,
    "num_key_value_heads": 4,
    "kv_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "moe_layer_freq": 1,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 4.0,
        "original_max_position_embeddings": 128,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
    },
}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}
_GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 64}
_GRANITE = {"residual_multiplier": 0.7, "attention_multiplier": 0.1, "embedding_multiplier": 3.0}
_MINIMAX = {**_LOCAL_EXPERTS, "head_dim": 32, "rotary_dim": 32}
_MINIMAX_M3 = {
    **_MINIMAX,
    "dense_intermediate_size": 256,
    "shared_intermediate_size": 64,
    "mlp_layer_types": ["dense", "sparse"],
    "swiglu_limit": 1.0,
}
_NEMOTRON = {
    **_ROUTED,
    "head_dim": 32,
    "moe_shared_expert_intermediate_size": 96,
    "layers_block_type": ["attention", "mlp", "attention", "moe"],
    "num_hidden_layers": 4,
}

KINDS = {
    "llama": Kind("Llama", {}, 8),
    "llama-tied": Kind("Llama", {"tie_word_embeddings": True}, 8),
    "qwen2": Kind("Qwen2", {}, 8),
    "qwen3": Kind("Qwen3", {"head_dim": 64, "attention_bias": True}, 8),
    "mistral": Kind("Mistral", {"sliding_window": None}, 8),
    "gemma": Kind("Gemma", {"head_dim": 32}, 8),
    # The CPU's attention has no soft cap.
    "gemma2": Kind(
        "Gemma2", {**_GEMMA, "hidden_act": "gelu_pytorch_tanh", "attn_logit_softcapping": None}, 8
    ),
    "gemma3": Kind("Gemma3", {**_GEMMA, "layer_types": ["sliding_attention", "full_attention"]}, 8),
    "phi": Kind("Phi", {"num_key_value_heads": 4, "intermediate_size": 512}, 8),
    "phi3": Kind("Phi3", {}, 8),
    "qwen3_moe": Kind("Qwen3Moe", {**_QWEN_EXPERTS, "norm_topk_prob": True}, 6),
    "qwen2_moe": Kind("Qwen2Moe", {**_QWEN_EXPERTS, "shared_expert_intermediate_size": 96}, 10),
    "mixtral": Kind("Mixtral", _LOCAL_EXPERTS, 6),
    "granitemoe": Kind("GraniteMoe", {**_LOCAL_EXPERTS, **_GRANITE}, 6),
    "glm4_moe": Kind("Glm4Moe", {**_ROUTED, "head_dim": 32, "attention_bias": True}, 9),
    "deepseek_v3": Kind("DeepseekV3", {**_LATENT, "q_lora_rank": 64}, 11),
    "deepseek_v3-full_q": Kind("DeepseekV3", {**_LATENT, "q_lora_rank": None}, 11),
    # It refuses torch_native by name, but gets it in place of this one.
    "gpt_oss": Kind(
        "GptOss",
        {**_LOCAL_EXPERTS, "head_dim": 64, "swiglu_limit": 7.0},
        2,
        {"attention_backend": "intel_amx"},
    ),
    "minimax_m2": Kind(
        "MiniMaxM2",
        {**_MINIMAX, "scoring_func": "sigmoid", "use_routing_bias": True, "use_qk_norm": True},
        6,
    ),
    "minimax_m3": Kind("MiniMaxM3VL", _MINIMAX_M3, 9, published=_minimax_m3_as_published),
    "nemotron_h": Kind(
        "NemotronH", _NEMOTRON, 9, {"disable_radix_cache": True}, _nemotron_as_published
    ),
}


def seeded(model_class, config, seed=0, dtype=torch.bfloat16):
    """In float32, with values that `dtype` holds. No two norms, biases or blocks are alike."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = model_class(config).float().eval()
        for name, tensor in model.state_dict().items():
            if not tensor.is_floating_point():
                continue  # a table of experts
            if tensor.ndim == 1 or name.endswith("bias"):
                tensor += 0.2 * torch.randn_like(tensor)
            else:
                tensor.normal_(std=0.06).mul_(2 ** (0.3 * torch.randn(tensor.shape[-1])))
            if config.model_type == "gpt_oss" and name.endswith("gate_up_proj"):
                tensor *= 6  # so that its clamp at 7 acts
            if name == "lm_head.bias":
                tensor.zero_()  # SGLang's Phi loads it, and never adds it
            if config.model_type == "gemma" and "norm" in name:
                tensor.copy_((tensor + 1).to(dtype) - 1)  # SGLang adds that 1 in the stored type
            tensor.copy_(tensor.to(dtype))
    return model


def build(name, seed=0, dtype=torch.bfloat16, **sizes):
    kind = KINDS[name]
    model_class = getattr(transformers, f"{kind.stem}ForCausalLM")
    config = model_class.config_class(**{**SIZES, **kind.sizes, **sizes})
    if name == "gemma":
        config.hidden_act = "gelu"  # SGLang's first Gemma always has the erf form
    return seeded(model_class, config, seed, dtype)


def save(model, name, folder, dtype=torch.bfloat16, served=None):
    """Some models build their layers in the config's type, so that is the `served` one."""
    copy.deepcopy(model).to(dtype).save_pretrained(folder)
    config = json.loads((folder / "config.json").read_text())
    config["dtype"] = served or config["dtype"]
    if name in KINDS and (edit := KINDS[name].published):
        tensors = load_file(folder / "model.safetensors")
        edit(config, tensors)
        save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def rounded(model, kept=None):
    """A copy with each projection's values rounded to MXFP8, but for those that match `kept`."""
    # SGLang builds GPT-OSS's attention without any quantization.
    kept = kept or ("self_attn" if model.config.model_type == "gpt_oss" else "kv_b_proj")
    model = copy.deepcopy(model)
    for name, tensor in model.state_dict().items():
        if tensor.ndim > 1 and re.search(_PROJECTION, name) and not re.search(kept, name):
            transposed = model.config.model_type in ("gpt_oss", "llama4") and tensor.ndim == 3
            matrix = tensor.mT if transposed else tensor
            padded = F.pad(matrix, (0, -matrix.shape[-1] % 32))
            matrix.copy_(quantize(padded).dequantize()[..., : matrix.shape[-1]])
    return model
