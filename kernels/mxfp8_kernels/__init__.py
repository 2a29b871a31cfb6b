"""MXFP8 tensors and the kernels that multiply by them. Needs torch and Triton, not SGLang.

The names in `__all__` are the public interface. Every submodule is private.
"""

from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.formats import FoldedTensor, MXTensor
from mxfp8_kernels.ops.blockwise import blockwise_grouped_gemm
from mxfp8_kernels.ops.linear import grouped_gemm, linear
from mxfp8_kernels.ops.moe import fused_moe
from mxfp8_kernels.ops.packing import pack
from mxfp8_kernels.ops.quantization import dequantize, fold, per_token_group_quant, quantize
from mxfp8_kernels.ops.weight_only import pack_weight_only

__all__ = [
    "FoldedTensor",
    "MXTensor",
    "PackedTensor",
    "blockwise_grouped_gemm",
    "dequantize",
    "fold",
    "fused_moe",
    "grouped_gemm",
    "linear",
    "pack",
    "pack_weight_only",
    "per_token_group_quant",
    "quantize",
]
