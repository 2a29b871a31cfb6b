"""The number formats. Saved tensors record this module's path, so the classes must stay here."""

from dataclasses import dataclass

import torch
from torch import Tensor

BLOCK = 32
E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
E4M3_NAN = 0x7F
E8M0_NAN = 255
FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)

COMPUTE_MODES = ("exact", "folded", "weight-only")
ROUNDINGS = ("rceil", "floor")
ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "relu2")

# Keeps the scale of an all-zero group from being zero in `per_token_group_quant`.
MIN_GROUP_AMAX = 1e-10

# The folding loss leaves out blocks under this, such as those that weight decay has emptied. No
# input is large enough to make them count: float16's largest would add 2^-16 to an output.
NEGLIGIBLE_WEIGHT = 2.0**-32

# Hopper sums FP8 products in fewer bits than fp32, so the error grows with K. Longer sums than
# this would leave the GEMM tolerance after an outlier, so their top bits are moved aside.
MAX_FAST_ACCUMULATION = 4096

# A fused norm keeps its row in registers.
LONGEST_NORMALIZED_ROW = 16384


def decode_scales(scales: Tensor) -> Tensor:
    """E8M0 bytes as float32: byte b is 2^(b - 127), and 255 is NaN."""
    bits = (scales.to(torch.int32) << 23).clamp_(min=0x0040_0000)  # 2^-127 is subnormal
    return bits.view(torch.float32).masked_fill_(scales == E8M0_NAN, torch.nan)


@dataclass(frozen=True, eq=False)
class MXTensor:
    """MXFP8: `data` float8_e4m3fn [..., K], and `scales` uint8 [..., K/32] holding E8M0."""

    data: Tensor
    scales: Tensor

    def __post_init__(self) -> None:
        data, scales = self.data, self.scales
        if data.dtype != E4M3 or scales.dtype != torch.uint8:
            raise ValueError(
                f"MXFP8 is float8_e4m3fn data with uint8 scales, not {data.dtype} "
                f"with {scales.dtype}"
            )
        if data.ndim == 0 or data.shape[-1] % BLOCK:
            raise ValueError(f"data's last size must be a multiple of 32: {list(data.shape)}")
        expected = [*data.shape[:-1], data.shape[-1] // BLOCK]
        if list(scales.shape) != expected:
            raise ValueError(
                f"data of shape {list(data.shape)} needs scales of shape {expected}, "
                f"not {list(scales.shape)}"
            )
        if data.device != scales.device:
            raise ValueError(f"data is on {data.device} but scales are on {scales.device}")

    @property
    def shape(self) -> torch.Size:
        return self.data.shape

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, exact in float32 unless they reach 2^128, then rounded to `dtype`."""
        blocks: Tensor = self.data.to(torch.promote_types(dtype, torch.float32))
        blocks = torch.unflatten(blocks, -1, (self.scales.shape[-1], BLOCK))
        return blocks.mul_(decode_scales(self.scales).unsqueeze(-1)).flatten(-2).to(dtype)


@dataclass(frozen=True, eq=False)
class FoldedTensor:
    """`data` float8_e4m3fn [..., K] under one power of two per row, `scales` float32 [...]."""

    data: Tensor
    scales: Tensor

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = self.data.to(torch.promote_types(dtype, torch.float32))
        return values.mul_(self.scales.unsqueeze(-1)).to(dtype)
