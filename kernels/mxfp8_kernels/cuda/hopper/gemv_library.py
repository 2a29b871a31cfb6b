"""Builds and loads Hopper's kernels for a few tokens. One library serves both compute modes."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import torch

from mxfp8_kernels.cuda import abi
from mxfp8_kernels.cuda.hopper.library import SOURCES
from mxfp8_kernels.cuda.jit import SHARED_SOURCES, build, type_flags
from mxfp8_kernels.cuda.loading import Function, functions_in


class Library(NamedTuple):
    dense: Function
    experts: Function
    router: Function


def library_file(dtype: torch.dtype) -> Path:
    """Needs no GPU. Raises BuildError."""
    headers = (SOURCES / f"{name}.cuh" for name in ("gate", "hopper", "rows"))
    shared = SHARED_SOURCES / "common.cuh", *headers
    files = {path.name: path.read_text() for path in (*SOURCES.glob("gemv*"), *shared)}
    files |= abi.GATE.checks() | abi.GEMV.checks() | abi.EXPERTS.checks() | abi.ROUTER.checks()
    return build("gemv", files, type_flags(dtype))


@cache
def load(dtype: torch.dtype) -> Library:
    """Returns the launchers for activations of type `dtype`. Raises BuildError."""
    return Library(*functions_in(library_file(dtype), Library._fields))
