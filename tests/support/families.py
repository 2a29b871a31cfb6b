"""A seeded model of every class that is fused, at any size."""

import copy
from unittest import mock

from safetensors.torch import load_file, save_file

from support import more_models, zoo
from support.dialects import edit_json
from support.models import SIZES


def _text_of(name):
    return more_models.MORE[name][1]["text_config"]


_LATENT = SIZES | zoo.KINDS["deepseek_v3"].sizes
_SOFTMAX = {"scoring_func": "softmax", "topk_method": "group_limited_greedy"}
_TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
_TOWER |= {"num_hidden_layers": 1, "image_size": 28, "patch_size": 14, "vision_use_head": False}
# As the published Gemma 3 has it. SGLang's table of angles ignores it.
_SCALED = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
_QWEN2_VL = more_models.MORE["qwen2_5_vl"][1] | {
    "vision_config": {"depth": 1, "embed_dim": 64, "num_heads": 2, "hidden_size": 128}
    | {"in_chans": 3}
}
# SGLang adds these two keys only to the config of a Gemma 4 with towers.
_UNIFORM = {"swa_head_dim": 32, "swa_num_key_value_heads": 2}
_UNIFORM |= {"global_head_dim": 32, "hidden_size_per_layer_input": 0}
# The classes that no other test builds, in the form of `more_models.MORE`.
_OWN = {
    "deepseek_v2": ("DeepseekV2ForCausalLM", _LATENT | _SOFTMAX | {"norm_topk_prob": False}),
    "glm4_moe_lite": ("Glm4MoeLiteForCausalLM", _LATENT | {"q_lora_rank": 64}),
    "qwen2_vl": ("Qwen2VLForConditionalGeneration", _QWEN2_VL),
    "qwen3_5_text": ("Qwen3_5ForCausalLM", _text_of("qwen3_5")),
    "qwen3_5_moe_text": ("Qwen3_5MoeForCausalLM", _text_of("qwen3_5_moe")),
    "gemma3_mm": (
        "Gemma3ForConditionalGeneration",
        {
            "text_config": SIZES | zoo.KINDS["gemma3"].sizes | {"rope_parameters": _SCALED},
            "vision_config": _TOWER,
            "mm_tokens_per_image": 4,
        },
    ),
    "gemma4_text": ("Gemma4ForCausalLM", _text_of("gemma4") | _UNIFORM),
}


def build(name, seed=0, outer=None, **sizes):
    """`sizes` changes the text model's config, and `outer` the rest."""
    if name in zoo.KINDS:
        return zoo.build(name, seed, **sizes)
    model_class, config = copy.deepcopy((more_models.MORE | _OWN)[name])
    window = {"sliding_window": 64} if name.startswith("gemma") else {}
    config.get("text_config", config).update(window | sizes)
    for key, value in (outer or {}).items():
        config[key] = config[key] | value if isinstance(value, dict) else value
    with mock.patch.dict(more_models.MORE, {name: (model_class, config)}):
        return more_models.build(name, seed)


def save(model, name, folder, served="bfloat16"):
    def set_type(config):
        config["dtype"] = config.get("text_config", {})["dtype"] = served

    edit_json(more_models.save(model, name, folder) / "config.json", set_type)
    if name == "gemma3_mm":  # as published
        tensors, tower = load_file(folder / "model.safetensors"), "vision_tower."
        tensors = {key.replace(tower, f"{tower}vision_model."): t for key, t in tensors.items()}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder
