"""Weights in the form in which a backend reads them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mxfp8_kernels.core.layouts import Plain, Rows, elements_per_item, layout_of, nibbles
from mxfp8_kernels.formats import BLOCK, E4M3, decode_scales

_E2M1_VALUES = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def as_factors(scales: Tensor) -> Tensor:
    """Scales as floats, whether they are stored so or as E8M0 bytes."""
    return decode_scales(scales) if scales.dtype == torch.uint8 else scales


def dequantize_rows(rows: Rows, dtype: torch.dtype = torch.float32) -> Tensor:
    """Elements of any weight format times their scales: E8M0 bytes, floats, or none."""
    data, scales = rows
    wide = torch.promote_types(dtype, torch.float32)
    if data.dtype == torch.uint8:
        values = torch.tensor(_E2M1_VALUES, dtype=wide, device=data.device)[nibbles(data).int()]
    elif data.dtype == torch.int32:
        values = nibbles(data).to(wide).sub_(8)
    else:
        values = data.to(wide, copy=True)
    if groups := scales.shape[1]:
        values.view(len(values), groups, -1).mul_(as_factors(scales)[..., None])
    return values.to(dtype)


@dataclass(frozen=True, eq=False)
class PackedTensor:
    """Weights [N, K] or [experts, N, K] as a backend reads them. From `pack` or `pack_weight_only`.

    The layout of `data` and `scales` is private and may change between releases: store MXTensors.
    """

    data: Tensor
    scales: Tensor
    compute: str
    backend: str

    @property
    def shape(self) -> torch.Size:
        shape, per_item = self.data.shape, elements_per_item(self.data.dtype)
        return shape if per_item == 1 else torch.Size((*shape[:-1], per_item * shape[-1]))

    @property
    def nbytes(self) -> int:
        return self.data.nbytes + self.scales.nbytes

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weights that the kernels multiply by."""
        everything = slice(0, self.shape[:-1].numel())
        return dequantize_rows(read_rows(self, everything), dtype).view(self.shape)


class WeightFormat(NamedTuple):
    """A weight format: the types of its items and scales, and the columns per scale."""

    items: torch.dtype = E4M3
    scales: torch.dtype = torch.uint8
    group: int = BLOCK

    def __str__(self) -> str:
        return _FORMAT_NAMES[self.items]

    def within(self, *widths: int) -> "WeightFormat":
        """This format with its group narrowed, if needed, to divide each of `widths`."""
        return self._replace(group=math.gcd(self.group, *widths))


MXFP8, MXFP4 = WeightFormat(), WeightFormat(torch.uint8)
_FORMAT_NAMES = {E4M3: "MXFP8", torch.uint8: "MXFP4", torch.int32: "INT4"}


def layout_for(weight: PackedTensor) -> Plain:
    return layout_of(weight.compute, weight.backend)


def read_rows(weight: PackedTensor, place: slice) -> Rows:
    """Rows are numbered consecutively across experts. The result may alias the weight."""
    return layout_for(weight).load(weight.data.detach(), weight.scales.detach(), place)


def write_rows(weight: PackedTensor, first: int, rows: Rows) -> None:
    """Write in place. If the rows share a scale with others, raise ValueError before writing."""
    layout_for(weight).store(weight.data.detach(), weight.scales.detach(), first, rows)
