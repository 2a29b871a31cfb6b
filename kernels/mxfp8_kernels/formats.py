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

# `per_token_group_quant` clamps a group's amax to this, so an all-zero group gets a nonzero scale.
MIN_GROUP_AMAX = 1e-10

# The folding loss ignores blocks whose largest weight is below this, such as those that weight
# decay has emptied. They cannot matter: times float16's largest input, such a weight adds 2^-16 to
# an output.
NEGLIGIBLE_WEIGHT = 2.0**-32

# Hopper's FP8 tensor cores accumulate with less precision than float32, so the error grows with K.
# Past this many columns, one outlier could push a result out of the GEMM tolerance, so the kernels
# then promote the accumulator: they move its high bits to separate registers.
MAX_FAST_ACCUMULATION = 4096

# The fused RMSNorm keeps a whole row in registers, which limits the row's length.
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
        """Elements times their scales, rounded to `dtype`. Exact in float32 below 2^128."""
        blocks: Tensor = self.data.to(torch.promote_types(dtype, torch.float32))
        blocks = torch.unflatten(blocks, -1, (self.scales.shape[-1], BLOCK))
        return blocks.mul_(decode_scales(self.scales).unsqueeze(-1)).flatten(-2).to(dtype)


@dataclass(frozen=True, eq=False)
class FoldedTensor:
    """FP8 with one power-of-two scale per row, in place of MXFP8's scale per block of 32.

    `data` is float8_e4m3fn [..., K], and `scales` is float32 [...].
    """

    data: Tensor
    scales: Tensor

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = self.data.to(torch.promote_types(dtype, torch.float32))
        return values.mul_(self.scales.unsqueeze(-1)).to(dtype)
