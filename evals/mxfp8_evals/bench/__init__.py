"""Time our kernels or server against the installed baselines, and write a table and a plot."""

import argparse
import shlex
from pathlib import Path
from typing import Any

import torch
import triton

from mxfp8_evals.bench import kernels, report, serving
from mxfp8_evals.bench.problems import Sizes
from mxfp8_evals.common import models, timing
from mxfp8_plugin.cli import console

_KERNEL_SUITES = tuple(kernels.SUITES)
_DEFAULT_SUITES = ("dense", "grouped", "moe", "quantizers")
# The defaults are Qwen3-4B's four projections, one square weight, and Qwen3-30B-A3B's experts.
_SHAPES = ((6144, 2560), (2560, 4096), (19456, 2560), (2560, 9728), (8192, 8192))
_EXPERTS = (128, 8, 2048, 768)
_ROWS = (1, 16, 64, 256, 1024, 8192)

render = report.render


def _suite(name: str) -> str:
    if name not in (*_KERNEL_SUITES, "serving"):
        raise argparse.ArgumentTypeError(f"{name!r} is not {', '.join(_KERNEL_SUITES)} or serving")
    return name


def _server(text: str) -> tuple[str, list[str]]:
    name, equals, flags = text.partition("=")
    if not equals and name not in serving.SERVERS:
        raise argparse.ArgumentTypeError(
            f"{name!r} is not {', '.join(serving.SERVERS)} or NAME=FLAGS"
        )
    return name, shlex.split(flags if equals else serving.SERVERS[name])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "suites",
        nargs="*",
        type=_suite,
        metavar="SUITE",
        help="dense, grouped, moe and quantizers, which are the default; masked, groups, "
        "weight-only, formats or serving",
    )
    add("--out", type=Path, help="a folder for bench.txt, bench.json and a plot of each suite")
    add(
        "--shape",
        type=console.weight_shape,
        action="append",
        help="for dense and weight-only, as NxK",
    )
    add(
        "--rows",
        type=console.positive,
        nargs="+",
        default=_ROWS,
        help="token counts for the kernels",
    )
    add(
        "--experts",
        type=console.positive,
        nargs=4,
        default=_EXPERTS,
        metavar=("COUNT", "TOP_K", "HIDDEN", "INTERMEDIATE"),
        help="for grouped, moe, masked and formats, on one rank (default: Qwen3-30B-A3B's)",
    )
    add("--skew", type=float, default=timing.SKEW, help="of their router: 0 is even, 1 is strong")
    add(
        "--model",
        default="qwen3-4b",
        help=f"to serve with dummy weights: folder, hub id, {' or '.join(models.CONFIGS)}",
    )
    add(
        "--server",
        type=_server,
        action="append",
        help=f"{', '.join(serving.SERVERS)}, or NAME=FLAGS; repeatable; the first is the baseline",
    )
    add("--loads", nargs="+", choices=list(serving.LOADS), default=list(serving.LOADS))


def run(args: argparse.Namespace) -> dict[str, Any]:
    suites = list(dict.fromkeys(args.suites or _DEFAULT_SUITES))
    config = models.read_config(args.model) if "serving" in suites else {}
    sizes = Sizes(args.shape or _SHAPES, models.Experts(*args.experts), args.skew, args.rows)
    count, top_k, hidden, inner = sizes.experts
    if top_k > count or hidden % 32 or inner % 32:
        raise ValueError("--experts needs TOP_K at most COUNT, and sizes that are multiples of 32")
    if not 0 <= sizes.skew <= 100:
        raise ValueError(f"--skew must be from 0 to 100, not {sizes.skew}")
    gpu = timing.gpu_with_fp8() if suites != ["serving"] else None
    if not torch.cuda.is_available():
        raise ValueError("this needs an NVIDIA GPU, and torch sees none")
    if args.out is not None:
        args.out.mkdir(parents=True, exist_ok=True)
    result: dict[str, Any] = {"torch": torch.__version__, "triton": triton.__version__}
    result |= {
        "device": gpu.name if gpu else torch.cuda.get_device_name(),
        "suites": {},
        "faults": [],
    }
    # Serving runs first, while this process holds no GPU memory.
    for name in sorted(suites, key="serving".__ne__):
        if name == "serving":
            servers = dict(args.server or map(_server, serving.DEFAULT_SERVERS))
            suite = serving.run(config, servers, args.loads)
        else:
            suite = kernels.run(name, sizes)
        result["suites"][name] = suite.as_json()
        result["faults"] += suite.errors
        if args.out is not None:
            report.write(args.out, result)
    return result
