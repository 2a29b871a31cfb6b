"""Builds a GPU's CUDA libraries ahead of their first use."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from mxfp8_kernels.cuda.cutlass import block_scaled
from mxfp8_kernels.cuda.hopper import gemv_library, grouped_library, library


def build_libraries(sm: int, dtype: torch.dtype, weight_only: bool = False) -> list[Path]:
    """The libraries that a model of `dtype` loads on that GPU, which need not be present.

    Only Hopper has separate libraries for weight-only compute. Raises BuildError.
    """
    if sm == 90:
        with ThreadPoolExecutor() as pool:
            builds = [
                pool.submit(library.library_file, dtype, weight_only),
                pool.submit(grouped_library.library_file, dtype, weight_only),
                pool.submit(gemv_library.library_file, dtype),
            ]
            return [build.result() for build in builds]
    return [block_scaled.library_file(sm, dtype)]
