"""Hopper's default backend: our CUDA and CUTLASS kernels, or cuBLASLt where that is faster.

If our kernels cannot be built, Triton's run in their place.
"""

from collections.abc import Hashable

import torch
from torch import Tensor

from mxfp8_kernels.backends.base import Alias, Backend, DenseGemm, on_gpu, on_hopper
from mxfp8_kernels.backends.cutlass import (
    CUTLASS,
    NO_CUDA_KERNELS,
    CudaQuantizer,
    CutlassGrouped,
    has_cuda_kernels,
)
from mxfp8_kernels.backends.hopper_gemv import HOPPER_GEMV
from mxfp8_kernels.backends.triton import TRITON, choice_for
from mxfp8_kernels.core import device
from mxfp8_kernels.core.operands import Activation, Operand
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.cuda.hopper import gemv_library, library, rows
from mxfp8_kernels.cuda.hopper.dense import CUT_MULTIPLE, dense_gemm, dense_gemm_split_output
from mxfp8_kernels.formats import MAX_FAST_ACCUMULATION
from mxfp8_kernels.tiles import selection


def cublas_gemm(
    x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    assert x.scales is not None
    return torch._scaled_mm(
        x.values,
        weight.data.t(),
        x.scales[:, None],
        weight.scales[None, :],
        bias=bias,
        out_dtype=dtype,
        use_fast_accum=x.values.shape[1] <= MAX_FAST_ACCUMULATION,
    )


class HopperDense(DenseGemm):
    """With `in_layer`, it prefers the tiles that were tuned inside a whole decoder layer."""

    gemv = HOPPER_GEMV
    libraries = (library.library_file, gemv_library.library_file)

    def __init__(self, in_layer: bool = False) -> None:
        self._in_layer = in_layer

    def _choice(self, x: Operand, weight: PackedTensor, gated: bool) -> selection.HopperChoice:
        values, (n, k) = x.values, weight.data.shape
        gpu = device.describe(values.device)
        return selection.choose_for_hopper(gpu, values.shape[0], n, k, gated, self._in_layer)

    def variant(self, rows: int, weight: PackedTensor, dtype: torch.dtype) -> Hashable:
        return None if has_cuda_kernels(dtype) else choice_for(rows, weight)

    def missing_kernels(self, dtype: torch.dtype) -> str | None:
        return None if has_cuda_kernels(dtype) else NO_CUDA_KERNELS

    def gemm(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        if has_cuda_kernels(dtype):
            tile, library_is_faster = self._choice(x, weight, False)
            if not library_is_faster:
                return dense_gemm(x, weight, bias, dtype, tile)
        elif not choice_for(x.values.shape[0], weight).library_is_faster:
            return TRITON.dense.gemm(x, weight, bias, dtype)
        return cublas_gemm(x, weight, bias, dtype)

    def gemm_split_output(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype, cut: int
    ) -> tuple[Tensor, Tensor]:
        if not has_cuda_kernels(dtype) or cut % CUT_MULTIPLE:
            return super().gemm_split_output(x, weight, bias, dtype, cut)
        return dense_gemm_split_output(
            x, weight, bias, dtype, self._choice(x, weight, False).tile, cut
        )

    def gemm_gated(
        self,
        x: Operand,
        weight: PackedTensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        activation: Activation,
    ) -> Operand:
        if not has_cuda_kernels(dtype) or weight.data.shape[0] > 2 * rows.LONGEST_ROW:
            return super().gemm_gated(x, weight, bias, dtype, activation)
        tile = self._choice(x, weight, True).tile
        return rows.quantize_rows(dense_gemm(x, weight, bias, dtype, tile, activation))


HOPPER = Backend(
    name="auto",  # as the log shows it. On other GPUs the flag value "auto" selects later backends.
    aliases=(Alias("auto", on_gpu),),
    why_not=CUTLASS.why_not,  # the dense GEMMs accept every shape that backend `cutlass` does
    quantizer=CudaQuantizer(),
    dense=HopperDense(),
    fused_dense=HopperDense(in_layer=True),
    grouped=CutlassGrouped(fallback=TRITON.grouped),
    tested=on_hopper,
)
