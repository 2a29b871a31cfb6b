"""Keeps a model's own code from reading a packed weight as if it were an unquantized one.

Some models multiply by `layer.weight` themselves, cast it, or derive other weights from it, and
would get FP8 bytes without their scales. So an instance attribute shadows the parameter with a
`GuardedWeight`, which raises when it is read. `named_parameters` and `state_dict`, whose callers
only move tensors, still return the real parameter.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only


class GuardedWeight(Tensor):
    """A placeholder with a shape, dtype, device and views. Any other use raises ValueError."""

    label: str
    _meta_tensor: Tensor

    _is_param = True  # so that `get_parameter` returns it
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, meta_tensor: Tensor, device: torch.device, label: str) -> "GuardedWeight":
        self = Tensor._make_wrapper_subclass(
            cls, meta_tensor.shape, meta_tensor.stride(), dtype=meta_tensor.dtype, device=device
        )
        self._meta_tensor, self.label = meta_tensor, label
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"GuardedWeight({self.label}, {list(self.shape)})"

    def _refuse_reading(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise ValueError(reads_directly(self.label))

    # Kernels outside torch reach a tensor's memory through these two methods.
    data_ptr = __dlpack__ = _refuse_reading

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        guarded = next(
            leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, GuardedWeight)
        )
        if guarded is args[0] and func._schema.is_mutable:
            raise ValueError(written_directly(guarded.label))
        if guarded is not args[0] or not func.is_view:
            guarded._refuse_reading()
        views = func(guarded._meta_tensor, *args[1:], **(kwargs or {}))
        return tree_map_only(Tensor, lambda view: cls(view, guarded.device, guarded.label), views)


def reads_directly(weight: str) -> str:
    return (
        f"{weight} is quantized, but the model reads it directly, which would drop its scales. "
        f"MXFP8_IGNORE={weight.split('.')[-2]} leaves such layers unquantized"
    )


def written_directly(weight: str) -> str:
    return (
        f"{weight} is quantized, and cannot be written past its weight loader, as "
        "load_format='direct' does; leave load_format unset"
    )


def guard_weights(layer: nn.Module, layer_name: str) -> None:
    """Shadow each of the layer's packed parameters with a `GuardedWeight`."""
    for name, parameter in layer.named_parameters(recurse=False):
        if "mxfp8_packed" in vars(parameter):
            meta_tensor = torch.empty_like(parameter, device="meta")
            guarded = GuardedWeight(meta_tensor, parameter.device, f"{layer_name}.{name}")
            vars(guarded).update(vars(parameter))  # keeps `weight_loader` reachable
            vars(layer)[name] = guarded


def guards_of(layer: nn.Module) -> dict[str, GuardedWeight]:
    return {name: value for name, value in vars(layer).items() if isinstance(value, GuardedWeight)}


def unguard(layer: nn.Module) -> None:
    for name in guards_of(layer):
        del vars(layer)[name]


@contextmanager
def unguarded(layer: nn.Module) -> Iterator[None]:
    guards = guards_of(layer)
    unguard(layer)
    try:
        yield
    finally:
        vars(layer).update(guards)


def check_unshared(model: nn.Module) -> None:
    """Raise ValueError if the model holds another reference to a packed weight's memory.

    A reference or view that the model took as it was built would bypass the guard.
    """
    owners = {
        parameter.untyped_storage().data_ptr(): (layer, f"{prefix}.{name}")
        for prefix, layer in model.named_modules()
        for name, parameter in layer.named_parameters(recurse=False)
        if vars(parameter).get("mxfp8_packed") == "elements"
        and f"{name}_mxfp8" in layer._parameters
    }
    owners.pop(0, None)  # tensors without storage all have address 0
    for layer in model.modules():
        for holder, value in vars(layer).items():
            for tensor in _tensors_in(value):
                owner, name = owners.get(tensor.untyped_storage().data_ptr(), (None, ""))
                if owner is not None and (owner is not layer or holder != "_parameters"):
                    raise ValueError(reads_directly(name))


def _tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    items: Sequence[Any] = value if isinstance(value, list | tuple) else [value]
    return [t for t in items if type(t) in (Tensor, nn.Parameter) and t.layout == torch.strided]
