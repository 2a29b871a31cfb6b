"""The rules that decide whether a layer is quantized, and give the reason if it is not."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from mxfp8_kernels.host import BLOCK
from mxfp8_plugin.checkpoint.dialects.base import Dialect
from mxfp8_plugin.checkpoint.layer_names import (
    Part,
    all_or_none,
    experts_of,
    in_tower,
    layer_number,
)
from mxfp8_plugin.checkpoint.model_facts import ModelFacts
from mxfp8_plugin.checkpoint.patterns import Patterns


class Reason(StrEnum):
    """Why a layer stays in 16 bits."""

    # These layers are served in 16 bits even if the checkpoint stores them as MXFP8.
    HEAD = "output head"
    ROUTER = "router"
    RECURRENT_GATE = "recurrent gate"
    INDEXER = "part of a sparse-attention indexer"
    ABSORBED = "absorbed into latent attention"
    IGNORED = "ignored"
    # These layers are not quantized from floats, but are served as MXFP8 if they are stored so.
    EMBEDDING = "embedding"
    NORM = "norm"
    TOWER = "vision or audio tower"
    OUTSIDE = "outside the transformer's layers"
    HOST = "served in 16 bits by SGLang's class for this model"
    TRANSPOSED = "stored transposed"
    NOT_LINEAR = "neither a linear layer nor a known stack of experts"
    NOT_FLOATS = "stored as no 16-bit or 32-bit floats"
    CONFIG = "left out by the config"
    STORED = "stored unquantized"
    K = "K is no multiple of 32"
    # Only the server finds these reasons, because they depend on the model that it has built.
    K_PER_RANK = "whose K per rank is no multiple of 32"
    OWN_LOADER = "that the model loads by itself"
    OWN_EXPERTS = "as experts whose weights the model reads by itself"


class Decision(NamedTuple):
    """Whether a layer is quantized: it is if there is no `reason` against it."""

    reason: Reason | None = None
    # False if the checkpoint is quantized but no stored tensor matches the layer's name. The first
    # tensor that the layer receives then decides.
    is_final: bool = True

    @property
    def quantized(self) -> bool:
        return self.reason is None


class Layer(NamedTuple):
    """One of SGLang's layers, which may fuse several parts and is quantized as a whole."""

    name: str
    parts: Sequence[Part]
    shapes: Sequence[tuple[int, int]] = ()  # [N, K] of its matrices, as far as they are known
    stored_quantized: bool | None = None  # None unless the checkpoint holds quantized tensors
    stored_as: Sequence[str] = ()  # its modules in the checkpoint, if `parts` may differ from them
    name_is_whole: bool = True  # False if `name` may be only a suffix, as while a model is built


# Model authors keep these layers in 16 bits, because a small error in them changes a discrete
# choice or accumulates along the sequence. ABSORBED weights are different: SGLang reads them
# directly and multiplies by them head by head.
_ALWAYS_KEPT = {
    Reason.HEAD: r"(^|\.)lm_head(\.|$)",
    Reason.ROUTER: r"(^|\.)(gate|(shared_experts?|moe|expert)_gate|\w*router\w*)(\.|$)",
    Reason.RECURRENT_GATE: (
        r"(^|\.)(in_proj_(a|b|ba)|(a|b|ab|f|[fg]_[ab]|gk|dt|x|fused_bfg_a|fused_fg_b)_proj)$"
    ),
    Reason.INDEXER: (
        r"(^|\.)((wk_)?weights_proj|indexer\.wk|compressor\.(\w+|indexer\.(kv|gate)_proj))$"
    ),
    Reason.ABSORBED: r"(^|\.)(kv_b_proj|wo_a|o_a_proj)$",
}
_NEVER_ROUNDED = {
    Reason.EMBEDDING: r"(^|\.)(\w*embed\w*|wte|wpe)$",
    Reason.HEAD: r"(^|\.)head$",
    Reason.NORM: r"norm\w*$",
    Reason.HOST: r"(^|\.)(eh_proj|input_proj|mtp_linear_proj|hc_fn|\w+_res_proj|\w+_lowrank)$",
}
_PROJECTION = re.compile(
    r"(q|k|v|o|qkv|gate|up|down|gate_up|in|out|q_a|q_b|index_[qk])_proj|kv_a_proj_with_mqa"
    r"|in_proj_(qkv|z|qkvz)|w[123qkvo]|wq_[ab]|wqkv|fc_?(1|2|in|out)|(in|out)put_linear"
    r"|dense(_h_to_4h|_4h_to_h)?|query_key_value|W_pack"
)


def is_projection(module: str) -> bool:
    """Whether this name means an ordinary linear projection in every known model."""
    return _PROJECTION.fullmatch(module.rpartition(".")[2]) is not None


def _first_match(rules: dict[Reason, str], names: Sequence[str]) -> Reason | None:
    return next((why for why, rule in rules.items() for n in names if re.search(rule, n)), None)


@dataclass(frozen=True)
class Policy:
    facts: ModelFacts = field(default_factory=ModelFacts)
    ignore: Patterns = field(default_factory=Patterns)
    dialect: Dialect | None = None
    tp_size: int = 1
    # True in the server. It can quantize a tower where SGLang's class allows that, and [K, N]
    # linear layers after the model has transposed them. The converter and trainers can do neither.
    online: bool = False
    is_draft: bool = False  # a speculative draft's layers may have no index in their names

    def decide(self, layer: Layer) -> Decision:
        """Apply the rules in order of priority.

        Raises ValueError if the user's patterns or the config cover only some of the layer's parts.
        """
        names = [layer.name] if experts_of(layer.name) else [part[0] for part in layer.parts]
        if reason := _first_match(_ALWAYS_KEPT, names) or self._router_by_shape(layer):
            return Decision(reason)
        if self.patterns_matching(layer):
            hits = {part[0]: any(name in self.ignore for name in part) for part in layer.parts}
            all_or_none(layer.name, "ignored", hits)
            return Decision(Reason.IGNORED)
        if layer.stored_quantized:
            return Decision()
        reason = _first_match(_NEVER_ROUNDED, names) or self._by_place(layer, names)
        reason = reason or self._by_shape(layer)
        if reason is None and layer.stored_quantized is not None:
            return Decision(Reason.STORED)
        return Decision(reason or self._by_config(layer))

    def patterns_matching(self, layer: Layer) -> set[str]:
        names = {name for part in layer.parts for name in part} if self.ignore.texts else ()
        return set().union(*map(self.ignore.matching, names))

    @cached_property
    def _sixteen_bit(self) -> Patterns:
        return Patterns.of_parts(self.facts.family.sixteen_bit)

    def _router_by_shape(self, layer: Layer) -> Reason | None:
        """Recognize a router with an unfamiliar name by its having one row per expert."""
        is_plain = experts_of(layer.name) or is_projection(layer.name) or in_tower(layer.name)
        if is_plain or not layer.name_is_whole or not self.facts.experts:
            return None
        return Reason.ROUTER if [n for n, _ in layer.shapes] == [self.facts.experts] else None

    def _by_place(self, layer: Layer, names: Sequence[str]) -> Reason | None:
        if in_tower(layer.name):
            return None if self.online else Reason.TOWER
        if layer_number(layer.name) is None and layer.name_is_whole and not self.is_draft:
            return Reason.OUTSIDE
        if any(name in self._sixteen_bit for name in names):
            return Reason.HOST
        return (
            Reason.TRANSPOSED if self.facts.family.transposed_linear and not self.online else None
        )

    def _by_shape(self, layer: Layer) -> Reason | None:
        """Require whole blocks along K on every rank.

        The server skips this rule and checks each rank's real shard, which the model may have
        padded.
        """
        for n, k in () if self.online else layer.shapes:
            # An expert's N is the K of its other projection, and all of an MoE layer's projections
            # are quantized together, so both sizes must divide.
            sizes = (n, k) if experts_of(layer.name) else (k,)
            if not n * k or any(size % (BLOCK * self.tp_size) for size in sizes):
                return Reason.K
        return None

    def _by_config(self, layer: Layer) -> Reason | None:
        if self.dialect is None:
            return None
        parts = [(module, layer.name) for module in layer.stored_as] or layer.parts
        skipped = {part[0]: not self.dialect.quantizes(*part) for part in parts}
        return Reason.CONFIG if all_or_none(layer.name, "left out", skipped) else None
