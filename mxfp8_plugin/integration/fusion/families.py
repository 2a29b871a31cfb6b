"""The fusions, the model classes that get them, and the pattern of each one's decoder layers."""

from enum import StrEnum
from functools import reduce
from typing import Any, NamedTuple

from torch import nn

from mxfp8_plugin.integration import compat


class Fusion(StrEnum):
    """Each is right only if the model's code keeps to the rule beside it."""

    ROPE = "RoPE and the KV store"  # attention does just what `FusedAttention` does
    ATTENTION_NORM = "the norm before attention"  # only qkv_proj reads the norm's output
    SHARED_NORM = "the norm before two projections"  # nothing edits the norm's output in place
    SPLIT_QUERIES = "the split query output"  # without ROPE: qkv_proj's output is only split
    MLP_NORM = "the norm before the MLP"  # only gate_up_proj reads the norm's output
    SWIGLU = "the activation epilogue"  # gate_up_proj feeds only the activation, and that down_proj
    EXPERTS_NORM = "the norm before the experts"  # nothing edits the norm's output in place
    ROUTER = "the router"  # nor the gate's, and the top-k is the one that its settings describe


class Gate(NamedTuple):
    """How an MoE block gets its logits, which are its input times `gate.weight`."""

    call: str = "gate.forward"
    returns_pair: bool = True  # the logits and no bias, as a linear layer does
    float_logits: bool = False
    reads_copy: bool = False  # whether it is called with a float32 copy of the block's input


class Family(NamedTuple):
    """A layer is `input_layernorm` and attention, and then blocks that each follow a norm.

    A block is an MLP, or an MoE layer with a `topk` and `experts`. The strings are paths of
    attributes, and a layer may lack any of them.
    """

    decoder: str = "model"  # which has the `layers`
    # What has qkv_proj and o_proj: "" is the layer itself. None leaves attention as it is.
    attention: str | None = "self_attn"
    attention_arguments: tuple[str, ...] = ()  # its attributes that the attention kernel takes
    # In a layer that has the second of these, both read `input_layernorm`'s output.
    two_readers: tuple[str, str] | None = None
    blocks: tuple[tuple[str, str], ...] = (("post_attention_layernorm", "mlp"),)
    shared_experts: str = "shared_expert"  # an MLP in the MoE layer
    # While this switch is on, an MLP has GPT-OSS's clamped SwiGLU and tries a kernel of its own.
    clamp_switch: str | None = None
    gate: Gate = Gate()
    breaks: tuple[Fusion, ...] = ()  # the fusions whose rule the code does not keep


_LLAMA = Family()
_SPARSE_BLOCK = (("post_attention_layernorm", "block_sparse_moe"),)
_GLM = Family(shared_experts="shared_experts", gate=Gate(returns_pair=False, float_logits=True))
_DEEPSEEK = _GLM._replace(attention=None)
_MINIMAX_M3 = Family(
    two_readers=("self_attn.qkv_proj", "self_attn.index_qkv_proj"),
    shared_experts="shared_experts",
    clamp_switch="fuse_swiglu_oai_mxfp8",
    gate=Gate(compat.MINIMAX_M3_LOGITS, returns_pair=False, float_logits=True),
    breaks=(Fusion.SPLIT_QUERIES,),  # its own RoPE kernel takes qkv whole
)
_QWEN3_NEXT = Family(
    attention="",
    two_readers=("linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"),
    breaks=(Fusion.ROPE, Fusion.SPLIT_QUERIES),  # each query head is followed by its output's gate
)
_GEMMA2 = Family(blocks=(("pre_feedforward_layernorm", "mlp"),))
# The decoder computes the angles. Attention has a table too, but it lacks the RoPE scaling.
_GEMMA3 = _GEMMA2._replace(breaks=(Fusion.ROPE,))
# Attention also normalizes the values, and the router has a norm of its own.
_GEMMA4 = Family(
    blocks=(*_GEMMA2.blocks, ("pre_feedforward_layernorm_2", "moe")),
    breaks=(Fusion.ROPE, Fusion.ROUTER),
)

# By class, inside sglang.srt.models. Each file must also be in contract/tested.py's list.
FAMILIES = {
    "llama.LlamaForCausalLM": _LLAMA,
    "mistral.MistralForCausalLM": _LLAMA,
    "mixtral.MixtralForCausalLM": Family(blocks=_SPARSE_BLOCK),
    "qwen2.Qwen2ForCausalLM": _LLAMA,
    "qwen2_moe.Qwen2MoeForCausalLM": _LLAMA,
    "qwen2_vl.Qwen2VLForConditionalGeneration": _LLAMA,
    "qwen2_5_vl.Qwen2_5_VLForConditionalGeneration": _LLAMA,
    "qwen3.Qwen3ForCausalLM": _LLAMA,
    "qwen3_moe.Qwen3MoeForCausalLM": _LLAMA,
    "qwen3_vl.Qwen3VLForConditionalGeneration": _LLAMA,
    "qwen3_vl_moe.Qwen3VLMoeForConditionalGeneration": _LLAMA,
    "qwen3_next.Qwen3NextForCausalLM": _QWEN3_NEXT,
    "qwen3_5.Qwen3_5ForConditionalGeneration": _QWEN3_NEXT,
    "qwen3_5.Qwen3_5MoeForConditionalGeneration": _QWEN3_NEXT,
    "qwen3_5_text.Qwen3_5ForCausalLM": _QWEN3_NEXT,
    "qwen3_5_text.Qwen3_5MoeForCausalLM": _QWEN3_NEXT,
    "glm4_moe.Glm4MoeForCausalLM": _GLM,
    "glm4_moe.GlmMoeDsaForCausalLM": _DEEPSEEK,
    "glm4_moe_lite.Glm4MoeLiteForCausalLM": _DEEPSEEK,
    "deepseek_v2.DeepseekV2ForCausalLM": _DEEPSEEK,
    "deepseek_v2.DeepseekV3ForCausalLM": _DEEPSEEK,
    "deepseek_v2.DeepseekV32ForCausalLM": _DEEPSEEK,
    "kimi_k25.KimiK25ForConditionalGeneration": _DEEPSEEK._replace(decoder="language_model.model"),
    "kimi_linear.KimiLinearForCausalLM": _DEEPSEEK._replace(gate=Gate()),
    "minimax_m2.MiniMaxM2ForCausalLM": Family(
        blocks=_SPARSE_BLOCK, gate=Gate(float_logits=True, reads_copy=True)
    ),
    "minimax_m3.MiniMaxM3SparseForCausalLM": _MINIMAX_M3,
    "minimax_m3_vl.MiniMaxM3SparseForConditionalGeneration": _MINIMAX_M3,
    "gemma.GemmaForCausalLM": _LLAMA,
    "gemma2.Gemma2ForCausalLM": _GEMMA2,
    "gemma3_causal.Gemma3ForCausalLM": _GEMMA3,
    "gemma3_mm.Gemma3ForConditionalGeneration": _GEMMA3._replace(decoder="language_model.model"),
    "gemma4_causal.Gemma4ForCausalLM": _GEMMA4,
    "gemma4_mm.Gemma4ForConditionalGeneration": _GEMMA4._replace(decoder="language_model"),
    # Its gate has a bias.
    "gpt_oss.GptOssForCausalLM": Family(attention_arguments=("sinks",), breaks=(Fusion.ROUTER,)),
}


def part(owner: Any, path: str) -> Any:
    """The attribute at a dotted path, or None if it is missing."""
    names = filter(None, path.split("."))
    return reduce(lambda found, name: getattr(found, name, None), names, owner)


def family_of(model: nn.Module) -> Family | None:
    """None also for a server that holds only a model's vision encoder."""
    cls = type(model)
    family = FAMILIES.get(f"{cls.__module__}.{cls.__name__}".removeprefix("sglang.srt.models."))
    return family if family and part(model, family.decoder) is not None else None
