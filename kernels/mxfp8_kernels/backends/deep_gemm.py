"""DeepGEMM. It reads MXFP8 on Blackwell, and weights folded to 128 x 128 blocks on Hopper.

DeepGEMM writes only bfloat16, so a float16 model's results are rounded to that first.
"""

import importlib
import importlib.util
from collections.abc import Hashable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from mxfp8_kernels.backends.base import Alias, Backend, DenseGemm, GroupedGemm, Quantizer
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.integers import ceil_div
from mxfp8_kernels.core.layouts import TILE, FoldedBlocks, Transposed
from mxfp8_kernels.core.operands import Activation, Operand, Projection, Routing
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.triton.activations import empty_words, prepare_words
from mxfp8_kernels.triton.grouped import most_tiles
from mxfp8_kernels.triton.padding import pad, unpad

_COMPUTE = {90: "folded", 100: "exact", 103: "exact"}
# What one scale covers: rows of the activations, rows of the weight, and columns of both.
_RECIPES = {"exact": (1, 1, 32), "folded": (1, TILE, TILE)}


@cache
def library() -> Any:
    try:
        return importlib.import_module("deep_gemm")
    except (ImportError, OSError, RuntimeError, AssertionError) as error:
        raise ValueError(f"backend deep_gemm cannot import that package: {error}") from error


def _weight_pair(weight: PackedTensor) -> tuple[Tensor, Tensor]:
    if weight.compute == "folded":
        return weight.data, weight.scales
    words = weight.scales.view(torch.int32).squeeze(-1)
    return weight.data, words.mT[..., : weight.shape[-2], :]


def _with_words(x: Operand) -> Operand:
    """Repeat a fused step's one scale per row for every 128 columns, as DeepGEMM expects."""
    values, scales = x
    assert scales is not None
    if scales.ndim == 2:
        return x
    words = empty_words(len(values), values.shape[1], scales.dtype, scales.device)
    return Operand(values, words.copy_(scales[:, None]))


def _result(x: Operand, weight: PackedTensor) -> Tensor:
    shape = len(x.values), weight.shape[-2]
    return torch.empty(shape, dtype=torch.bfloat16, device=x.values.device)


class DeepGemmQuantizer(Quantizer):
    def operand(self, x: Tensor, compute: str, activation: Activation | None = None) -> Operand:
        return prepare_words(x, compute, activation)


class DeepGemmDense(DenseGemm):
    def variant(self, rows: int, weight: PackedTensor, dtype: torch.dtype) -> Hashable:
        """DeepGEMM does not say which kernel it picks, but it picks by the number of tiles."""
        return ceil_div(rows, 16)

    def gemm(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        y, operands = _result(x, weight), (tuple(_with_words(x)), _weight_pair(weight))
        with torch.cuda.device_of(y):
            library().fp8_gemm_nt(*operands, y, recipe=_RECIPES[weight.compute], compiled_dims="nk")
        y = y.to(dtype)
        return y if bias is None else y.add_(bias)


class DeepGemmGrouped(GroupedGemm):
    """Copies the rows so that each expert's start on a tile boundary, as DeepGEMM requires."""

    fuses_activation = takes_unsorted = False

    def variant(self, rows: int, weight: PackedTensor, dtype: torch.dtype) -> Hashable:
        height = library().get_mk_alignment_for_contiguous_layout()
        return most_tiles(rows, len(weight.data), height)

    def gemm(
        self, x: Operand, projection: Projection, routing: Routing, dtype: torch.dtype
    ) -> Tensor:
        weight, height = projection.weight, library().get_mk_alignment_for_contiguous_layout()
        padded = pad(_with_words(x), projection, routing, height)
        y, operands = _result(padded.operand, weight), (tuple(padded.operand), _weight_pair(weight))
        with torch.cuda.device_of(y):
            library().m_grouped_fp8_gemm_nt_contiguous(
                *operands, y, padded.experts, recipe=_RECIPES[weight.compute]
            )
        out = torch.empty(projection.result_shape(x.values, routing), dtype=dtype, device=y.device)
        return unpad(y, padded, projection.bias, out)


def _why_not(device: Device, compute: str, shape: tuple[int, ...] | None) -> str | None:
    if device.sm not in _COMPUTE:
        return "it needs SM90, SM100 or SM103"
    if compute != _COMPUTE[device.sm]:
        return f"on SM{device.sm} it runs {_COMPUTE[device.sm]} compute alone"
    if importlib.util.find_spec("deep_gemm") is None:
        return "the package sgl-deep-gemm is not installed"
    multiple = TILE if shape and len(shape) == 3 else 16
    if shape and (shape[-2] % multiple or shape[-1] % TILE):
        return f"it needs N and K in multiples of {multiple} and {TILE}, not {list(shape[-2:])}"
    return None


# Not `tested` on Hopper: it was run there with an older DeepGEMM than the one SGLang installs.
DEEP_GEMM = Backend(
    name="deep_gemm",
    aliases=(Alias("deep_gemm"),),
    why_not=_why_not,
    quantizer=DeepGemmQuantizer(),
    dense=DeepGemmDense(),
    grouped=DeepGemmGrouped(),
    layouts={"exact": Transposed(), "folded": FoldedBlocks("on Hopper backend deep_gemm")},
)
