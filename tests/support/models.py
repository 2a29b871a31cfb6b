"""Real models from the hub, and small seeded ones."""

import os
from functools import cache
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


@cache
def download(name):
    return Path(snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def real_weights_file():
    """SmolLM2's weights. An offline host can name a file with its layer 11 instead."""
    return os.environ.get("TEST_SMOLLM_LAYER_11") or download(SMOLLM) / "model.safetensors"


def seeded_checkpoint(folder, kind, seed=0, dtype=torch.bfloat16):
    """A two-layer Qwen3 ("dense") or Qwen3-MoE ("moe") with random weights and no tokenizer."""
    from transformers import AutoModelForCausalLM, Qwen3Config, Qwen3MoeConfig

    sizes = {
        "vocab_size": 512,
        "hidden_size": 256,
        "intermediate_size": 512,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "max_position_embeddings": 4096,
        "initializer_range": 0.05,
        "eos_token_id": 1,
    }
    experts = {
        "num_experts": 8,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 128,
        "norm_topk_prob": True,
    }
    config = Qwen3Config(**sizes) if kind == "dense" else Qwen3MoeConfig(**sizes, **experts)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.to(dtype).save_pretrained(folder)
    return folder


SIZES = {
    "vocab_size": 256,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Each one's own sizes, and how many of its layers are quantized.
ARCHITECTURES = {
    "phi3": ({}, 8),  # fused on disk
    "gemma2": ({"head_dim": 32, "hidden_act": "gelu_pytorch_tanh"}, 8),  # unnumbered prefixes
    "persimmon": ({}, 8),  # no prefixes, and reorders heads if the parameter has an output_dim
    "opt": ({"ffn_dim": 256, "word_embed_proj_dim": 128}, 8),  # a prefix that is not the name
    "gptj": ({"rotary_dim": 16}, 8),  # asks the config about KV-cache scales
    "mixtral": ({"num_local_experts": 4}, 6),  # SGLang has a second class without a fused MoE
}


def architecture_checkpoint(folder, kind, sizes, seed=0):
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **{**SIZES, **sizes}))
    model.bfloat16().save_pretrained(folder)
    return folder


def convert(source, target, *flags):
    from mxfp8_plugin.cli.main import main

    assert main(["quantize", str(source), str(target), "--device", "cpu", *flags]) == 0
    return target


def gpt_oss_checkpoint(folder):
    """With biases and clamps that matter."""
    from safetensors.torch import load_file, save_file

    sizes = {"num_local_experts": 4, "num_experts_per_tok": 4, "head_dim": 64, "swiglu_limit": 7.0}
    file = architecture_checkpoint(folder, "gpt_oss", sizes) / "model.safetensors"
    tensors = load_file(file)
    for name, tensor in tensors.items():
        if name.endswith("_proj_bias"):
            tensors[name] = torch.randn_like(tensor) * (3.0 if "gate_up" in name else 1.0)
        elif name.endswith("gate_up_proj"):
            tensors[name] = 20 * tensor
    save_file(tensors, file)
    return folder
