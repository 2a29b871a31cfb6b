"""Tensors that a model computes from its weights, which SGLang would leave stale in an update."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from mxfp8_plugin.weights.update.dry_run import memory_of


def _layout(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


@contextmanager
def renewed_in_place(model: nn.Module) -> Iterator[None]:
    """Around a load. Afterwards each derived tensor holds its new values at its old address.

    Kimi Linear's loader replaces its latent attention's matrices, but CUDA graphs go on reading the
    old ones. Gemma 4's router copies its scale in the first forward pass, and never again.
    """
    before = [
        (attributes, name, tensor)
        for attributes in map(vars, model.modules())
        for name, tensor in attributes.items()
        if type(tensor) is Tensor
    ]
    try:
        yield
    finally:
        weights = set(map(memory_of, model.parameters()))
        for attributes, name, old in before:
            new = attributes.get(name)
            replaced = new is not old and type(new) is Tensor and _layout(new) == _layout(old)
            # A view of a parameter must stay one.
            if replaced and weights.isdisjoint(map(memory_of, (old, attributes[name]))):
                attributes[name] = old.copy_(attributes[name])
        for module in model.modules():
            if callable(fuse_scale := getattr(module, "fuse_scale", None)):
                fuse_scale()
