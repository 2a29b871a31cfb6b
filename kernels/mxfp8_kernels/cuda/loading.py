"""Loads a built library with ctypes, and exposes its exported functions."""

import ctypes
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from mxfp8_kernels.cuda.toolchain import BuildError

# An exported function takes a packed struct (see abi.py), and returns None or an error message.
Function = Callable[[bytes], bytes | None]


def functions_in(path: Path, names: Sequence[str]) -> list[Function]:
    """A shared library's C functions `mxfp8_<name>`. Raises BuildError if it cannot run here."""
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
    """The raw stream handle. `torch.cuda.current_stream` takes as long as a kernel launch."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def address(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()
