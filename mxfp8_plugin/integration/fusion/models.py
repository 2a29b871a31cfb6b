"""Pairs norms, projections and activations, instance by instance, in models whose code we know.

In these, nothing but the projection reads a norm's output, and nothing but down_proj the gate's.
"""

from functools import partial
from typing import Any

from sglang.srt.layers.activation import SiluAndMul
from sglang.srt.layers.layernorm import RMSNorm
from torch import nn

from mxfp8_kernels.formats import LONGEST_NORMALIZED_ROW
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.layers.linear import Mxfp8LinearMethod
from mxfp8_plugin.integration.layers.moe import Mxfp8MoEMethod
from mxfp8_plugin.runtime.fused import FusedLinear, FusedNorm, PrequantizedInput, skip_if_quantized

_MODELS = {
    "llama.LlamaForCausalLM",
    "mistral.MistralForCausalLM",
    "mixtral.MixtralForCausalLM",
    "qwen2.Qwen2ForCausalLM",
    "qwen2_moe.Qwen2MoeForCausalLM",
    "qwen3.Qwen3ForCausalLM",
    "qwen3_moe.Qwen3MoeForCausalLM",
}
# With other values, some code wraps or moves the layers, or reads what passes between them.
_PLAIN_FLAGS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("attn_dp_size", "attn_cp_size"), (1, None)),
    "offload_group_size": (-1, 0, None),
    "cpu_offload_gb": (0,),
    **dict.fromkeys(
        (
            "debug_tensor_dump_output_folder",
            "enable_attn_tp_input_scattered",
            "enable_deterministic_inference",
            "enable_layernorm_sp",
            "enable_lora",
            "enable_prefill_cp",
            "enable_torch_compile",
            "enable_two_batch_overlap",
            "forward_hooks",
            "moe_dense_tp_size",
            "msprobe_dump_config",
        ),
        (False, None, []),
    ),
}


def why_not(model: nn.Module) -> str | None:
    name = f"{type(model).__module__}.{type(model).__name__}".removeprefix("sglang.srt.models.")
    if name not in _MODELS:
        return "in this model"
    flags = compat.worker_flags()
    unusual = (flag for flag, plain in _PLAIN_FLAGS.items() if getattr(flags, flag) not in plain)
    return next((f"with --{flag.replace('_', '-')}" for flag in unusual), None)


def _fused_linear(layer: Any) -> FusedLinear | None:
    method = getattr(layer, "quant_method", None)
    if not isinstance(method, Mxfp8LinearMethod) or method.weights[0].is_unfolded:
        return None
    method.fused = FusedLinear(method.weights[0].packed)
    return method.fused


def _fuse_norm(norm: Any, backend: str, prequantized: PrequantizedInput | None = None) -> bool:
    plain = type(norm) is RMSNorm and norm.has_weight and norm.variance_size_override is None
    if not plain or norm.cast_x_before_out_mul or norm.fp32_residual or norm.override_orig_dtype:
        return False
    if norm.hidden_size > LONGEST_NORMALIZED_ROW:
        return False
    norm.forward = FusedNorm(norm, norm.variance_epsilon, backend, prequantized)
    return True


def _fuse_mlp(mlp: Any) -> FusedLinear | None:
    gate_up, down = _fused_linear(mlp.gate_up_proj), _fused_linear(mlp.down_proj)
    if gate_up and down and type(mlp.act_fn) is SiluAndMul:
        gate_up.gated = True
        mlp.act_fn.forward = partial(skip_if_quantized, mlp.act_fn.forward)
    return gate_up


def _fuse_attention(norm: Any, attention: Any) -> None:
    _fused_linear(attention.o_proj)
    if qkv := _fused_linear(attention.qkv_proj):
        _fuse_norm(norm, qkv.backend)
        if not (hasattr(attention, "q_norm") and compat.qk_norm_may_read_whole_qkv()):
            qkv.queries = attention.q_size


def _fuse_experts(norm: Any, block: Any) -> None:
    if (shared := getattr(block, "shared_expert", None)) is not None:
        _fuse_mlp(shared)
    method = block.experts.quant_method
    if isinstance(method, Mxfp8MoEMethod) and method.weights[0].packed().compute == "folded":
        prequantized = PrequantizedInput()
        if _fuse_norm(norm, method.weights[0].packed().backend, prequantized):
            method.prequantized = prequantized


def fuse(model: Any) -> None:
    """Once, for a model on folded weights that `why_not` has nothing against."""
    for layer in model.model.layers:
        if "self_attn" not in layer._modules:  # another pipeline stage's
            continue
        _fuse_attention(layer.input_layernorm, layer.self_attn)
        block = layer._modules.get("mlp") or layer.block_sparse_moe
        if hasattr(block, "experts"):
            _fuse_experts(layer.post_attention_layernorm, block)
        elif gate_up := _fuse_mlp(block):
            _fuse_norm(layer.post_attention_layernorm, gate_up.backend)
