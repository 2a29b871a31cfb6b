"""Seeded models whose kernels or processors need a GPU, so that on a CPU they are only loaded."""

import json
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

from support import zoo
from support.models import ARCHITECTURES, SIZES

_TOKENS = {"image_token_id": 251, "video_token_id": 252, "vision_start_token_id": 253}
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
_TOWER = {"depth": 1, "hidden_size": 64, "num_heads": 2, "out_hidden_size": 128, "patch_size": 4}
_TOWER |= {"intermediate_size": 128}
_QWEN3_TOWER = {**_TOWER, "deepstack_visual_indexes": [0], "num_position_embeddings": 16}
_QWEN3_TEXT = {**SIZES, "head_dim": 32, "rope_parameters": {**_ROPE, "mrope_interleaved": True}}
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


# Each one's class in transformers, and its config.
MORE = {
    "qwen3_5": ("Qwen3_5ForConditionalGeneration", _qwen(_QWEN3_5, _QWEN3_5_TOWER)),
    "qwen3_5_moe": (
        "Qwen3_5MoeForConditionalGeneration",
        _qwen(_QWEN3_5 | _QWEN3_5_EXPERTS, _QWEN3_5_TOWER),
    ),
    "glm5": ("GlmMoeDsaForCausalLM", SIZES | _GLM5),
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
        _qwen({**SIZES, "rope_parameters": _ROPE}, {**_TOWER, "fullatt_block_indexes": [0]}),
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


def build(name, seed=0):
    if name in zoo.KINDS:
        return zoo.build(name, seed)
    if name in OTHERS:
        config = transformers.AutoConfig.for_model(name, **{**SIZES, **OTHERS[name]})
        return zoo.seeded(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, seed)
    model_class = getattr(transformers, MORE[name][0])
    return zoo.seeded(
        model_class, model_class.config_class(**json.loads(json.dumps(MORE[name][1]))), seed
    )


def save(model, name, folder):
    """As the model's makers publish it, which is not always how transformers saves it."""
    file = zoo.save(model, name, folder) / "model.safetensors"
    tensors = {key: tensor.clone() for key, tensor in load_file(file).items()}
    stacks = {key: t.bfloat16() for key, t in model.state_dict().items() if ".experts." in key}
    if name.startswith("qwen3_vl_moe"):
        tensors |= {key: stack.mT.contiguous() for key, stack in stacks.items()}
    elif name == "qwen3_5_moe":
        tensors = {key: t for key, t in tensors.items() if ".experts." not in key} | stacks
    save_file(tensors, file, {"format": "pt"})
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
        stack.enter_context(mock.patch("gc.collect"))  # most of a small model's start-up
        yield
