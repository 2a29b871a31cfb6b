"""Reads a range of a stored matrix's rows with their scales, and nothing else of the file."""

from math import ceil, prod
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mxfp8_kernels import MXTensor
from mxfp8_kernels.host import (
    BLOCK,
    E4M3,
    FLOAT_DTYPES,
    Rows,
    as_factors,
    check_finite,
    dequantize_rows,
)
from mxfp8_plugin.checkpoint import storage
from mxfp8_plugin.checkpoint.files import CheckpointError, Entry
from mxfp8_plugin.checkpoint.manifest import Matrix
from mxfp8_plugin.checkpoint.quantized_tensor import encode
from mxfp8_plugin.checkpoint.storage import Layout

_SWIZZLED_ROWS = 128
_E4M3_VALUES = torch.arange(256, dtype=torch.uint8, device="cpu").view(E4M3).float()


class Part(NamedTuple):
    """Rows of one expert's [N, K] matrix. A plain matrix is expert 0."""

    matrix: Matrix
    expert: int
    rows: range
    transposed: bool = False  # whether it is stored as [K, N]
    layout: Layout | None = None  # of the scales of FP8 elements, as if it were stored as [N, K]

    @property
    def sizes(self) -> tuple[int, int]:
        """N and K of the whole matrix."""
        *_, n, k = self.matrix.shape
        return (k, n) if self.transposed else (n, k)

    @property
    def nbytes(self) -> int:
        """Its share of the stored bytes."""
        return self.matrix.nbytes * len(self.rows) * self.sizes[1] // prod(self.matrix.shape)

    def read(self, device: torch.device) -> Tensor | Rows:
        """Floats as they are stored, or else elements with a scale for each 32 columns.

        Those scales are floats, or E8M0 bytes, with which FP8 elements are MXFP8 as they stand.
        """
        weight, scales = self.matrix.weight, self.matrix.scales
        elements = self._elements(device)
        if scales is None:
            return elements
        if self.layout is None:  # 4-bit experts
            first = self.expert * self.sizes[0] + self.rows.start
            factors = _rows(scales, first, len(self.rows), scales.shape[-1]).to(device)
            return encode(elements, str(weight), factors, str(scales)).checked(device)
        elements = elements.view(torch.uint8)
        if padding := -self.sizes[1] % BLOCK:
            elements = F.pad(elements, (0, padding))
        rows = Rows(elements.view(E4M3), self._scales(scales, self.layout).to(device))
        try:
            if rows.scales.dtype == torch.uint8:
                check_finite(MXTensor(*rows))
        except ValueError as error:
            raise CheckpointError(f"{weight}: {error}") from None
        return rows

    def values(self, stored: Tensor | Rows) -> Tensor:
        """What `read` returned, as floats. Quantized rows become float32."""
        if isinstance(stored, Tensor):
            return stored
        data, scales = stored
        if data.dtype != E4M3 or not data.is_cpu:
            return dequantize_rows(stored)[:, : self.sizes[1]]
        # A table is five times as fast as torch's cast, and its result can be scaled in place.
        values = _E4M3_VALUES.index_select(0, data.view(torch.uint8).flatten().int())
        values.view(*scales.shape, BLOCK).mul_(as_factors(scales)[..., None])
        return values.view_as(data)[:, : self.sizes[1]]

    def _elements(self, device: torch.device) -> Tensor:
        entry, (n, k), pinned = self.matrix.weight, self.sizes, device.type == "cuda"
        if not self.transposed:
            first = self.expert * n + self.rows.start
            rows = _rows(entry, first, len(self.rows), entry.shape[-1], pinned)
            return rows.to(device, non_blocking=True)
        size = entry.dtype.itemsize
        raw = torch.empty((k, len(self.rows) * size), dtype=torch.uint8, pin_memory=pinned)
        entry.read_runs_into(raw, (self.expert * k * n + self.rows.start) * size, n * size)
        return raw.view(entry.dtype).to(device, non_blocking=True).t().contiguous()

    def _scales(self, entry: Entry, layout: Layout) -> Tensor:
        (n, k), (height, width) = self.sizes, layout.block
        if layout.swizzled:
            return self._unswizzled(entry)
        down, across = ceil(n / height), ceil(k / width)
        expert = self.expert if prod(entry.shape) > 1 else 0
        top, bottom = self.rows.start // height, ceil(self.rows.stop / height)
        if self.transposed:
            grid = _rows(entry, expert * across, across, down).t()[top:bottom]
        else:
            grid = _rows(entry, expert * down + top, bottom - top, across)
        grid = grid.float() if grid.dtype in FLOAT_DTYPES else grid.view(torch.uint8)
        if layout.block == storage.MX_BLOCK:
            return grid.contiguous()
        rows = torch.arange(self.rows.start, self.rows.stop) // height - top
        return grid[:, torch.arange(0, k, BLOCK) // width][rows]

    def _unswizzled(self, entry: Entry) -> Tensor:
        """Each band of 128 rows has its scales together, in 32 rows of the stored tensor."""
        (n, k), rows = self.sizes, self.rows
        top, bottom = rows.start // _SWIZZLED_ROWS, ceil(rows.stop / _SWIZZLED_ROWS)
        first, start = self.expert * entry.shape[-2] + 32 * top, top * _SWIZZLED_ROWS
        bands = _rows(entry, first, 32 * (bottom - top), entry.shape[-1])
        try:
            plain = storage.plain_scales(bands, (min(n, bottom * _SWIZZLED_ROWS) - start, k))
        except ValueError as error:
            raise CheckpointError(f"{entry} {error}") from None
        return plain[rows.start - start : rows.stop - start].contiguous()


def _rows(entry: Entry, first: int, count: int, width: int, pinned: bool = False) -> Tensor:
    """Rows of a tensor, taken as a matrix that is `width` items wide."""
    row_bytes = width * entry.dtype.itemsize
    raw = torch.empty(count * row_bytes, dtype=torch.uint8, pin_memory=pinned)
    entry.read_into(raw, first * row_bytes)
    return raw.view(entry.dtype).view(count, width)
