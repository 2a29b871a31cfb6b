"""Finds the fusions in a model of a known family, and installs them on its layer instances."""

from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import Any

from torch import nn

from mxfp8_plugin.integration.fusion import router
from mxfp8_plugin.integration.fusion.attention import FusedAttention, has_plain_rope
from mxfp8_plugin.integration.fusion.families import Family, Fusion, part
from mxfp8_plugin.integration.fusion.operators import NormForm, activation_of, norm_form
from mxfp8_plugin.integration.layers.linear import Mxfp8LinearMethod
from mxfp8_plugin.integration.layers.moe import Mxfp8MoEMethod
from mxfp8_plugin.runtime.fused import FusedLinear, FusedNorm, SharedInput, skip_if_gated
from mxfp8_plugin.runtime.fused_moe import MoeInput, Precomputed

Reader = FusedLinear | SharedInput | MoeInput


class Fuser:
    """Installs the chosen fusions wherever the consuming layer's weights allow them."""

    def __init__(self, family: Family, fusions: Collection[Fusion]) -> None:
        self._family, self._fusions = family, set(fusions).difference(family.breaks)
        self.installed: Counter[str] = Counter()
        self.left_out: set[Fusion] = set()  # those that some layer's weights would have allowed

    def fuse(self, model: Any) -> None:
        for layer in part(model, self._family.decoder).layers:
            if "input_layernorm" not in layer._modules:  # stands for another pipeline stage's
                continue
            self._mixer(layer)
            for paths in self._family.blocks:
                norm, block = (part(layer, path) for path in paths)
                if hasattr(block, "experts"):
                    self._experts(norm, block)
                elif block is not None:
                    self._norm(Fusion.MLP_NORM, norm, self._mlp(block))

    # fusion/simulation.py overrides the next six methods.
    def set(self, owner: Any, name: str, value: Any) -> None:
        setattr(owner, name, value)

    def new_linear(self, layer: Any, activation: Any) -> FusedLinear:
        return FusedLinear(layer, layer.quant_method.weights[0].packed)

    def new_shared_input(self, first: FusedLinear) -> SharedInput:
        return SharedInput(first, Precomputed())

    def new_moe_input(self, method: Mxfp8MoEMethod) -> MoeInput:
        return MoeInput(method.weights[0].packed())

    def fuse_norm(self, norm: Any, form: NormForm, reader: Reader) -> None:
        self.set(norm, "forward", FusedNorm(norm, form.epsilon, form.offset, reader.normalize))

    def fuse_router(self, block: Any, fused: MoeInput) -> None:
        fused.router = router.router_of(block, self._family.gate)
        self.wrap(block, self._family.gate.call, router.gate, fused, self._family.gate)
        shared_as_routed = router.treats_shared_as_routed(block.topk.topk_config)
        self.wrap(block, "topk.forward", router.top_k, fused, block.topk, shared_as_routed)

    def wrap(self, root: Any, path: str, wrapper: Any, *args: Any) -> None:
        """Make the function at `path` call `wrapper(*args, the function, ...)`."""
        owner, _, name = path.rpartition(".")
        self.set(part(root, owner), name, partial(wrapper, *args, part(root, path)))

    def _takes(self, fusion: Fusion, fits: object = True) -> bool:
        """Whether the fusion is chosen and fits the layer. Either answer is recorded."""
        if fits and fusion in self._fusions:
            self.installed[fusion] += 1
            return True
        self.left_out.add(fusion)
        return False

    def _linear(self, layer: nn.Module, activation: Any = None) -> FusedLinear | None:
        method = getattr(layer, "quant_method", None)
        if not isinstance(method, Mxfp8LinearMethod) or method.weights[0].is_unfolded:
            return None
        self.set(method, "fused", self.new_linear(layer, activation))
        return method.fused

    def _norm(self, fusion: Fusion, norm: Any, reader: Reader | None) -> None:
        form = norm_form(norm)
        if reader and self._takes(fusion, form) and form:
            self.fuse_norm(norm, form, reader)

    def _mlp(self, mlp: Any) -> FusedLinear | None:
        path = "act_fn.forward" if isinstance(mlp.act_fn, nn.Module) else "act_fn"
        gate_up, down = self._linear(mlp.gate_up_proj, part(mlp, path)), self._linear(mlp.down_proj)
        activation = activation_of(mlp, self._family)
        if gate_up and down and self._takes(Fusion.SWIGLU, activation):
            gate_up.activation = activation
            self.wrap(mlp, path, skip_if_gated)
            if self._family.clamp_switch:  # the model's own kernel would get a `Handoff`
                self.set(mlp, self._family.clamp_switch, False)
        return gate_up

    def _mixer(self, layer: Any) -> None:
        norm, readers = layer.input_layernorm, self._family.two_readers
        if readers and part(layer, readers[1]) is not None:
            first = self._linear(part(layer, readers[0]))
            form = norm_form(norm) if first and first.compute == "folded" else None
            if first and self._takes(Fusion.SHARED_NORM, form) and form:
                self.fuse_norm(norm, form, self.new_shared_input(first))
        elif self._family.attention is not None:
            self._attention(norm, part(layer, self._family.attention))

    def _attention(self, norm: Any, attention: Any) -> None:
        self._linear(attention.o_proj)
        qkv = self._linear(attention.qkv_proj)
        self._norm(Fusion.ATTENTION_NORM, norm, qkv)
        if self._takes(Fusion.ROPE, has_plain_rope(attention)):
            fused = FusedAttention(attention, self._family.attention_arguments)
            self.set(attention, "forward", fused)
        elif qkv and self._takes(Fusion.SPLIT_QUERIES, not _reads_whole_qkv(attention)):
            qkv.queries = attention.q_size

    def _experts(self, norm: Any, block: Any) -> None:
        if (shared := part(block, self._family.shared_experts)) is not None:
            self._mlp(shared)
        method = block.experts.quant_method
        if not isinstance(method, Mxfp8MoEMethod) or method.weights[0].is_unfolded:
            return
        fused, form = self.new_moe_input(method), norm_form(norm)
        fused.quantizes = fused.quantizes and self._takes(Fusion.EXPERTS_NORM, form)
        routes = fused.gemv and self._takes(Fusion.ROUTER, form and router.has_plain_gate(block))
        if fused.quantizes:
            self.set(method, "prequantized", fused.operand)
        if routes:
            self.fuse_router(block, fused)
            if self._family.gate.reads_copy:
                self.wrap(block, "forward", router.noting_input, fused)
        if form and (fused.quantizes or routes):
            self.fuse_norm(norm, form, fused)


def _reads_whole_qkv(attention: Any) -> bool:
    """Qwen3's QK-norm kernels take qkv as one tensor. Switches on the layer turn them on."""
    switches = (name for name in vars(attention) if name.startswith("use_") and "_qk_norm_" in name)
    return any(getattr(attention, name) for name in switches)
