"""Batch sizes that reach every variant of a layer's kernels, so that all compile at start-up."""

import torch
from torch import Tensor

from mxfp8_kernels.backends.registry import BACKENDS
from mxfp8_kernels.core.packed import PackedTensor

QUANTIZER_ROW_COUNTS = (1, 257)
# Beyond this many rows, in total or per expert, the choice of kernel no longer changes.
_MAX_ROWS, _MAX_ROWS_PER_EXPERT = 20000, 600


def dense_row_counts(weight: PackedTensor, dtype: torch.dtype) -> list[int]:
    rising, dense = (*range(1, 257), *range(257, _MAX_ROWS, 16)), BACKENDS[weight.backend].dense
    first = {dense.variant(rows, weight, dtype): rows for rows in reversed(rising)}
    return sorted({*QUANTIZER_ROW_COUNTS, *first.values()})


def expert_token_counts(
    weight: PackedTensor, dtype: torch.dtype, top_k: int, most_tokens: int
) -> list[int]:
    """The counts 2^i and 3 * 2^i, which reach each of our own kernels, and one per `variant`.

    A library may switch kernels at finer steps, which its `variant` reports.
    """
    last = min(most_tokens, max(_MAX_ROWS_PER_EXPERT * len(weight.data) // top_k, 4096))
    steps = (start << i for i in range(last.bit_length()) for start in (1, 3))
    counts = {min(count, last) for count in steps}
    falling, variant = range(most_tokens, 0, -1), BACKENDS[weight.backend].grouped.variant
    counts.update({variant(count * top_k, weight, dtype): count for count in falling}.values())
    return sorted(counts)


def even_routes(
    tokens: int, experts: int, top_k: int, where: torch.device
) -> tuple[Tensor, Tensor]:
    """Top-k weights and ids that spread tokens evenly, in the types of SGLang's routers."""
    ids = torch.arange(tokens * top_k, dtype=torch.int32, device=where).view(tokens, top_k)
    return torch.ones(ids.shape, dtype=torch.float32, device=where), ids % experts
