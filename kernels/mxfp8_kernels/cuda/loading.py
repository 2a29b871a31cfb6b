"""Loads a built library with ctypes, and gives its functions to Python."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from mxfp8_kernels.cuda.jit import BuildError

# Takes its packed arguments, and returns None or what went wrong.
Function = Callable[[bytes], bytes | None]


def functions_in(path: Path, names: Sequence[str]) -> list[Function]:
    """Raises BuildError if the driver cannot run that library."""
    try:
        library = ctypes.PyDLL(str(path))  # the calls are too short to be worth releasing the GIL
    except OSError as error:
        raise BuildError(f"{error}; delete that file to have it built again") from None
    functions = [getattr(library, f"mxfp8_{name}") for name in (*names, "probe")]
    for function in functions:
        function.argtypes, function.restype = [ctypes.c_char_p], ctypes.c_char_p
    if failure := library.mxfp8_probe(b""):
        raise BuildError(f"{path} cannot run: {failure.decode()}. Delete it, and use an older nvcc")
    return functions[:-1]


def current_stream(device_index: int) -> int:
    """`torch.cuda.current_stream` costs as much as a launch."""
    return torch._C._cuda_getCurrentRawStream(device_index)
