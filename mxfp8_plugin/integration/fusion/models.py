"""Finds the fusions in a Llama-style model, and installs them on its layer instances."""

from collections import Counter
from collections.abc import Collection
from enum import StrEnum
from functools import partial
from typing import Any

from torch import nn

from mxfp8_kernels.host import LONGEST_NORMALIZED_ROW
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.layers.linear import Mxfp8LinearMethod
from mxfp8_plugin.integration.layers.moe import Mxfp8MoEMethod
from mxfp8_plugin.runtime.fused import FusedLinear, FusedNorm, PrequantizedInput, skip_if_quantized

# The classes, inside sglang.srt.models, whose layers have the attributes that `Fuser` walks.
MODELS = {
    "llama.LlamaForCausalLM",
    "mistral.MistralForCausalLM",
    "mixtral.MixtralForCausalLM",
    "qwen2.Qwen2ForCausalLM",
    "qwen2_moe.Qwen2MoeForCausalLM",
    "qwen3.Qwen3ForCausalLM",
    "qwen3_moe.Qwen3MoeForCausalLM",
}


class Fusion(StrEnum):
    """Each is right only if the model's code keeps to the rule beside it."""

    ATTENTION_NORM = "the norm before attention"  # only qkv_proj reads the norm's output
    SPLIT_QUERIES = "the split query output"  # qkv_proj's output is only split
    MLP_NORM = "the norm before the MLP"  # only gate_up_proj reads the norm's output
    SWIGLU = "the SwiGLU epilogue"  # gate_up_proj feeds only the activation, and that down_proj
    EXPERTS_NORM = "the norm before the experts"  # nothing edits the norm's output in place


class Fuser:
    """Installs the chosen fusions wherever the consuming layer has folded weights."""

    def __init__(self, fusions: Collection[Fusion]) -> None:
        self._fusions = fusions
        self.installed: Counter[str] = Counter()

    def fuse(self, model: Any) -> None:
        for layer in model.model.layers:
            if "self_attn" not in layer._modules:  # a placeholder for another pipeline stage's
                continue
            self._attention(layer.input_layernorm, layer.self_attn)
            block = layer._modules.get("mlp") or layer.block_sparse_moe
            if hasattr(block, "experts"):
                self._experts(layer.post_attention_layernorm, block)
            elif gate_up := self._mlp(block):
                self._norm(Fusion.MLP_NORM, layer.post_attention_layernorm, gate_up.backend)

    # fusion/simulation.py overrides the next four methods.
    def set(self, owner: Any, name: str, value: Any) -> None:
        setattr(owner, name, value)

    def new_linear(self, method: Mxfp8LinearMethod, activation: Any) -> FusedLinear:
        return FusedLinear(method.weights[0].packed)

    def new_norm(self, norm: Any, backend: str, prequantized: PrequantizedInput | None) -> Any:
        return FusedNorm(norm, norm.variance_epsilon, backend, prequantized)

    def new_prequantized(self) -> PrequantizedInput:
        return PrequantizedInput()

    def _linear(self, layer: nn.Module, activation: Any = None) -> FusedLinear | None:
        method = getattr(layer, "quant_method", None)
        if not isinstance(method, Mxfp8LinearMethod) or method.weights[0].is_unfolded:
            return None
        self.set(method, "fused", self.new_linear(method, activation))
        return method.fused

    def _norm(
        self, fusion: Fusion, norm: Any, backend: str, prequantized: PrequantizedInput | None = None
    ) -> bool:
        if fusion not in self._fusions or not _is_plain_rms_norm(norm):
            return False
        self.set(norm, "forward", self.new_norm(norm, backend, prequantized))
        self.installed[fusion] += 1
        return True

    def _mlp(self, mlp: Any) -> FusedLinear | None:
        gate_up, down = self._linear(mlp.gate_up_proj, mlp.act_fn), self._linear(mlp.down_proj)
        is_swiglu = type(mlp.act_fn) is compat.get("silu_and_mul")
        if gate_up and down and is_swiglu and Fusion.SWIGLU in self._fusions:
            gate_up.gated = True
            self.installed[Fusion.SWIGLU] += 1
            self.set(mlp.act_fn, "forward", partial(skip_if_quantized, mlp.act_fn.forward))
        return gate_up

    def _attention(self, norm: Any, attention: Any) -> None:
        self._linear(attention.o_proj)
        if qkv := self._linear(attention.qkv_proj):
            self._norm(Fusion.ATTENTION_NORM, norm, qkv.backend)
            if Fusion.SPLIT_QUERIES in self._fusions and not _reads_whole_qkv(attention):
                qkv.queries = attention.q_size
                self.installed[Fusion.SPLIT_QUERIES] += 1

    def _experts(self, norm: Any, block: Any) -> None:
        if (shared := getattr(block, "shared_expert", None)) is not None:
            self._mlp(shared)
        method = block.experts.quant_method
        if isinstance(method, Mxfp8MoEMethod) and method.weights[0].packed().compute == "folded":
            prequantized, backend = self.new_prequantized(), method.weights[0].packed().backend
            if self._norm(Fusion.EXPERTS_NORM, norm, backend, prequantized):
                self.set(method, "prequantized", prequantized)


def _is_plain_rms_norm(norm: Any) -> bool:
    if type(norm) is not compat.get("rms_norm") or not norm.has_weight:
        return False
    variant = norm.cast_x_before_out_mul or norm.fp32_residual or norm.override_orig_dtype
    whole_row = norm.variance_size_override is None
    return not variant and whole_row and norm.hidden_size <= LONGEST_NORMALIZED_ROW


def _reads_whole_qkv(attention: Any) -> bool:
    """Qwen3's QK-norm kernels take qkv as one tensor. Switches on the layer turn them on."""
    switches = (name for name in vars(attention) if name.startswith("use_") and "qk_norm" in name)
    return any(getattr(attention, name) for name in switches)
