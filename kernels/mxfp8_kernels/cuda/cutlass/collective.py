"""Builds and launches grouped GEMMs made of CUTLASS collectives, through csrc/collective.cuh."""

import ctypes
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mxfp8_kernels.core import device
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.cuda import abi
from mxfp8_kernels.cuda.jit import SHARED_SOURCES, build_with_headers, type_flags
from mxfp8_kernels.cuda.loading import Function, address, current_stream, functions_in
from mxfp8_kernels.cuda.toolchain import BuildError

SOURCES = Path(__file__).parent / "csrc"

# SM version to family. A family shares its source, but each member needs its own machine code.
FAMILIES = {90: 90, 100: 100, 103: 100, 120: 120, 121: 120}
DTYPES = (torch.bfloat16, torch.float16)

_pack = abi.COLLECTIVE.pack


class Library(NamedTuple):
    run: Function
    measure: Function


class Sizes(ctypes.Structure):
    _fields_ = (("workspace", ctypes.c_int64), ("shared_memory", ctypes.c_int64))


class Recipe(NamedTuple):
    """One scaling scheme: its header csrc/<name>.cuh, the class template in it, and tile widths."""

    name: str
    template: str
    widths: Mapping[int, tuple[int, ...]]  # by family, in tokens, narrowest first

    def why_not(self, gpu: Device) -> str | None:
        if gpu.kind == "cuda" and FAMILIES.get(gpu.sm) in self.widths:
            return None
        *others, last = (f"SM{sm}" for sm, family in FAMILIES.items() if family in self.widths)
        return f"it needs {', '.join(others)} or {last}"

    def sources(self, sm: int, widths: Sequence[int]) -> dict[str, str]:
        """All widths share one translation unit: parsing CUTLASS takes longer than one kernel."""
        own = SOURCES / "collective.cuh", SOURCES / f"{self.name}.cuh"
        paths = SHARED_SOURCES / "common.cuh", *own
        kernels = ", ".join(f"mxfp8::{self.template}<{FAMILIES[sm]}, {width}>" for width in widths)
        unit = f'#include "{self.name}.cuh"\nusing Library = mxfp8::CollectiveLibrary<{kernels}>;\n'
        for name in (*Library._fields, "probe"):
            unit += f"MXFP8_EXPORT const char* mxfp8_{name}(const void* call) "
            unit += f"{{ return Library::{name}(call); }}\n"
        files = {path.name: path.read_text() for path in paths}
        return files | abi.COLLECTIVE.checks() | {"library.cu": unit}

    def library_file(self, sm: int, dtype: torch.dtype) -> Path:
        """Builds the library for results of type `dtype`. Needs no GPU. Raises BuildError."""
        if reason := self.why_not(Device("cuda", "", sm)):
            raise BuildError(f"there is no {self.name} GEMM for SM{sm}: {reason}")
        if dtype not in DTYPES:
            raise BuildError(f"the {self.name} GEMM writes bfloat16 or float16, not {dtype}")
        files = self.sources(sm, self.widths[FAMILIES[sm]])
        return build_with_headers(f"{self.name}-sm{sm}", files, type_flags(dtype), sm)

    def load(self, sm: int, dtype: torch.dtype) -> Library:
        return library_in(self.library_file(sm, dtype))

    def width(self, sm: int, rows: int, experts: int) -> int:
        """The narrowest tile that holds the mean number of rows per expert, or else the widest."""
        widths = self.widths[FAMILIES[sm]]
        return next((width for width in widths if rows <= width * experts), widths[-1])


def why_not_shape(shape: tuple[int, ...] | None, rows: int, columns: int) -> str | None:
    if shape and shape[-2] % rows:
        return f"it needs a multiple of {rows} weight rows, not {shape[-2]}"
    if shape and shape[-1] % columns:
        return f"it needs a multiple of {columns} weight columns, not {shape[-1]}"
    return None


def library_in(path: Path) -> Library:
    return Library(*functions_in(path, Library._fields))


def grouped_gemm(
    library: Library,
    width: int,
    x: tuple[Tensor, Tensor],
    weight: tuple[Tensor, Tensor],
    ends: Tensor,
    gather: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Allocates the result and the workspace, and runs the grouped GEMM.

    x and weight are each (values, scales), contiguous and in the layouts of the library's recipe.
    """
    where, (experts, n, k) = ends.device, weight[0].shape
    rows = len(x[0] if gather is None else gather)
    out = torch.empty((rows, n), dtype=dtype, device=where)
    if rows == 0:
        return out
    tensors = [address(part) for part in (*x, *weight, ends, gather, out)]
    sizes, stream, gpu = Sizes(), current_stream(where.index), device.describe(where)
    numbers = rows, experts, n, k, width, out.get_device(), gpu.sm_count

    def call(function: Function, workspace: int) -> None:
        if failure := function(
            _pack(*tensors, workspace, ctypes.addressof(sizes), stream, *numbers)
        ):
            raise RuntimeError(
                f"grouped GEMM of {rows} x {experts} x {n} x {k}: {failure.decode()}"
            )

    call(library.measure, 0)
    workspace = torch.empty(sizes.workspace, dtype=torch.uint8, device=where)
    call(library.run, workspace.data_ptr())
    return out
