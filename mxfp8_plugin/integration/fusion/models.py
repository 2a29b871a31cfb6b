"""Finds the fusions in a model of a known family, and installs them on its layer instances."""

from collections import Counter
from collections.abc import Collection
from enum import StrEnum
from functools import partial
from typing import Any

from torch import nn

from mxfp8_kernels.host import LONGEST_NORMALIZED_ROW, SWIGLU
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.fusion import router
from mxfp8_plugin.integration.fusion.attention import FusedAttention, has_plain_rope, head_norms
from mxfp8_plugin.integration.fusion.families import Family
from mxfp8_plugin.integration.layers.linear import Mxfp8LinearMethod
from mxfp8_plugin.integration.layers.moe import Mxfp8MoEMethod
from mxfp8_plugin.runtime.fused import FusedLinear, FusedNorm, skip_if_gated
from mxfp8_plugin.runtime.fused_moe import MoeInput


class Fusion(StrEnum):
    """Each is right only if the model's code keeps to the rule beside it."""

    ATTENTION_NORM = "the norm before attention"  # only qkv_proj reads the norm's output
    ROPE = "RoPE and the KV store"  # attention does just what `FusedAttention` does
    SPLIT_QUERIES = "the split query output"  # without ROPE: qkv_proj's output is only split
    MLP_NORM = "the norm before the MLP"  # only gate_up_proj reads the norm's output
    SWIGLU = "the SwiGLU epilogue"  # gate_up_proj feeds only the activation, and that down_proj
    EXPERTS_NORM = "the norm before the experts"  # nothing edits the norm's output in place
    ROUTER = "the router"  # nor the gate's, and the top-k is the one that its settings describe


class Fuser:
    """Installs the chosen fusions wherever the consuming layer's weights allow them."""

    def __init__(self, family: Family, fusions: Collection[Fusion]) -> None:
        self._family, self._fusions = family, fusions
        self.installed: Counter[str] = Counter()

    def fuse(self, model: Any) -> None:
        for layer in model.model.layers:
            if "self_attn" not in layer._modules:  # a placeholder for another pipeline stage's
                continue
            if self._family.plain_attention:
                self._attention(layer.input_layernorm, layer.self_attn)
            norm, block = layer.post_attention_layernorm, getattr(layer, self._family.block)
            if hasattr(block, "experts"):
                self._experts(norm, block)
            elif (gate_up := self._mlp(block)) and self._takes(Fusion.MLP_NORM, norm):
                self.fuse_norm(norm, gate_up)

    # fusion/simulation.py overrides the next five methods.
    def set(self, owner: Any, name: str, value: Any) -> None:
        setattr(owner, name, value)

    def new_linear(self, layer: Any, activation: Any) -> FusedLinear:
        return FusedLinear(layer, layer.quant_method.weights[0].packed)

    def new_moe_input(self, method: Mxfp8MoEMethod) -> MoeInput:
        return MoeInput(method.weights[0].packed())

    def fuse_norm(self, norm: Any, reader: FusedLinear | MoeInput) -> None:
        self.set(norm, "forward", FusedNorm(norm, norm.variance_epsilon, reader.normalize))

    def fuse_router(self, block: Any, fused: MoeInput) -> None:
        gate, top_k = block.gate, block.topk
        fused.router = router.router_of(block, self._family)
        self.set(gate, "forward", partial(router.gate, fused, self._family, gate.forward))
        self.set(top_k, "forward", partial(router.top_k, fused, top_k, top_k.forward))

    def _takes(self, fusion: Fusion, *norms: Any) -> bool:
        """Whether the fusion is chosen and can replace these norms. If so, it is counted."""
        if takes := fusion in self._fusions and all(map(_is_plain_rms_norm, norms)):
            self.installed[fusion] += 1
        return takes

    def _linear(self, layer: nn.Module, activation: Any = None) -> FusedLinear | None:
        method = getattr(layer, "quant_method", None)
        if not isinstance(method, Mxfp8LinearMethod) or method.weights[0].is_unfolded:
            return None
        self.set(method, "fused", self.new_linear(layer, activation))
        return method.fused

    def _mlp(self, mlp: Any) -> FusedLinear | None:
        gate_up, down = self._linear(mlp.gate_up_proj, mlp.act_fn), self._linear(mlp.down_proj)
        is_swiglu = type(mlp.act_fn) is compat.get("silu_and_mul")
        is_swiglu = is_swiglu and getattr(mlp, "swiglu_limit", None) is None
        if gate_up and down and is_swiglu and self._takes(Fusion.SWIGLU):
            gate_up.activation = SWIGLU
            self.set(mlp.act_fn, "forward", partial(skip_if_gated, mlp.act_fn.forward))
        return gate_up

    def _attention(self, norm: Any, attention: Any) -> None:
        self._linear(attention.o_proj)
        qkv = self._linear(attention.qkv_proj)
        if qkv and self._takes(Fusion.ATTENTION_NORM, norm):
            self.fuse_norm(norm, qkv)
        norms = head_norms(attention)
        is_plain = has_plain_rope(attention) and len({n.variance_epsilon for n in norms}) < 2
        if is_plain and self._takes(Fusion.ROPE, *norms):
            self.set(attention, "forward", FusedAttention(attention))
        elif qkv and not _reads_whole_qkv(attention) and self._takes(Fusion.SPLIT_QUERIES):
            qkv.queries = attention.q_size

    def _experts(self, norm: Any, block: Any) -> None:
        if (shared := getattr(block, self._family.shared_experts, None)) is not None:
            self._mlp(shared)
        method = block.experts.quant_method
        if not isinstance(method, Mxfp8MoEMethod) or method.weights[0].is_unfolded:
            return
        fused = self.new_moe_input(method)
        quantizes = fused.quantizes and self._takes(Fusion.EXPERTS_NORM, norm)
        routes = fused.gemv and router.has_plain_gate(block) and self._takes(Fusion.ROUTER, norm)
        fused.quantizes = quantizes
        if quantizes:
            self.set(method, "prequantized", fused.operand)
        if routes:
            self.fuse_router(block, fused)
        if quantizes or routes:
            self.fuse_norm(norm, fused)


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
