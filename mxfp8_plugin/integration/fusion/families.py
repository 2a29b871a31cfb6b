"""The model classes that are fused, and the pattern that each one's decoder layers follow."""

from typing import NamedTuple

from torch import nn


class Family(NamedTuple):
    """A layer is `input_layernorm`, `self_attn`, `post_attention_layernorm`, and then a block.

    The block is an MLP, or an MoE layer with a `gate`, a `topk` and `experts`.
    """

    block: str = "mlp"
    shared_experts: str = "shared_expert"  # an MLP in the MoE layer, if the model has one
    # Whether attention is qkv_proj, optional head norms, RoPE, the attention kernel and o_proj.
    plain_attention: bool = True
    # Whether the gate returns float32 logits. If not, it is a linear layer and returns a pair.
    float_logits: bool = False


_LLAMA = Family()
_GLM = Family(shared_experts="shared_experts", float_logits=True)

# By class, inside sglang.srt.models. Each file must also be in contract/tested.py's list.
FAMILIES = {
    "llama.LlamaForCausalLM": _LLAMA,
    "mistral.MistralForCausalLM": _LLAMA,
    "mixtral.MixtralForCausalLM": Family(block="block_sparse_moe"),
    "qwen2.Qwen2ForCausalLM": _LLAMA,
    "qwen2_moe.Qwen2MoeForCausalLM": _LLAMA,
    "qwen3.Qwen3ForCausalLM": _LLAMA,
    "qwen3_moe.Qwen3MoeForCausalLM": _LLAMA,
    "glm4_moe.Glm4MoeForCausalLM": _GLM,
    "deepseek_v2.DeepseekV3ForCausalLM": _GLM._replace(plain_attention=False),
}


def family_of(model: nn.Module) -> Family | None:
    cls = type(model)
    return FAMILIES.get(f"{cls.__module__}.{cls.__name__}".removeprefix("sglang.srt.models."))
