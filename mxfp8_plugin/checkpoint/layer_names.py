"""How checkpoints name their layers, and which of those layers SGLang fuses into one.

A "served layer" is one of SGLang's modules, such as `qkv_proj`, and its "parts" are the
checkpoint's modules that load into it. A "stack" is a 3-D tensor that holds the same projection for
all of a layer's experts. A "tower" is a vision or audio encoder.
"""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_TOWERS = ("vis", "audio", "speech", "image")
_LAYER_NUMBER = re.compile(r"(?:^|\.)([0-9]{1,9})\.")

# Each fused layer and its parts. A model class may declare more.
_FUSED: Mapping[str, Sequence[str]] = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "index_qkv_proj": ("index_q_proj", "index_k_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
}
# Layers that only some models fuse. Those models concatenate the parts as they load, so they need
# all the parts in one `load_weights` call.
JOINED: Mapping[str, Sequence[str]] = {
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_qkv_a_g_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"),
    "wqkv_a": ("wq_a", "wkv"),
    "wkv_gate": ("wkv", "wgate"),
}
# Each expert projection's usual name, its name in Mixtral's style, and the stack that holds it.
_EXPERT_PARTS = (
    ("gate_proj", "w1", "gate_up_proj"),
    ("up_proj", "w3", "gate_up_proj"),
    ("down_proj", "w2", "down_proj"),
)
_ROW_PARALLEL = re.compile(
    r"(o|out|down|c)_proj|dense(_4h_to_h)?|fc_?(2|out)|w2|wo(_b)?|output_linear"
)
_EXPERTS = re.compile(r"(.*)\.(?:experts(?:\..*)?|switch_mlp\..*|(?:in|out)put_linear)")

# The name suffix of each kind of stack, and the projections that it holds, in order of rows.
_STACKS = {
    "experts.gate_up_proj": ("gate_proj", "up_proj"),
    "experts.up_proj": ("up_proj",),
    "experts.down_proj": ("down_proj",),
    "switch_mlp.gate_proj": ("gate_proj",),  # MLX
    "switch_mlp.up_proj": ("up_proj",),
    "switch_mlp.down_proj": ("down_proj",),
    "input_linear": ("gate_proj", "up_proj"),  # Granite
    "output_linear": ("down_proj",),
}

# One part of a served layer, as all the names by which a pattern or a config may refer to it.
Part = tuple[str, ...]


class ExpertSlice(NamedTuple):
    name: str  # the weight's name in a checkpoint that stores experts one by one
    expert: int
    rows: slice


def module_of(weight_name: str) -> str:
    return weight_name.removesuffix(".weight")


def layer_number(name: str) -> int | None:
    """The index of the transformer layer that holds a module or tensor, or None.

    A trailing number, as in `projector.0`, is no layer index.
    """
    match = _LAYER_NUMBER.search(name.removesuffix(".weight").removesuffix(".bias"))
    return int(match[1]) if match else None


def in_any_layer(name: str) -> str:
    """The name with `*` in place of each layer or expert index."""
    return re.sub(r"(?<=\.)[0-9]+(?=\.|$)", "*", name)


def in_tower(name: str) -> bool:
    """Whether the name belongs to a vision or audio encoder, or to its projector."""
    return any(part.startswith(_TOWERS) or "projector" in part for part in name.split("."))


def in_prediction_head(name: str) -> bool:
    """Whether the name belongs to a multi-token prediction head under `mtp` or `nextn`.

    A head that is stored as one more numbered layer does not match.
    """
    return any(part.startswith(("mtp", "nextn")) for part in name.split("."))


def is_separate_expert(name: str) -> bool:
    """Whether this is a linear layer of one numbered expert.

    Models that build their experts this way tend to restack the weights themselves.
    """
    return re.search(r"(^|\.)experts\.\d+\.", name) is not None


def is_row_parallel(module: str) -> bool:
    """Whether tensor parallelism splits this projection along K. It splits the others along N."""
    return _ROW_PARALLEL.fullmatch(module.rpartition(".")[2]) is not None


def linear_parts(name: str, fused: Mapping[str, Sequence[str]]) -> list[Part]:
    """The parts of a served linear layer. `fused` has the model class's own fused layers."""
    parent, dot, leaf = name.rpartition(".")
    parts = {**_FUSED, **JOINED, **fused}.get(leaf, [leaf])
    return [(parent + dot + part, name) for part in parts]


def expert_parts(name: str, experts: int) -> list[Part]:
    """The parts of a served MoE layer: three projections for each expert."""
    return [
        (f"{name}.{expert}.{usual}", f"{name}.{expert}.{numbered}", f"{name}.{stacked}", name)
        for expert in range(experts)
        for usual, numbered, stacked in _EXPERT_PARTS
    ]


def experts_of(module: str) -> str | None:
    """The served MoE layer that holds this module, or None unless it is a routed expert's."""
    match = _EXPERTS.fullmatch(module)
    return None if match is None or ".shared_mlp." in module else f"{match[1]}.experts"


def served_as(module: str) -> str:
    """The served layer into which SGLang loads this module of a checkpoint."""
    parent, dot, leaf = module.rpartition(".")
    fused = next((name for name, parts in _FUSED.items() if leaf in parts), leaf)
    return experts_of(module) or parent + dot + fused


def all_or_none(layer: str, what: str, parts: Mapping[str, bool]) -> bool:
    """Whether all the parts of a served layer are `what`. Raises ValueError if only some are."""
    if len(set(parts.values())) > 1:
        yes = next(name for name, value in parts.items() if value)
        no = next(name for name, value in parts.items() if not value)
        raise ValueError(
            f"{yes} is {what} but {no} is not, and they are served as one layer: "
            f"all of {layer} must be {what}, or none of it"
        )
    return any(parts.values())


def stacked_projections(weight_name: str) -> tuple[str, Sequence[str]] | None:
    """For the name of a stack, its MoE layer's name and the projections in it. Otherwise None."""
    module = module_of(weight_name)
    for suffix, projections in _STACKS.items():
        if module.endswith(f".{suffix}") and ".shared_mlp." not in module:
            return f"{module.removesuffix(suffix)}experts", projections
    return None


def expert_slices(weight_name: str, shape: Sequence[int]) -> list[ExpertSlice] | None:
    """Where each per-expert weight lies in a stack [experts, N, K]. None for other tensors."""
    stack = stacked_projections(weight_name) if len(shape) == 3 else None
    if stack is None or shape[1] % len(stack[1]):
        return None
    (layer, projections), rows = stack, shape[1] // len(stack[1])
    return [
        ExpertSlice(f"{layer}.{e}.{name}.weight", e, slice(i * rows, (i + 1) * rows))
        for e in range(shape[0])
        for i, name in enumerate(projections)
    ]


def stack_is_transposed(name: str, shape: Sequence[int], hidden: int) -> bool | None:
    """Whether a stack is [experts, K, N], judged by the hidden size. None if N equals K."""
    if shape[1] == shape[2]:
        return None
    return shape[2 if module_of(name).endswith(("down_proj", "output_linear")) else 1] == hidden
