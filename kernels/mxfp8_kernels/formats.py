"""The number formats, and the values that kernels pass to each other."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from mxfp8_kernels.layouts import Plain, Rows, elements_per_item, layout_of, nibbles

BLOCK = 32
E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
E4M3_NAN = 0x7F
E8M0_NAN = 255
_E2M1_VALUES = [sign * size for sign in (1, -1) for size in (0.0, 0.5, 1, 1.5, 2, 3, 4, 6)]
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


def decode_rows(rows: Rows, dtype: torch.dtype = torch.float32) -> Tensor:
    """Elements of any format times their scales, which are E8M0 bytes or floats, if any."""
    data, scales = rows
    wide = torch.promote_types(dtype, torch.float32)
    if data.dtype == torch.uint8:
        values = torch.tensor(_E2M1_VALUES, dtype=wide, device=data.device)[nibbles(data).int()]
    elif data.dtype == torch.int32:
        values = nibbles(data).to(wide).sub_(8)
    else:
        values = data.to(wide, copy=True)
    if groups := scales.shape[1]:
        factors = decode_scales(scales) if scales.dtype == torch.uint8 else scales
        values.view(len(values), groups, -1).mul_(factors[..., None])
    return values.to(dtype)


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
        return decode_rows(read_rows(self, everything), dtype).view(self.shape)


class Packing(NamedTuple):
    """A format of weights: the types of its items and scales, and the columns under a scale."""

    items: torch.dtype = E4M3
    scales: torch.dtype = torch.uint8
    group: int = BLOCK

    def __str__(self) -> str:
        return _PACKING_NAMES[self.items]

    def within(self, *widths: int) -> "Packing":
        """With groups that divide those too."""
        return self._replace(group=math.gcd(self.group, *widths))


MXFP8, MXFP4 = Packing(), Packing(torch.uint8)
_PACKING_NAMES = {E4M3: "MXFP8", torch.uint8: "MXFP4", torch.int32: "INT4"}


def layout_for(weight: PackedTensor) -> Plain:
    return layout_of(weight.compute, weight.backend)


def read_rows(weight: PackedTensor, place: slice) -> Rows:
    """Experts' rows are numbered end to end. The result may share the weight's memory."""
    return layout_for(weight).load(weight.data.detach(), weight.scales.detach(), place)


def write_rows(weight: PackedTensor, first: int, rows: Rows) -> None:
    """In place. Raises ValueError, and writes nothing, if they share scales with other rows."""
    layout_for(weight).store(weight.data.detach(), weight.scales.detach(), first, rows)


class Operand(NamedTuple):
    """Activations [rows, K] ready for a GEMM: 16-bit without scales, or E4M3 with them.

    Folded, a row has one float32 scale, which every backend of that mode can read. Scales
    [rows, groups] are for the backend that made them.
    """

    values: Tensor
    scales: Tensor | None


class Norm(NamedTuple):
    """RMSNorm of x [rows, K] or, after adding x to it in place, of `residual`."""

    weight: Tensor
    epsilon: float
    residual: Tensor | None = None
    out: Tensor | None = None  # gets the 16-bit result too, for a reader that is no GEMM of ours


class Activation(NamedTuple):
    """min(f(min(gate, gate_limit)), result_limit), times (clamp(up, up_limit) + up_offset).

    Without a gate the second factor is left out. The default is SwiGLU.
    """

    function: str = "silu"
    gated: bool = True
    interleaved: bool = False  # whether gate and up take turns by column, or are the two halves
    alpha: float = 1.0  # silu is x * sigmoid(alpha * x)
    gate_limit: float = math.inf
    result_limit: float = math.inf
    up_limit: float = math.inf
    up_offset: float = 0.0


SWIGLU = Activation()


class Routing(NamedTuple):
    """Which expert each row of a grouped GEMM meets. A slot is token * top_k + choice.

    Usually the slots are sorted by expert, stably, with skipped slots last. Then `ends[e]` is the
    first row past expert e, `tokens[r]` the token in row r, and `rows[token, choice]` that slot's
    row, or -1 if it is skipped; all int32. A few slots are not worth sorting. Then row r is slot r,
    and there is only `ids`, in which a number that is no expert's means skipped.
    """

    experts: int
    ends: Tensor | None = None
    tokens: Tensor | None = None
    rows: Tensor | None = None
    ids: Tensor | None = None  # int32 or int64 [tokens, top_k]


class Projection(NamedTuple):
    """The weights of a grouped GEMM, and its place in a mixture of experts."""

    weight: PackedTensor
    bias: Tensor | None = None  # float32 [experts, N]
    # The first reads a row per token, not per slot. The second comes after a first that had the
    # same routing, which is therefore complete even while the kernel just ahead still runs.
    place: Literal["first", "second", "alone"] = "alone"
    swiglu: bool = False  # whether the result is silu of its first half times its second

    def result_shape(self, x: Tensor, routing: Routing) -> tuple[int, int]:
        slots = routing.tokens if routing.ids is None else routing.ids
        rows = slots.numel() if self.place == "first" and slots is not None else x.shape[0]
        return rows, self.weight.data.shape[1] // (2 if self.swiglu else 1)
