"""The flags with which `mxfp8 eval drift` and `mxfp8 quantize` rank layers on a text."""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

from mxfp8_kernels.formats import COMPUTE_MODES
from mxfp8_plugin.cli import console

_UNITS = {"%": 0.01, "mb": 1e6, "gb": 1e9, "mib": 2**20, "gib": 2**30}


class Budget(NamedTuple):
    amount: float
    is_share: bool


DEFAULT_BUDGET = Budget(0.05, True)


def _budget(text: str) -> Budget:
    match = re.fullmatch(rf"(\d{{1,9}}(?:\.\d+)?) ?({'|'.join(_UNITS)})", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is no size such as 5%, 200MB or 1.5GiB")
    return Budget(float(match[1]) * _UNITS[match[2]], match[2] == "%")


def add_arguments(parser: argparse._ActionsContainer, required: bool) -> None:
    add = parser.add_argument
    add("--text", type=Path, required=required, help="a UTF-8 file of text like your traffic")
    add("--tokens", type=console.positive, default=4096, help="the most to read (default: 4096)")
    add("--context", type=console.positive, default=256, help="tokens a window (default: 256)")
    add("--compute", choices=COMPUTE_MODES, default="folded", help="to rank for (default: folded)")
    add(
        "--budget",
        type=_budget,
        help="memory to give back: a size such as 200MB, or a share of what MXFP8 saves "
        "(default: 5%%)",
    )
