"""Time our kernels or server beside the peers that are installed, and write a table and a plot."""

import argparse
import shlex
from pathlib import Path
from typing import Any

import torch
import triton

from mxfp8_evals import models, timing
from mxfp8_evals.bench import kernels, report, serving
from mxfp8_plugin.commands import console

_KERNEL_SUITES = ("dense", "grouped", "quantizers")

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
        help="dense, grouped and quantizers, which are the default, or serving",
    )
    add("--out", type=Path, help="a folder for bench.txt, bench.json and a plot of each suite")
    add("--shape", type=console.weight_shape, action="append", help="for dense, as NxK; repeatable")
    add("--rows", type=console.positive, nargs="+", help="token counts for the kernels")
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
    suites = list(dict.fromkeys(args.suites or _KERNEL_SUITES))
    config = models.read_config(args.model) if "serving" in suites else {}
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
    for name in sorted(suites, key="serving".__ne__):  # while this process holds no GPU memory
        if name == "serving":
            servers = dict(args.server or map(_server, serving.SERVERS))
            suite = serving.run(config, servers, args.loads)
        else:
            suite = kernels.run(name, args.shape, args.rows)
        result["suites"][name] = suite.as_json()
        result["faults"] += suite.faults
        if args.out is not None:
            report.write(args.out, result)
    return result
