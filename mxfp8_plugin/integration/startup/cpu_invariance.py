"""Deterministic inference on the CPU, where SGLang's own kernels for it do not run."""

from functools import cache

import torch
from torch import Tensor


def _mm_by_rows(a: Tensor, b: Tensor) -> Tensor:
    """BLAS picks its summation order by the number of rows, so it gets one row at a time."""
    out, weight = a.new_empty((a.shape[0], b.shape[1])), b.t().float()
    for row, target in zip(a.float(), out, strict=True):
        target.copy_(torch.mv(weight, row.clone()))  # alignment changes the order too
    return out


def _addmm_by_rows(bias: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    gemm = _mm_by_rows(a.float(), b).mul_(alpha)
    return (gemm.add_(bias, alpha=beta) if beta else gemm).to(a.dtype)


@cache
def enable() -> torch.library.Library:
    """Override torch's matmuls. They stay so while the library lives, and the cache keeps it."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("mm", _mm_by_rows, "CPU")
    library.impl("addmm", _addmm_by_rows, "CPU")
    return library


def sample_with_seed(logprobs: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """One draw per row, [rows, 1], which depends on that row's seed and position alone."""
    draws = []
    for row, seed, position in zip(logprobs, seeds.tolist(), positions.tolist(), strict=True):
        generator = torch.Generator().manual_seed(hash((seed, position)))
        draws.append(torch.multinomial(row.double().softmax(0), 1, generator=generator))
    return torch.stack(draws)
