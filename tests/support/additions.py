"""Seeded models with a prediction head, a LoRA adapter, or columns that folding cannot keep."""

import copy
import json

import torch
from safetensors.torch import load_file, save_file

LARGE_COLUMNS = [3, 40]


def add_prediction_head(folder):
    """As DeepSeek-V3 and GLM-4 MoE store theirs: one more layer, here a copy of the last."""
    config, file = json.loads((folder / "config.json").read_text()), folder / "model.safetensors"
    tensors, depth, hidden = load_file(file), config["num_hidden_layers"], config["hidden_size"]
    last, head = f"model.layers.{depth - 1}.", f"model.layers.{depth}."
    own = {n.replace(last, head): t.clone() for n, t in tensors.items() if n.startswith(last)}
    for norm in ("enorm", "hnorm", "shared_head.norm"):
        own[f"{head}{norm}.weight"] = tensors["model.norm.weight"].clone()
    own[f"{head}eh_proj.weight"] = torch.eye(hidden, 2 * hidden, dtype=torch.bfloat16)
    save_file({**tensors, **own}, file)
    (folder / "config.json").write_text(json.dumps({**config, "num_nextn_predict_layers": 1}))
    return folder


def _matrices(model):
    """Views of each linear layer's weight, and of each expert's projections as if they were one."""
    for name, parameter in model.named_parameters():
        module, _, leaf = name.rpartition(".")
        if parameter.ndim == 2:
            yield module, parameter.data
        elif parameter.ndim == 3:
            parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
            for expert, matrix in enumerate(parameter.data):
                for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                    yield f"{module}.{expert}.{part}", rows


def add_adapter(model, folder, targets, rank=16, only_experts=False):
    """Writes a seeded adapter as PEFT does. Returns a copy of the model with it merged in."""
    merged, tensors, generator = copy.deepcopy(model), {}, torch.Generator().manual_seed(0)
    for name, weight in _matrices(merged):
        if name.endswith(targets) and (".experts." in name or not only_experts):
            shapes = (rank, weight.shape[1]), (len(weight), rank)
            a, b = ((0.06 * torch.randn(s, generator=generator)).bfloat16() for s in shapes)
            tensors[f"base_model.model.{name}.lora_A.weight"] = a
            tensors[f"base_model.model.{name}.lora_B.weight"] = b
            weight += 2 * b.float() @ a.float()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": targets}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged


def rescaled(model):
    """The same function, but some inputs of layer 1 are 2^18 smaller and their weights larger."""
    layer = model.model.layers[1]
    for norm in (layer.input_layernorm, layer.post_attention_layernorm):
        norm.weight.data[LARGE_COLUMNS] *= 2.0**-18
    for name, weight in layer.named_parameters():
        if any(part in name for part in ("q_proj", "k_proj", "v_proj", "gate", "up_proj")):
            weight.data[..., LARGE_COLUMNS] *= 2.0**18 if weight.ndim > 1 else 1
    return model
