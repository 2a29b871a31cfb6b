"""Recognizes quantized weights and their scales, in any dialect, by name, dtype and shape.

A weight's "plain name" is its name in the unquantized model.
"""

import re
from collections.abc import Sequence
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from mxfp8_kernels.host import (
    BLOCK,
    E4M3,
    E8M0_NAN,
    FLOAT_DTYPES,
    MXFP4,
    WeightFormat,
    decode_scales,
)
from mxfp8_plugin.checkpoint.layer_names import experts_of, module_of

MX_BLOCK = (1, BLOCK)
COARSE_BLOCKS = ((32, 32), (128, 128))
_BYTE_SCALES = (torch.uint8, torch.float8_e8m0fnu)
_LARGEST_FLOAT_SCALE = 2.0**118  # the largest element times this still rounds to a finite value

# Patterns for the name of a scale tensor, each with the template for its weight's plain name.
# SGLang's loader may have appended "_inv" to any of them.
_SCALE_NAMES = (
    (re.compile(r"(.*\.)_(\w+?)_scale(?:_inv)?"), r"\1\2"),  # torchao
    (re.compile(r"((?:.*\.)?weight)_(?:quantizer\.)?scale(?:_inv)?"), r"\1"),
    (re.compile(r"(.*\.experts\.\w+_proj)(?:_weight)?_scale(?:_inv)?"), r"\1"),
    (re.compile(r"(.*\.w\d+_weight)_scale(?:_inv)?"), r"\1"),
)
# DeepSeek V4 and MLX use these short names. Other models have ordinary float parameters with the
# same names, so only a tensor of bytes counts as scales.
_SHORT_SCALE_NAME = re.compile(r"(.*)\.scales?")
_TORCHAO_WEIGHT = re.compile(r"(.*\.)_(\w+)_qdata")

# The names that ModelOpt, Quark, compressed-tensors and vLLM give a KV-cache scale.
KV_SCALE = re.compile(
    r"(.*?)\.(?:attn\.)??(?:([kv])_proj\.(?:[kv]_|output_|output_quantizer\.)|([kv]|kv)_)scale"
)

# Routed experts may be 4-bit: MXFP4 packed in any of these byte types, or INT4 packed in int32.
_FOUR_BIT_TYPES = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2, torch.int32)
_ASYMMETRIC_OR_REORDERED = (".weight_zero_point", ".weight_g_idx")


class Layout(NamedTuple):
    block: tuple[int, int]  # the rows and columns that share one scale
    swizzled: bool = False


def scale_owner(name: str, dtype: torch.dtype) -> str | None:
    """If this tensor is a weight's scales, the plain name of that weight."""
    if "scale" not in name:
        return None
    for pattern, owner in _SCALE_NAMES:
        if match := pattern.fullmatch(name):
            return match.expand(owner)
    match = _SHORT_SCALE_NAME.fullmatch(name)
    return f"{match[1]}.weight" if match and dtype in _BYTE_SCALES else None


def quantized_name(name: str, dtype: torch.dtype, shape: Sequence[int]) -> str | None:
    """The plain name, if this tensor is a quantized weight. Ask `scale_owner` first.

    Raises ValueError for a quantization format that the plugin does not serve.
    """
    four_bit = dtype in _FOUR_BIT_TYPES and name.endswith((".weight", ".weight_packed"))
    if four_bit and experts_of(module_of(name)) and (dtype != torch.int32 or "_packed" in name):
        name, dtype = name.removesuffix("_packed"), E4M3
    if name.endswith(_ASYMMETRIC_OR_REORDERED):
        raise ValueError(
            "is for weights with zero points or reordered groups, which are not served"
        )
    if dtype == E4M3 or (dtype == torch.uint32 and name.endswith(".weight")):  # MLX packs uint32
        if len(shape) not in (2, 3) or 0 in shape:
            raise ValueError(f"is quantized, but its shape {list(shape)} is no matrix's")
        match = _TORCHAO_WEIGHT.fullmatch(name)
        return match[1] + match[2] if match else name
    packed = dtype.itemsize == 1 or not dtype.is_floating_point
    if packed and name.endswith(("weight", "_proj", "_packed", "_qdata", "_blocks")):
        raise ValueError(f"is {dtype}, which is another quantization format than MXFP8")
    return None


def is_kv_scale(name: str) -> bool:
    return "scale" in name and KV_SCALE.fullmatch(name) is not None


def is_redundant(name: str) -> bool:
    """Whether this is compressed-tensors' `weight_shape`, which the packed shape implies."""
    return name.endswith(".weight_shape")


def is_four_bit(dtype: torch.dtype) -> bool:
    """Whether a quantized weight of this dtype holds packed 4-bit elements."""
    return dtype in _FOUR_BIT_TYPES


def element_shape(dtype: torch.dtype, shape: Sequence[int]) -> tuple[int, ...]:
    """A quantized weight's shape, with K counted in elements instead of packed items."""
    return (*shape[:-1], shape[-1] * dtype.itemsize * (2 if is_four_bit(dtype) else 1))


def four_bit_format(
    items: torch.dtype, weight: Sequence[int], dtype: torch.dtype, shape: Sequence[int]
) -> WeightFormat:
    """Identify a 4-bit weight's format. Raises ValueError if the scales fit none.

    `items` is the weight's packed dtype and `weight` its `element_shape`. `dtype` and `shape` are
    those of the scales.
    """
    *rows, k = weight
    groups = shape[-1] if list(shape[:-1]) == rows else 0
    if items != torch.int32:
        if dtype not in _BYTE_SCALES or groups * BLOCK != k:
            raise ValueError(
                f"is {list(shape)} of {dtype}, but MXFP4 of {list(weight)} needs E8M0 bytes "
                f"{[*rows, ceil(k / BLOCK)]}. No other format of bytes is served"
            )
        return MXFP4
    if dtype not in FLOAT_DTYPES or groups == 0 or k % (groups * BLOCK):
        raise ValueError(
            f"is {list(shape)} of {dtype}, but INT4 of {list(weight)} needs floats for each row, "
            f"in groups of a multiple of {BLOCK}"
        )
    return WeightFormat(items, dtype, k // groups)


def scale_layout(weight: Sequence[int], dtype: torch.dtype, shape: Sequence[int]) -> Layout:
    """Identify the layout of scales with this `dtype` and `shape`, or raise ValueError.

    `weight` is the weight's `element_shape`.
    """
    if dtype not in (*_BYTE_SCALES, *FLOAT_DTYPES):
        raise ValueError(f"is {dtype}; MXFP8 scales are E8M0 bytes, or floats that are powers of 2")
    *experts, n, k = weight
    for rows, columns in (MX_BLOCK, *COARSE_BLOCKS):
        if list(shape) == [*experts, ceil(n / rows), ceil(k / columns)]:
            return Layout((rows, columns))
    if dtype in _BYTE_SCALES and list(shape) == [*experts, 32 * ceil(n / 128), 16 * ceil(k / 128)]:
        return Layout(MX_BLOCK, swizzled=True)
    raise ValueError(
        f"has shape {list(shape)}, but a weight of {list(weight)} "
        f"needs {[*experts, n, ceil(k / BLOCK)]}"
    )


def fp8_layout(
    weight: Sequence[int],
    dtype: torch.dtype,
    shape: Sequence[int],
    declared: tuple[int, int],
    transposed: bool,
) -> Layout:
    """Identify the scales of plain FP8: one for each tensor, row, or block of the `declared` size.

    The block is returned as for [N, K], even if the weight is `transposed`. Raises ValueError.
    """
    if dtype not in (*_BYTE_SCALES, *FLOAT_DTYPES):
        raise ValueError(f"is {dtype}, but scales must be floats or E8M0 bytes")
    *experts, rows, columns = weight
    n, k = (columns, rows) if transposed else (rows, columns)

    def fits(*sizes: int) -> bool:  # producers differ in which sizes of 1 they write
        return [size for size in shape if size != 1] == [size for size in sizes if size != 1]

    grid = [ceil(rows / declared[0]), ceil(columns / declared[1])] if min(declared) > 0 else None
    is_flat = len(shape) < len(weight)
    # In a square stack, only the side on which the 1 stands says that the scales go by rows.
    by_rows = fits(*experts, n) and (
        is_flat or shape[-2 if transposed else -1] == 1 or (transposed and n != k)
    )
    if grid and fits(*experts, *grid) and (not by_rows or list(shape[-2:]) == grid):
        block = (declared[1], declared[0]) if transposed else declared
        if block[1] % BLOCK:
            raise ValueError(f"has blocks {block[1]} columns wide, which is no multiple of 32")
        return Layout(block)
    if fits() or fits(*experts):
        return Layout((n, k))
    if by_rows and is_flat and grid and fits(*experts, *grid):
        raise ValueError(f"has shape {list(shape)}, which fits both rows and blocks")
    if by_rows:
        return Layout((1, k))
    raise ValueError(
        f"has shape {list(shape)}, which for a weight of {list(weight)} is one scale neither for "
        "the tensor, for each row, nor for each block of the config's size"
    )


def plain_scales(scales: Tensor, weight: Sequence[int]) -> Tensor:
    """Convert scales of any layout, exactly, to one for each 32 columns: [..., N, ceil(K / 32)].

    They are E8M0 bytes, or float32 for coarse blocks whose scales are not all powers of two.
    Raises ValueError for a scale that is NaN, or that the layout does not allow.
    """
    layout = scale_layout(weight, scales.dtype, scales.shape)
    *experts, n, k = weight
    plain = _bytes_if_possible(scales, layout)
    if layout.swizzled:
        # Tiles of 128 rows by 4 columns, each stored as [row % 32][row // 32][column].
        tiles = plain.reshape(*experts, ceil(n / 128), ceil(k / 128), 32, 4, 4)
        plain = tiles.transpose(-4, -2).reshape(*experts, 128 * ceil(n / 128), -1)
    elif layout.block != MX_BLOCK:
        plain = plain.repeat_interleave(layout.block[0], -2)
        plain = plain.repeat_interleave(layout.block[1] // BLOCK, -1)
    plain = plain[..., :n, : ceil(k / BLOCK)]
    if plain.dtype == torch.uint8 and plain.max() == E8M0_NAN:
        raise ValueError("holds NaN (byte 255): the source held NaN or Inf, or the file is damaged")
    return plain


def _bytes_if_possible(scales: Tensor, layout: Layout) -> Tensor:
    if scales.dtype in _BYTE_SCALES:
        return scales.view(torch.uint8)
    values = scales.float()
    exponents = (values.view(torch.int32) >> 23).to(torch.uint8)
    wrong = decode_scales(exponents) != values
    if not wrong.any():
        return exponents
    if layout.block == MX_BLOCK:
        raise ValueError(f"holds {values[wrong][0].item():g}, which is no power of two: not MXFP8")
    if (wrong := ~((values >= 0) & (values <= _LARGEST_FLOAT_SCALE))).any():
        raise ValueError(f"holds {values[wrong][0].item():g}, but a scale must be from 0 to 2^118")
    return values
