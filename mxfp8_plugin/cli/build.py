"""Build the CUDA and CUTLASS kernels ahead, for an image that has no compiler. Needs no GPU."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mxfp8_kernels.core import device
from mxfp8_kernels.cuda.cutlass import block_scaled
from mxfp8_kernels.cuda.hopper import grouped_library as cutlass
from mxfp8_kernels.cuda.hopper import library as cuda
from mxfp8_kernels.cuda.jit import find_headers
from mxfp8_plugin.cli import console

_DTYPES = ("bfloat16", "float16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype", nargs="+", choices=_DTYPES, default=_DTYPES, help="the servers' (default: both)"
    )
    parser.add_argument(
        "--weight-only", action="store_true", help="Hopper's kernels for that mode, not for folded"
    )
    parser.add_argument(
        "--arch", default="sm90", help="their GPUs': sm90 (default), sm100, sm103, sm120 or sm121"
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    sm = device.imagine(args.arch).sm
    find_headers()  # before anything slow
    parts: list[Callable[[torch.dtype], Path]] = [
        partial(part.library_file, w8a16=args.weight_only) for part in (cuda, cutlass)
    ]
    if sm != 90:
        if args.weight_only:
            raise ValueError("--weight-only is for sm90; other GPUs run that mode in Triton")
        parts = [partial(block_scaled.library_file, sm)]
    dtypes = [getattr(torch, name) for name in dict.fromkeys(args.dtype)]
    return {"files": [str(part(dtype)) for dtype in dtypes for part in parts]}


def render(result: dict[str, Any]) -> str:
    return "\n".join(map(console.printable, result["files"]))
