"""Argument checks that the public GEMMs share."""

from collections.abc import Callable

import torch
from torch import Tensor

from mxfp8_kernels.backends.registry import BACKENDS
from mxfp8_kernels.core.packed import PackedTensor

INDEX_DTYPES = (torch.int32, torch.int64)


def checked_rows(x: Tensor, weight: PackedTensor, weight_dims: int) -> Tensor:
    """Check x against the weight, and view it as [rows, K] with unit stride along K."""
    if not isinstance(weight, PackedTensor):
        raise TypeError(f"weights must come from pack(), not be a {type(weight).__name__}")
    data, shape = weight.data, weight.shape
    if data.ndim != weight_dims:
        wanted = "[N, K]" if weight_dims == 2 else "[experts, N, K]"
        raise ValueError(f"the weights must be {wanted}, not {list(shape)}")
    if x.ndim == 0 or x.shape[-1] != shape[-1]:
        raise ValueError(f"x is {list(x.shape)}, but the weights have K = {shape[-1]}")
    if x.device != data.device:
        raise ValueError(f"x is on {x.device}, but the weights are on {data.device}")
    dtypes = BACKENDS[weight.backend].dtypes
    if x.dtype not in dtypes:
        raise ValueError(f"x is {x.dtype}, but backend {weight.backend} takes {dtypes}")
    if data.itemsize == 2 and x.dtype != data.dtype:
        raise ValueError(f"x is {x.dtype}, but the weights are {data.dtype}")
    if x.requires_grad:
        x = x.detach()
    if x.ndim != 2:
        x = x.reshape(-1, x.shape[-1])
    return x if x.stride(1) == 1 else x.contiguous()


def checked(
    name: str, tensor: Tensor, x: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]
) -> Tensor:
    """The tensor, detached and contiguous, if it has that shape, such a type and x's device."""
    if tensor.shape != shape or tensor.dtype not in dtypes or tensor.device != x.device:
        raise ValueError(
            f"{name} must be {list(shape)} of {' or '.join(map(str, dtypes))} on {x.device}, "
            f"not {list(tensor.shape)} of {tensor.dtype} on {tensor.device}"
        )
    return tensor.detach().contiguous()


def by_counts(
    rows_per_expert: Tensor, x: Tensor, experts: int, gemm: Callable[[Tensor], Tensor]
) -> Tensor:
    """Call `gemm` with each expert's end row, and zero the result's rows past the last expert.

    Invalid counts raise on the CPU. On a GPU they make the result NaN, which needs no sync.
    """
    m, counts = len(x), checked("rows_per_expert", rows_per_expert, x, (experts,), INDEX_DTYPES)
    ends = counts.clamp(max=m + 1).cumsum(0)  # so that the sum cannot wrap around
    invalid = (counts.min() < 0) | (ends[-1] > m)
    if x.is_cpu and invalid:
        raise ValueError(f"rows_per_expert {counts.tolist()} does not fit {m} rows")
    ends = ends.masked_fill_(invalid, 0).int()
    unused = torch.arange(m, device=x.device) >= ends[-1]
    return gemm(ends).masked_fill_(unused[:, None], 0.0).masked_fill_(invalid, torch.nan)
