"""Builds and loads the Hopper kernels that need no CUTLASS: dense GEMM, quantizer and routing."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from mxfp8_kernels.cuda import abi
from mxfp8_kernels.cuda.jit import SHARED_SOURCES, build, type_flags
from mxfp8_kernels.cuda.loading import Function, functions_in
from mxfp8_kernels.tiles.hopper_dense import kernels_for

SOURCES = Path(__file__).parent / "csrc"


class Library(NamedTuple):
    dense: Function
    rows: Function
    route: Function


def _instantiation(width: int, dequantizes_to: torch.dtype | None) -> str:
    """A translation unit with the WGMMA wrapper of one width, and the dense kernels that use it.

    The wrapper is generated because its PTX has to list every accumulator register.
    """
    count = width // 2
    registers = ", ".join(f"%{i}" for i in range(count))
    outputs = ", ".join(f'"+f"(acc[{i}])' for i in range(count))
    if dequantizes_to is None:
        types, a, inputs = "k32.f32.e4m3.e4m3", "uint64_t a", '"l"(a)'
        operands = f"%{count + 1}, %{count}, 1, 1, 1"
    else:
        types = "k16.f32.f16.f16" if dequantizes_to == torch.float16 else "k16.f32.bf16.bf16"
        a, inputs = "const uint32_t (&a)[4]", ", ".join(f'"r"(a[{i}])' for i in range(4))
        operands = f"{{{', '.join(f'%{count + i}' for i in range(1, 5))}}}, %{count}, 1, 1, 1, 0"
    kernels = "".join(
        f"register_dense_kernel(describe_dense_kernel<{groups}, {width}, {tokens_as_a}>()), "
        for groups, own_width, tokens_as_a in kernels_for(dequantizes_to is not None)
        if own_width == width
    )
    return f"""#include "dense.cuh"
namespace mxfp8 {{
template <>
__device__ __forceinline__
void wgmma<{width}>(float (&acc)[{count}], {a}, uint64_t b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{width}{types} {{{registers}}}, {operands};"
               : {outputs} : "l"(b), {inputs});
}}
static const bool registered = ({kernels}true);
}}
"""


def library_file(dtype: torch.dtype, w8a16: bool = False) -> Path:
    """Builds the W8A8 library, or with `w8a16` the W8A16 one. Needs no GPU. Raises BuildError."""
    own = (path for path in SOURCES.iterdir() if not path.name.startswith(("grouped", "gemv")))
    files = {path.name: path.read_text() for path in (*own, *SHARED_SOURCES.iterdir())}
    files |= abi.GATE.checks() | abi.DENSE.checks() | abi.ROWS.checks() | abi.ROUTE.checks()
    for width in sorted({width for _, width, _ in kernels_for(w8a16)}, reverse=True):
        files[f"dense_{width}.cu"] = _instantiation(width, dtype if w8a16 else None)
    return build("hopper-a16" if w8a16 else "hopper", files, type_flags(dtype, w8a16))


@cache
def load(dtype: torch.dtype, w8a16: bool) -> Library:
    """Returns the launchers for activations of type `dtype`. Raises BuildError."""
    return Library(*functions_in(library_file(dtype, w8a16), Library._fields))
