"""Identifies the servers that `mxfp8 eval table` starts, by checkpoint, software and device."""

import hashlib
from importlib import metadata
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import torch

from mxfp8_evals.accuracy import prompts
from mxfp8_plugin.checkpoint.weight_files import INDEX, weight_files
from mxfp8_plugin.cli import console

_BESIDE_WEIGHTS = ("*config.json", "tokenizer*.json", "tokenizer*.model", "*.py", INDEX)
_PACKAGES = ("sglang-mxfp8", "sglang", "torch")


def _served_files(folder: Path) -> list[Path]:
    weights = weight_files(folder).paths
    return sorted({*weights, *(path for name in _BESIDE_WEIGHTS for path in folder.glob(name))})


def modified(folder: Path) -> dict[Path, int]:
    """When each file that a server reads was last written, in nanoseconds."""
    return {path: path.stat().st_mtime_ns for path in _served_files(folder)}


def check_unchanged(folder: Path, before: dict[Path, int]) -> None:
    if changed := sorted(before.items() ^ modified(folder).items()):
        raise ValueError(f"{changed[0][0]} changed during the run")


def _content(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _version(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def identify(folder: Path) -> dict[str, Any]:
    # Files are hashed, because archives and images give different checkpoints the same names and
    # times.
    paths = _served_files(folder)
    with ThreadPool(8) as pool:  # unlike an executor, it does not hold up an interrupted command
        results = pool.imap(_content, paths)
        contents = [next(results) for _ in console.steps("checkpoint", paths)]
    return {
        "checkpoint": prompts.digest(contents),
        "device": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu",
        **{f"{name} version": _version(name) for name in _PACKAGES},
    }
