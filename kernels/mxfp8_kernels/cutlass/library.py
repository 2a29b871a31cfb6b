"""Where CUTLASS's headers are, and what is built from them."""

import importlib.util
import os
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import torch

from mxfp8_kernels.cuda.build import BuildError, build
from mxfp8_kernels.cuda.library import SOURCES, Function, functions_in, type_flags
from mxfp8_kernels.grouped_tiles import DECODING_KERNELS, KERNELS

OWN_SOURCES = Path(__file__).parent / "csrc"


def find_headers() -> Path:
    """Raises BuildError."""
    if home := os.environ.get("CUTLASS_PATH"):
        folder = Path(home, "include")
    elif (spec := importlib.util.find_spec("flashinfer")) and spec.origin:  # SGLang installs it
        folder = Path(spec.origin).parent / "data" / "cutlass" / "include"
    else:
        raise BuildError(
            "CUTLASS's headers are missing: install flashinfer-python or set CUTLASS_PATH"
        )
    if not (folder / "cute" / "tensor.hpp").is_file():
        raise BuildError(
            f"{folder} does not hold CUTLASS's headers: set CUTLASS_PATH to a copy of CUTLASS"
        )
    return folder.resolve()


def build_with_headers(name: str, files: Mapping[str, str], flags: list[str], sm: int) -> Path:
    return build(name, files, ["--expt-relaxed-constexpr", *flags], find_headers(), sm)


def _instantiation(groups: int, slabs: int, widest: int) -> str:
    return f"""#include "grouped.cuh"
namespace mxfp8 {{
static const bool registered =
    (register_grouped_kernel(describe_grouped_kernel<{groups}, {slabs}, {widest}>()), true);
}}
"""


def library_file(dtype: torch.dtype, decodes: bool = False) -> Path:
    kernels = DECODING_KERNELS if decodes else KERNELS
    files = {"grouped_{}_{}_{}.cu".format(*k): _instantiation(*k) for k in kernels}
    shared = (SOURCES / name for name in ("common.cuh", "decoding.cuh", "gemm.cuh"))
    files |= {path.name: path.read_text() for path in (*OWN_SOURCES.glob("grouped*"), *shared)}
    name = "cutlass-a16" if decodes else "cutlass"
    return build_with_headers(name, files, type_flags(dtype, decodes), 90)


@cache
def load(dtype: torch.dtype, decodes: bool) -> Function:
    """For results of this type. Raises BuildError."""
    return functions_in(library_file(dtype, decodes), ["grouped"])[0]
