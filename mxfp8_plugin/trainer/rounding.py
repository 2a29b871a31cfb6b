"""Rounds weights and activations as the server does, and passes their gradients straight through.

A server's rank takes the row scales of `folded` mode over its own columns. `shards` is the number
of ranks among which a tensor's columns are split.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mxfp8_kernels import MXTensor, fold, quantize
from mxfp8_kernels.host import BLOCK, COMPUTE_MODES, reference


def check_settings(compute: str, **sizes: int) -> None:
    if compute not in COMPUTE_MODES:
        raise ValueError(f"compute is {compute!r}; use the server's: {', '.join(COMPUTE_MODES)}")
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise ValueError(f"{name} must be a whole number from 1 up, not {size!r}")


class _StraightThrough(torch.autograd.Function):
    """Unlike `x + (rounded - x).detach()`, this returns the rounded values exactly."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
        return rounding(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def _by_shard(x: Tensor, shards: int) -> Tensor:
    return torch.unflatten(x.detach(), -1, (shards, x.shape[-1] // shards))


def quantized_shards(weight: Tensor, shards: int) -> MXTensor:
    """The weight [..., K] in MXFP8, as [..., shards, K / shards]."""
    return quantize(_by_shard(weight, shards))


def rounded_weight(weight: Tensor, compute: str, shards: int, dtype: torch.dtype) -> Tensor:
    """The values that the server's GEMM multiplies by. They carry no gradient."""
    q = quantized_shards(weight, shards)
    return (fold(q) if compute == "folded" else q).dequantize(dtype).flatten(-2)


def fake_quantize_activations(x: Tensor, compute: str, shards: int) -> Tensor:
    if compute == "weight-only":
        return x

    def rounding(x: Tensor) -> Tensor:
        values = reference.round_activations(_by_shard(x, shards), compute, x.dtype)
        return values.flatten(-2).to(x.dtype)

    rounded: Tensor = _StraightThrough.apply(x, rounding)
    return rounded


def fake_quantize_weight(weight: Tensor, *, compute: str = "folded", shards: int = 1) -> Tensor:
    """The weight [..., N, K] as a server in that compute mode holds it, in the weight's own type.

    The gradient passes straight through to `weight`. If the server splits this tensor's K among
    several ranks, as it does a row-parallel layer's, give their number as `shards`.

    Raises ValueError for a DTensor, and unless each shard's K is a multiple of 32.
    """
    check_settings(compute, shards=shards)
    if weight.ndim < 2 or weight.shape[-1] % (BLOCK * shards):
        raise ValueError(
            f"the weight must be [..., N, K] with K a multiple of {BLOCK * shards}, "
            f"not {list(weight.shape)}"
        )
    rounded: Tensor = _StraightThrough.apply(
        weight, lambda weight: rounded_weight(weight, compute, shards, weight.dtype)
    )
    return rounded
