"""The large models' classes, narrow and shallow, but with the heads that their GPU kernels take."""

import copy
import math
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from tokenizers.pre_tokenizers import ByteLevel
from transformers.models.deepseek_v4 import modeling_deepseek_v4

from support import more_models, zoo
from support.targets import DEVICE

IMAGE, VIDEO, IMAGE_START, IMAGE_END = 251, 252, 253, 254  # which no prompt of the tests holds


class Published(NamedTuple):
    text: dict  # changes to the text model in `more_models`
    quantized: str  # the layers that it serves in MXFP8, by the last part of their names
    flags: str = ""
    outer: dict = {}  # noqa: RUF012  # changes to the rest of the config
    selects: int = 0  # how many tokens its sparse attention reads
    fp8_indexer: bool = False  # whether SGLang rounds the queries and keys that select them
    fp8_cache: bool = False  # whether SGLang always rounds its KV cache


_WIDE = {"hidden_size": 256, "max_position_embeddings": 4096}
_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
_LATENT |= {"num_attention_heads": 16, "num_key_value_heads": 16, "moe_intermediate_size": 128}
_YARN = {**zoo.KINDS["deepseek_v3"].sizes["rope_parameters"]}
_YARN["original_max_position_embeddings"] = 1024
_DEEPSEEK = _LATENT | {"q_lora_rank": 256, "rope_parameters": _YARN}
_INDEXED = _DEEPSEEK | {"index_topk": 128}
_PLAIN_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_GLM5 = {"qk_nope_head_dim": 192, "v_head_dim": 256, "rope_parameters": _PLAIN_ROPE}
_GATED = {"head_dim": 256, "linear_num_key_heads": 4, "linear_num_value_heads": 8}
_MROPE = {**more_models.ROPE, "mrope_section": [11, 11, 10], "mrope_interleaved": True}
_QWEN3_5 = _GATED | {"rope_parameters": _MROPE}
_QWEN_EXPERTS = {"num_experts": 8, "moe_intermediate_size": 128}
_QWEN_EXPERTS["shared_expert_intermediate_size"] = 128
_QWEN_TOWER = {"vision_config": {"out_hidden_size": 256}, "vision_end_token_id": IMAGE_END}
_GEMMA4 = {"head_dim": 256, "global_head_dim": 512, "sliding_window": 64}
_GEMMA4_TOWER = {"vision_config": {"position_embedding_size": 64}, "image_token_id": IMAGE}
_GEMMA4_TOWER |= {"video_token_id": VIDEO, "boi_token_id": IMAGE_START, "eoi_token_id": IMAGE_END}
_MINIMAX_M3 = {
    "head_dim": 128,
    "num_attention_heads": 16,
    "rotary_dim": 64,
    "rope_parameters": {**_PLAIN_ROPE, "partial_rotary_factor": 0.5},
    "index_n_heads": 2,
    "index_topk_blocks": 4,
    "num_local_experts": 8,
    "intermediate_size": 128,
    "shared_intermediate_size": 128,
}
_MINIMAX_TOWER = {"image_token_index": IMAGE, "video_token_index": VIDEO}
_MINIMAX_TOWER |= {"vision_config": {"hidden_size": 160}, "projector_hidden_size": 256}
_DEEPSEEK_V4 = {"num_attention_heads": 64, "o_groups": 8, "o_lora_rank": 128, "q_lora_rank": 256}
_DEEPSEEK_V4 |= {"moe_intermediate_size": 256, "rope_parameters": more_models.YARN}
_DEEPSEEK_V4["swiglu_limit"] = 1.0  # so that it acts

_TRITON = "--attention-backend triton"  # needs no build of FlashAttention for the case
_RECURRENT = f"{_TRITON} --disable-radix-cache --linear-attn-prefill-backend triton"
_TOWER = "--mm-attention-backend sdpa"
_GEMMA4_FLAGS = f"{_TRITON} {_TOWER}"
# SGLang's own top-k kernel selects 2,048 tokens and no other number.
_SPARSE = "--dsa-decode-backend flashmla_sparse --dsa-topk-backend torch --kv-cache-dtype bfloat16"
# Kimi's image processor is code in its makers' repository.
_NO_IMAGES = '--json-model-override-args {"language_model_only":true}'

_MLP, _ATTENTION = "gate_up_proj down_proj", "qkv_proj o_proj"
_DELTA = f"in_proj_qkvz out_proj {_ATTENTION}"
_MLA = f"fused_qkv_a_proj_with_mqa q_b_proj o_proj {_MLP} experts"
PUBLISHED = {
    "minimax_m3_vl": Published(
        _MINIMAX_M3,
        f"{_ATTENTION} index_qkv_proj {_MLP} experts",
        _TOWER,
        _MINIMAX_TOWER,
        selects=512,
    ),
    "deepseek_v32": Published(_INDEXED, f"{_MLA} wq_b", _SPARSE, selects=128, fp8_indexer=True),
    "glm5": Published(_INDEXED | _GLM5, f"{_MLA} wq_b", _SPARSE, selects=128, fp8_indexer=True),
    "deepseek_v4": Published(
        _DEEPSEEK_V4,
        "wqkv_a wq_b wo_b experts",
        "--swa-full-tokens-ratio 0.5",
        selects=2048,
        fp8_indexer=True,
        fp8_cache=True,
    ),
    "qwen3_5": Published(_QWEN3_5, f"{_DELTA} {_MLP}", _RECURRENT, _QWEN_TOWER),
    "qwen3_5_moe": Published(
        _QWEN3_5 | _QWEN_EXPERTS, f"{_DELTA} experts", _RECURRENT, _QWEN_TOWER
    ),
    "qwen3_next": Published(_GATED | _QWEN_EXPERTS, f"{_DELTA} experts", _RECURRENT),
    "llama4": Published(
        {
            "head_dim": 128,
            "intermediate_size": 128,
            "num_hidden_layers": 4,
            "attention_chunk_size": 1024,
        },
        f"{_ATTENTION} {_MLP} experts",
    ),
    "gemma4": Published(_GEMMA4, f"{_ATTENTION} {_MLP}", _GEMMA4_FLAGS, _GEMMA4_TOWER),
    "gemma4_moe": Published(
        _GEMMA4 | {"num_experts": 8, "moe_intermediate_size": 128},
        f"{_ATTENTION} {_MLP} experts",
        _GEMMA4_FLAGS,
        _GEMMA4_TOWER,
    ),
    "kimi_k25": Published(_DEEPSEEK, _MLA, f"{_TRITON} {_NO_IMAGES}"),
    "kimi_linear": Published(
        _LATENT | {"linear_num_heads": 8, "routed_scaling_factor": 2.5},
        f"{_ATTENTION} q_proj kv_a_proj_with_mqa {_MLP} experts",
        _RECURRENT,
    ),
}


@torch.no_grad()
def balanced(model):
    """Lets no projection amplify its input, or wide attention would drown out the other layers."""
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 2 and "_proj" in name:
            tensor /= 2 ** max(0, round(math.log2(tensor.shape[1] / 256) / 2))
        elif model.config.model_type == "gemma4" and name.endswith("q_norm.weight"):
            tensor /= 4 if "vision" in name else 16  # its attention has no scale of its own
        elif name.endswith("tid2eid"):
            scores = torch.rand(len(tensor), 8, generator=torch.Generator().manual_seed(0))
            tensor.copy_(scores.topk(tensor.shape[1]).indices)
    return model


def build(name, seed=0):
    sizes, kind = copy.deepcopy(more_models.MORE[name][1]), PUBLISHED[name]
    sizes.get("text_config", sizes).update(_WIDE | kind.text)
    for key, value in kind.outer.items():
        sizes[key] = sizes[key] | value if isinstance(value, dict) else value
    model = balanced(more_models.build(name, seed, sizes))
    if name == "minimax_m3_vl":  # its tower's RoPE has three axes in SGLang and two in transformers
        for key, tensor in model.model.vision_tower.state_dict().items():
            tensor *= "q_proj" not in key
    return model


def _tokenizer(special, **roles):
    """With `special` as the tokens from IMAGE on."""
    symbols = sorted(ByteLevel.alphabet())
    symbols[IMAGE : IMAGE + len(special)] = special
    vocabulary = {symbol: index for index, symbol in enumerate(symbols)}
    tokenizer = transformers.Qwen2Tokenizer(vocab=vocabulary, merges=[], chat_template="-", **roles)
    tokenizer.add_tokens(special, special_tokens=True)
    return tokenizer


def processor(name):
    """SGLang starts a class with a tower only if it finds a processor."""
    if name == "minimax_m3_vl":
        words = "image", "video", "start of image", "end of image"
        return transformers.MiniMaxM3VLProcessor(
            transformers.MiniMaxM3VLImageProcessor(),
            _tokenizer([f"]<]{word}[>[" for word in words]),
            transformers.MiniMaxM3VLVideoProcessor(),
        )
    if name.startswith("qwen3_5"):
        words = "image_pad", "video_pad", "vision_start", "vision_end"
        return transformers.Qwen3VLProcessor(
            transformers.Qwen2VLImageProcessor(patch_size=4),
            _tokenizer([f"<|{word}|>" for word in words]),
            transformers.Qwen3VLVideoProcessor(patch_size=4),
        )
    if name.startswith("gemma4"):
        special = ["<|image|>", "<|video|>", "<|image>", "<image|>"]
        roles = {"image_token": special[0], "boi_token": special[2], "eoi_token": special[3]}
        roles |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
        return transformers.Gemma4Processor(
            transformers.Gemma4AudioFeatureExtractor(),
            transformers.Gemma4ImageProcessor(max_soft_tokens=70),
            _tokenizer(special, extra_special_tokens=roles),
            transformers.Gemma4VideoProcessor(),
        )
    return None


def save(model, name, folder):
    more_models.save(model, name, folder)
    if images := processor(name):
        images.save_pretrained(folder)
    if name == "minimax_m3_vl":  # SGLang has its own processor, whose defaults are the same
        (folder / "preprocessor_config.json").write_text("{}")
    return folder


def rounded(model, tower=False):
    """With the projections that the plugin keeps in 16 bits left as they are."""
    kept = r"kv_b_proj|o_a_proj|weights_proj|compressor\.(indexer\.)?(kv|gate)_proj|router|visual"
    return zoo.rounded(model, kept + r"|\.(b|[fg]_[ab])_proj" + "|vision" * (not tower))


def reading_everything(model):
    """A copy whose sparse attention selects every token."""
    model = copy.deepcopy(model)
    for module in model.modules():
        for budget in {"index_topk", "topk_blocks"} & set(vars(module)):
            setattr(module, budget, 1 << 20)
    return model


def _attention_by_rows(module, query, key, value, mask, *args, whole, **options):
    """DeepSeek-V4's scores for all queries at once would take ten gigabytes."""
    pairs = zip(query.split(256, 2), mask.split(256, 2), strict=True)
    parts = [whole(module, rows, key, value, seen, *args, **options)[0] for rows, seen in pairs]
    return torch.cat(parts, 1), None


def on_device(model, **inputs):
    """For `Replies.by`. The long prompts would take minutes on a CPU."""
    whole = modeling_deepseek_v4.eager_attention_forward
    by_rows = partial(_attention_by_rows, whole=whole)
    inputs = {key: tensor.to(DEVICE) for key, tensor in inputs.items()}

    def forward(ids):
        with (
            mock.patch.object(modeling_deepseek_v4, "eager_attention_forward", by_rows),
            torch.backends.cudnn.flags(allow_tf32=False),
        ):
            logits = model.to(DEVICE)(input_ids=ids.to(DEVICE), use_cache=False, **inputs).logits
        return SimpleNamespace(logits=logits.cpu())

    return forward
