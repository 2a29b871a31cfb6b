"""Build the Hopper kernels ahead, for an image that has no compiler. Needs no GPU."""

import argparse
from typing import Any

import torch

from mxfp8_kernels.cuda import library as cuda
from mxfp8_kernels.cutlass import library as cutlass
from mxfp8_plugin.commands import console

_DTYPES = ("bfloat16", "float16")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dtype", nargs="+", choices=_DTYPES, default=_DTYPES, help="the servers' (default: both)"
    )


def run(args: argparse.Namespace) -> dict[str, Any]:
    cutlass.find_headers()  # before anything slow
    dtypes = [getattr(torch, name) for name in dict.fromkeys(args.dtype)]
    return {
        "files": [str(part.library_file(dtype)) for dtype in dtypes for part in (cuda, cutlass)]
    }


def render(result: dict[str, Any]) -> str:
    return "\n".join(map(console.printable, result["files"]))
