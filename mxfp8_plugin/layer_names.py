"""What layers are called in checkpoints, and which of them SGLang serves as one."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

# Routers and output heads, which some models build as ordinary linear layers.
_ROUTERS_AND_HEADS = {"gate", "router", "shared_expert_gate", "lm_head"}

# A served layer and the checkpoint's layers that it holds. A model class may declare more.
_FUSED: Mapping[str, Sequence[str]] = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
}
# Latent attention's first projections. A model that has both may join them as it loads.
JOINED_LATENTS, LATENTS = "fused_qkv_a_proj_with_mqa", ("q_a_proj", "kv_a_proj_with_mqa")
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


def is_router_or_head(name: str) -> bool:
    return not _ROUTERS_AND_HEADS.isdisjoint(name.split("."))


def is_absorbed(name: str) -> bool:
    """Latent attention multiplies by this layer's weight itself, head by head, in 16 bits."""
    return name.rpartition(".")[2] == "kv_b_proj"


def is_separate_expert(name: str) -> bool:
    """Models that build each expert from linear layers tend to restack their weights."""
    return re.search(r"(^|\.)experts\.\d+\.", name) is not None


def linear_parts(name: str, fused: Mapping[str, Sequence[str]]) -> list[Part]:
    parent, dot, leaf = name.rpartition(".")
    parts = {**_FUSED, JOINED_LATENTS: LATENTS, **fused}.get(leaf, [leaf])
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


def expert_slices(weight_name: str, shape: Sequence[int]) -> list[ExpertSlice] | None:
    """The per-expert weights in a stack [experts, N, K], or None if this is no stack we know."""
    module = module_of(weight_name)
    for suffix, projections in _STACKS.items():
        if len(shape) == 3 and module.endswith(f".{suffix}") and shape[1] % len(projections) == 0:
            parent, rows = module.removesuffix(suffix), shape[1] // len(projections)
            return [
                ExpertSlice(
                    f"{parent}experts.{e}.{name}.weight", e, slice(i * rows, (i + 1) * rows)
                )
                for e in range(shape[0])
                for i, name in enumerate(projections)
            ]
    return None
