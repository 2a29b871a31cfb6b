"""Rounds weights and activations as the server does.

A server's rank takes the row scales of `folded` mode over its own columns. `shards` is the number
of ranks among which a tensor's columns are split.
"""

from typing import Any

import torch
from torch import Tensor

from mxfp8_kernels import MXTensor, quantize
from mxfp8_kernels.host import BLOCK, COMPUTE_MODES, training


def check_settings(compute: str, **sizes: int) -> None:
    if compute not in COMPUTE_MODES:
        raise ValueError(f"compute is {compute!r}; use the server's: {', '.join(COMPUTE_MODES)}")
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise ValueError(f"{name} must be a whole number from 1 up, not {size!r}")


def _by_shard(x: Tensor, shards: int) -> Tensor:
    return torch.unflatten(x.detach(), -1, (shards, x.shape[-1] // shards))


def quantized_shards(weight: Tensor, shards: int) -> MXTensor:
    """The weight [..., K] in MXFP8, as [..., shards, K / shards]."""
    return quantize(_by_shard(weight, shards))


def _rounded(x: Tensor, shards: int, dtype: torch.dtype, by_blocks: bool, by_rows: bool) -> Tensor:
    if shards == 1:
        return training.rounded(x, dtype, by_blocks, by_rows)
    return training.rounded(_by_shard(x, shards), dtype, by_blocks, by_rows).flatten(-2)


def rounded_weight(weight: Tensor, compute: str, shards: int, dtype: torch.dtype) -> Tensor:
    """The weights that the server's GEMM multiplies by. They carry no gradient."""
    return _rounded(weight, shards, dtype, True, compute == "folded")


def rounded_input(x: Tensor, compute: str, shards: int) -> Tensor:
    """The activations that the server's GEMM multiplies."""
    if compute == "weight-only":
        return x
    return _rounded(x, shards, x.dtype, compute == "exact", compute == "folded")


class _StraightThrough(torch.autograd.Function):
    """Unlike `w + (rounded - w).detach()`, this returns the rounded values exactly."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, compute: str, shards: int) -> Tensor:
        return rounded_weight(weight, compute, shards, weight.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad, None, None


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
    rounded: Tensor = _StraightThrough.apply(weight, compute, shards)
    return rounded
