"""The steps between a fused qkv projection and attention."""

from torch import Tensor

from mxfp8_kernels import reference
from mxfp8_kernels.core.operands import KvSlots, Rotary
from mxfp8_kernels.ops.quantization import has_kernel
from mxfp8_kernels.triton import rotary as kernels


def rotate(
    qkv: Tensor, positions: Tensor, rotary: Rotary, cache: KvSlots | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Contiguous queries, and the keys and values, which are also stored in `cache` if given.

    All tensors are contiguous, and qkv [tokens, heads * size] may be overwritten. On a GPU, every
    other input is read while the previous kernel still runs. Safe under CUDA graph capture.
    """
    if has_kernel(qkv):
        return kernels.rotate(qkv, positions, rotary, cache)
    q, k, v = reference.rotate(qkv, positions, rotary)
    if cache is not None:
        cache.keys.flatten(1)[cache.slots], cache.values.flatten(1)[cache.slots] = k, v
    return q, k, v
