"""What goes into the library of Hopper kernels, and how its functions are called."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from mxfp8_kernels.cuda.build import BuildError, build
from mxfp8_kernels.hopper_tiles import KERNELS

SOURCES = Path(__file__).parent / "csrc"

# Takes its packed arguments, and returns None or what went wrong.
Function = Callable[[bytes], bytes | None]


class Library(NamedTuple):
    dense: Function
    rows: Function
    route: Function


def _instantiation(width: int) -> str:
    """The product of one width, which has to name each of its registers, and the kernels on it."""
    sums = range(width // 2)
    registers = ", ".join(f"%{i}" for i in sums)
    outputs = ", ".join(f'"+f"(sum[{i}])' for i in sums)
    kernels = "".join(
        f"register_dense_kernel(describe_dense_kernel<{groups}, {width}, {flipped}>()), "
        for groups, own_width, flipped in KERNELS
        if own_width == width
    )
    return f"""#include "dense.cuh"
namespace mxfp8 {{
template <>
__device__ __forceinline__
void multiply<{width}>(float (&sum)[{len(sums)}], uint64_t a, uint64_t b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{width}k32.f32.e4m3.e4m3 "
               "{{{registers}}}, %{len(sums)}, %{len(sums) + 1}, 1, 1, 1;"
               : {outputs} : "l"(a), "l"(b));
}}
static const bool registered = ({kernels}true);
}}
"""


def type_flags(dtype: torch.dtype) -> list[str]:
    return ["-DMXFP8_FLOAT16"] if dtype == torch.float16 else []


def library_file(dtype: torch.dtype) -> Path:
    files = {path.name: path.read_text() for path in SOURCES.iterdir()}
    widths = sorted({width for _, width, _ in KERNELS}, reverse=True)
    files |= {f"dense_{width}.cu": _instantiation(width) for width in widths}
    return build("hopper", files, type_flags(dtype))


def functions_in(path: Path, names: Sequence[str]) -> list[Function]:
    """Raises BuildError if the driver cannot run that library."""
    try:
        library = ctypes.PyDLL(str(path))  # the calls are too short to be worth releasing the GIL
    except OSError as error:
        raise BuildError(f"{error}; delete that file to have it built again") from None
    functions = [getattr(library, f"mxfp8_{name}") for name in (*names, "probe")]
    for function in functions:
        function.argtypes, function.restype = [ctypes.c_char_p], ctypes.c_char_p
    if fault := library.mxfp8_probe(b""):
        raise BuildError(f"{path} cannot run: {fault.decode()}. Delete it, and use an older nvcc")
    return functions[:-1]


@cache
def load(dtype: torch.dtype) -> Library:
    """For activations of this type. Raises BuildError."""
    return Library(*functions_in(library_file(dtype), Library._fields))


def current_stream(device_index: int) -> int:
    """`torch.cuda.current_stream` costs as much as a launch."""
    return torch._C._cuda_getCurrentRawStream(device_index)
