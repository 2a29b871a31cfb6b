"""Renames, splits and transposes incoming tensors into the form that SGLang's model loads."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from mxfp8_plugin.checkpoint.files import CheckpointError
from mxfp8_plugin.checkpoint.layer_names import (
    JOINED,
    expert_slices,
    in_tower,
    module_of,
    served_as,
    stacked_projections,
)
from mxfp8_plugin.checkpoint.model_facts import ModelFacts, Stacks
from mxfp8_plugin.checkpoint.quantized_tensor import QuantizedTensor, Transposed
from mxfp8_plugin.checkpoint.skeleton import Skeleton, skeleton_of

Named = tuple[str, Tensor]

_QKV = ("q_proj", "k_proj", "v_proj")


def split_stack(name: str, tensor: Tensor) -> list[Named]:
    """Split a stack of experts into per-expert weights. Any other tensor passes through."""
    slices = expert_slices(name, tensor.shape)
    if slices is None:
        return [(name, tensor)]
    return [(part.name, tensor[part.expert, part.rows]) for part in slices]


def is_stack(name: str, tensor: Tensor) -> bool:
    return tensor.ndim == 3 and stacked_projections(name) is not None


def _place(parent: str, leaf: str) -> tuple[str, str]:
    """A key for a module that is equal for SGLang's name and a checkpoint's, in every layer."""
    return parent.rpartition(".")[2].removeprefix("self_"), leaf


def joined_parts(parameters: Iterable[str]) -> dict[tuple[str, str], Sequence[str]]:
    """Find the checkpoint modules that a model with these parameters concatenates as it loads.

    Maps each such module's `_place` to the names of all the modules in its group.
    """
    places = {_place(*name.rsplit(".", 2)[:2]) for name in parameters if name.count(".") > 1}
    return {
        (parent, part): JOINED[leaf]
        for parent, leaf in places
        if places.isdisjoint((parent, part) for part in JOINED.get(leaf, ()))
        for part in JOINED.get(leaf, ())
    }


@dataclass
class Arrangement:
    """The names and the expert layout that one served model's `load_weights` expects."""

    config: Mapping[str, Any] = field(default_factory=dict)
    # The tensor names in the start-up checkpoint, or None while that checkpoint is loading.
    stored_names: Collection[str] | None = None
    parameters: Collection[str] = ()  # the names of the served model's parameters

    @cached_property
    def joined(self) -> Mapping[tuple[str, str], Sequence[str]]:
        return joined_parts(self.parameters)

    @cached_property
    def facts(self) -> ModelFacts:
        return ModelFacts.of(self.config)

    @cached_property
    def _skeleton(self) -> Skeleton | None:
        return skeleton_of(self.config)

    def checkpoint_names(self, name: str) -> list[str]:
        """Translate a name from transformers' `named_parameters()` into the checkpoint's names.

        A fused tensor has several, and `*` stands for an expert's index. Any other name is returned
        unchanged.
        """
        stored = self.stored_names
        if stored is None or name in stored:
            return [name]
        if not stored and f"{served_as(module_of(name))}.weight" in self.parameters:
            return [name]  # transformers would save Kimi Linear's dense MLP as an MoE block
        if self._skeleton is None or name not in self._skeleton.shapes:
            return [name]
        ways = self._skeleton.saved_as(name) or [[name]]
        return next((way for way in ways if way[0].replace("*", "0") in stored), ways[0])

    def as_in_checkpoints(self, name: str, tensor: Tensor) -> list[Named]:
        """Rename and split a tensor as transformers would when saving it."""
        names = self.checkpoint_names(name)
        by_experts = "*" in names[0]
        if len(names) == 1 and not by_experts:
            return [(names[0], tensor)]
        if tensor.ndim < 2 + by_experts or tensor.shape[by_experts] % len(names):
            raise CheckpointError(f"{name}, {list(tensor.shape)}, cannot be cut into its parts")
        return [
            (part.replace("*", str(expert)), rows)
            for expert, matrix in enumerate(tensor if by_experts else [tensor])
            for part, rows in zip(names, matrix.chunk(len(names)), strict=True)
        ]

    def unstacked(self, name: str, stack: Tensor, transposed: bool) -> Iterator[Named]:
        """Yield a stack of experts whole or expert by expert, whichever the model can load.

        `transposed` says whether the unquantized stack is [experts, K, N]. A quantized stack is
        always [experts, N, K].
        """
        family, quantized = self.facts.family, isinstance(stack, QuantizedTensor)
        if family.takes_only_stacks and isinstance(stack, QuantizedTensor) and transposed:
            yield name, Transposed(stack)
        elif family.takes_only_stacks or name.endswith("put_linear.weight"):  # Granite's stacks
            yield name, stack
        elif quantized or family.takes_one_form or family.stacks is not Stacks.PLAIN:
            # Nearly every MoE model can load experts one by one, but only some can load stacks.
            yield from split_stack(name, stack.mT if transposed and not quantized else stack)
        else:
            yield name, stack

    def partners(self, name: str) -> list[str]:
        """The tensors that the model must get in the same call as this one, which is included.

        The list is empty for a tensor that can load alone.
        """
        if name.count(".") < 2 or not name.endswith(("weight", "bias")):
            return []
        parent, leaf, kind = name.rsplit(".", 2)
        parts = self.joined.get(_place(parent, leaf), ())
        if leaf in _QKV and self.facts.family.joins_tower_qkv and in_tower(name):
            parts = _QKV
        return [f"{parent}.{part}.{kind}" for part in parts]
