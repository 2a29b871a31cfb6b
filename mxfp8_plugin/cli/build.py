"""Build the CUDA and CUTLASS kernels ahead, for an image that has no compiler. Needs no GPU."""

import argparse
from typing import Any

import torch

from mxfp8_kernels.host import build_libraries, device, find_headers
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
    find_headers()  # fail before the first slow build if CUTLASS is missing
    if args.weight_only and sm != 90:
        raise ValueError("--weight-only is for sm90; other GPUs run that mode in Triton")
    dtypes = [getattr(torch, name) for name in dict.fromkeys(args.dtype)]
    files = (path for dtype in dtypes for path in build_libraries(sm, dtype, args.weight_only))
    return {"files": list(map(str, files))}


def render(result: dict[str, Any]) -> str:
    return "\n".join(map(console.printable, result["files"]))
