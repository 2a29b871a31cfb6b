"""Builds and loads Hopper's grouped GEMM, a library of its own because it needs CUTLASS."""

from functools import cache
from pathlib import Path

import torch

from mxfp8_kernels.cuda import abi
from mxfp8_kernels.cuda.hopper.library import SOURCES
from mxfp8_kernels.cuda.jit import SHARED_SOURCES, build_with_headers, type_flags
from mxfp8_kernels.cuda.loading import Function, functions_in
from mxfp8_kernels.tiles.hopper_grouped import KERNELS, W8A16_KERNELS


def _instantiation(groups: int, slabs: int, widest: int) -> str:
    """A translation unit that instantiates one kernel and registers it with the launcher."""
    return f"""#include "grouped.cuh"
namespace mxfp8 {{
static const bool registered =
    (register_grouped_kernel(describe_grouped_kernel<{groups}, {slabs}, {widest}>()), true);
}}
"""


def library_file(dtype: torch.dtype, w8a16: bool = False) -> Path:
    """Builds the W8A8 library, or with `w8a16` the W8A16 one. Needs no GPU. Raises BuildError."""
    kernels = W8A16_KERNELS if w8a16 else KERNELS
    files = {"grouped_{}_{}_{}.cu".format(*k): _instantiation(*k) for k in kernels}
    headers = (SOURCES / f"{name}.cuh" for name in ("dequant", "gate", "gemm"))
    shared = SHARED_SOURCES / "common.cuh", *headers
    files |= {path.name: path.read_text() for path in (*SOURCES.glob("grouped*"), *shared)}
    files |= abi.GATE.checks() | abi.GROUPED.checks()
    name = "cutlass-a16" if w8a16 else "cutlass"
    return build_with_headers(name, files, type_flags(dtype, w8a16), 90)


@cache
def load(dtype: torch.dtype, w8a16: bool) -> Function:
    """Returns the launcher for results of type `dtype`. Raises BuildError."""
    return functions_in(library_file(dtype, w8a16), ["grouped"])[0]
