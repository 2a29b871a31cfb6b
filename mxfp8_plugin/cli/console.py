"""Argument parsing, progress bars and table formatting that the subcommands share."""

import argparse
import sys
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import NoReturn, TypeVar

import torch
from tqdm import tqdm

T = TypeVar("T")


def add_subcommands(
    parser: argparse.ArgumentParser, key: str, commands: Mapping[str, ModuleType]
) -> None:
    """Add a subparser for each module in `commands`.

    A module defines `add_arguments(parser)`, `run(args)`, which returns a dict for JSON, and
    `render(result)`, which formats that dict as text. Its docstring is its help.
    """
    subparsers = parser.add_subparsers(dest=key, required=True)
    for name, command in commands.items():
        subparser = subparsers.add_parser(
            name, help=command.__doc__, description=command.__doc__, allow_abbrev=False
        )
        command.add_arguments(subparser)
        # A default would undo a --json given before a nested subcommand.
        subparser.add_argument(
            "--json",
            action="store_true",
            default=argparse.SUPPRESS,
            help="print the result as JSON",
        )


def add_device_flag(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda[:N] or xpu[:N] (default: a GPU if there is one)"
    )


def chosen_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    gpus += [f"xpu:{index}" for index in range(torch.xpu.device_count())]
    if name == "auto":
        name = gpus[0] if torch.cuda.is_available() or torch.xpu.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if (name := f"{name}:0" if name in ("cuda", "xpu") else name) not in gpus:
        raise ValueError(f"--device {name} is not available; use {', '.join(['cpu', *gpus])}")
    return torch.device(name)


def progress(verb: str, total_bytes: int) -> "tqdm[NoReturn]":
    return tqdm(
        desc=verb,
        total=total_bytes,
        unit="B",
        unit_scale=True,
        file=sys.stderr,
        mininterval=0.2 if sys.stderr.isatty() else 5,
    )


def steps(verb: str, items: Sequence[T]) -> Iterable[T]:
    return tqdm(items, desc=verb, file=sys.stderr, mininterval=0.2 if sys.stderr.isatty() else 5)


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is no positive whole number")
    return int(text)


def weight_shape(text: str) -> tuple[int, int]:
    n, _, k = text.lower().partition("x")
    if not (n.isdecimal() and k.isdecimal()) or int(n) * int(k) == 0 or int(n) % 16 or int(k) % 32:
        raise argparse.ArgumentTypeError(f"{text!r} is not NxK, in multiples of 16 and of 32")
    return int(n), int(k)


def printable(text: str) -> str:
    """Escape control characters, so that a name from a checkpoint cannot control the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def size(nbytes: int) -> str:
    return str(tqdm.format_sizeof(nbytes, "B"))


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(header), *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(lines)
