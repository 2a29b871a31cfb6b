"""KV-cache scales: many models' own code does not know their names, and drops them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from torch import Tensor, nn

# As ModelOpt, Quark and compressed-tensors name one.
_NAME = re.compile(r"(.*?)\.(?:([kv])_proj\.(?:[kv]|output)|([kv]))_scale")


def _parameter_for(model: nn.Module, name: str, tensor: Tensor) -> nn.Parameter | None:
    if tensor.numel() == 1 and (match := _NAME.fullmatch(name)):
        with suppress(AttributeError):  # the model names it otherwise, or another rank holds it
            return model.get_parameter(f"{match[1]}.attn.{match[2] or match[3]}_scale")
    return None


def take(model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
    """Load the KV-cache scales among these, and pass on the rest."""
    for name, tensor in weights:
        if (scale := _parameter_for(model, name, tensor)) is None:
            yield name, tensor
        elif 0 < tensor.item() < float("inf"):
            scale.data.fill_(tensor.item())
        else:
            raise ValueError(f"{name} is {tensor.item()}, but a KV-cache scale must be positive")


def check_unchanged(model: nn.Module, weights: Iterable[tuple[str, Tensor]]) -> None:
    for name, tensor in weights:
        scale = _parameter_for(model, name, tensor)
        if scale is not None and scale.item() != tensor.float().item():
            raise ValueError(
                f"{name} changes, but this attention backend's CUDA graphs hold the old value; "
                "update from disk with recapture_cuda_graph"
            )


def restore(model: nn.Module) -> None:
    """Released memory comes back undefined, and most checkpoints have no such scales to refill."""
    for layer in model.modules():
        for name in ("k_scale", "v_scale"):
            value = vars(layer).get(f"{name}_float")
            if value is not None and (scale := layer._parameters.get(name)) is not None:
                scale.data.fill_(value)
