"""What layers are called in checkpoints, and which of them SGLang serves as one."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_TOWERS = ("vis", "audio", "speech", "image")
_LAYER_NUMBER = re.compile(r"(?:^|\.)([0-9]{1,9})\.")

# A served layer and the checkpoint's layers that it holds. A model class may declare more.
_FUSED: Mapping[str, Sequence[str]] = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "in_proj_qkvz": ("in_proj_qkv", "in_proj_z"),
}
# The same for layers that only some models join. Their loading code takes the parts only together.
JOINED: Mapping[str, Sequence[str]] = {
    "fused_qkv_a_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa"),
    "fused_qkv_a_g_proj_with_mqa": ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"),
    "wqkv_a": ("wq_a", "wkv"),
    "wkv_gate": ("wkv", "wgate"),
}
_EXPERT_PARTS = (
    ("gate_proj", "w1", "gate_up_proj"),
    ("up_proj", "w3", "gate_up_proj"),
    ("down_proj", "w2", "down_proj"),
)
_EXPERTS = re.compile(r"(.*)\.(?:experts(?:\..*)?|switch_mlp\..*|(?:in|out)put_linear)")

# Tensors that stack all experts, and the projections that each holds, top rows first.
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

# One of the checkpoint's layers, under every name that it may go by.
Part = tuple[str, ...]


class ExpertSlice(NamedTuple):
    name: str  # of the weight, as a per-expert checkpoint has it
    expert: int
    rows: slice


def module_of(weight_name: str) -> str:
    return weight_name.removesuffix(".weight")


def layer_number(name: str) -> int | None:
    """The transformer layer that a module or tensor is in. A bare `projector.0` is in none."""
    match = _LAYER_NUMBER.search(name.removesuffix(".weight").removesuffix(".bias"))
    return int(match[1]) if match else None


def in_any_layer(name: str) -> str:
    """The name with a star for each number."""
    return re.sub(r"(?<=\.)[0-9]+(?=\.|$)", "*", name)


def in_tower(name: str) -> bool:
    """Whether it is of a vision or audio encoder, or of the projector from one."""
    return any(part.startswith(_TOWERS) or "projector" in part for part in name.split("."))


def in_prediction_head(name: str) -> bool:
    """For a speculative draft that is stored under a name of its own, not as one more layer."""
    return any(part.startswith(("mtp", "nextn")) for part in name.split("."))


def is_separate_expert(name: str) -> bool:
    """Models that build each expert from linear layers tend to restack their weights."""
    return re.search(r"(^|\.)experts\.\d+\.", name) is not None


def linear_parts(name: str, fused: Mapping[str, Sequence[str]]) -> list[Part]:
    parent, dot, leaf = name.rpartition(".")
    parts = {**_FUSED, **JOINED, **fused}.get(leaf, [leaf])
    return [(parent + dot + part, name) for part in parts]


def expert_parts(name: str, experts: int) -> list[Part]:
    return [
        (f"{name}.{expert}.{usual}", f"{name}.{expert}.{numbered}", f"{name}.{stacked}", name)
        for expert in range(experts)
        for usual, numbered, stacked in _EXPERT_PARTS
    ]


def experts_of(module: str) -> str | None:
    """The MoE layer that this module is part of, if it is a routed expert's."""
    match = _EXPERTS.fullmatch(module)
    return None if match is None or ".shared_mlp." in module else f"{match[1]}.experts"


def served_as(module: str) -> str:
    """The layer that SGLang loads this module of a checkpoint into."""
    parent, dot, leaf = module.rpartition(".")
    fused = next((name for name, parts in _FUSED.items() if leaf in parts), leaf)
    return experts_of(module) or parent + dot + fused


def all_or_none(layer: str, what: str, parts: Mapping[str, bool]) -> bool:
    """Whether `what` holds for a served layer's parts. Raises ValueError if only for some."""
    if len(set(parts.values())) > 1:
        yes = next(name for name, value in parts.items() if value)
        no = next(name for name, value in parts.items() if not value)
        raise ValueError(
            f"{yes} is {what} but {no} is not, and they are served as one layer: "
            f"all of {layer} must be {what}, or none of it"
        )
    return any(parts.values())


def stacked_projections(weight_name: str) -> tuple[str, Sequence[str]] | None:
    """If this is the name of a stack of experts: their layer's name, and its projections."""
    module = module_of(weight_name)
    for suffix, projections in _STACKS.items():
        if module.endswith(f".{suffix}") and ".shared_mlp." not in module:
            return f"{module.removesuffix(suffix)}experts", projections
    return None


def expert_slices(weight_name: str, shape: Sequence[int]) -> list[ExpertSlice] | None:
    """The per-expert weights in a stack [experts, N, K], or None if this is no stack we know."""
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
    """Whether a stack is [experts, K, N], by the model's hidden size. None if it is square."""
    if shape[1] == shape[2]:
        return None
    return shape[2 if module_of(name).endswith(("down_proj", "output_linear")) else 1] == hidden
