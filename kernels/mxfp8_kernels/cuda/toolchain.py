"""Finds a CUDA compiler that can build for a GPU, and CUTLASS's headers."""

import importlib.util
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

# Hopper's kernels use cudaGetDriverEntryPointByVersion, which came with CUDA 12.5.
_FIRST_CUDA = {90: (12, 5), 100: (12, 8), 103: (12, 9), 120: (12, 8), 121: (12, 9)}


class BuildError(ValueError):
    pass


def _installed_by_pip() -> list[str]:
    """SGLang's dependencies bring nvidia-cuda-nvcc, which is on no PATH."""
    spec = importlib.util.find_spec("nvidia")
    folders = (spec and spec.submodule_search_locations) or ()
    return [str(path) for folder in folders for path in Path(folder).glob("cu*/bin/nvcc")]


@cache
def compilers() -> list[str]:
    """Every nvcc here, the most preferred first."""
    homes = filter(None, [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")])
    places = [*(f"{home}/bin/nvcc" for home in homes), "nvcc", "/usr/local/cuda/bin/nvcc"]
    return list(dict.fromkeys(filter(None, map(shutil.which, [*places, *_installed_by_pip()]))))


def _version(nvcc: str) -> tuple[int, ...]:
    """(0, 0) for a compiler that does not run."""
    try:
        output = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    except OSError:
        return 0, 0
    release = re.search(r"release (\d+)\.(\d+)", output)
    return tuple(map(int, release.groups())) if release else (0, 0)


def find_nvcc(sm: int = 90) -> str:
    """The first nvcc that is new enough for this architecture. Raises BuildError."""
    if sm not in _FIRST_CUDA:
        raise BuildError(f"there are no CUDA kernels for SM{sm}")
    if not compilers():
        raise BuildError("nvcc is neither on the PATH, under CUDA_HOME nor installed by pip")
    for nvcc in compilers():
        if _version(nvcc) >= _FIRST_CUDA[sm]:
            return nvcc
    raise BuildError(
        f"{' and '.join(compilers())} cannot build for SM{sm}: set CUDA_HOME to CUDA "
        f"{'.'.join(map(str, _FIRST_CUDA[sm]))} or newer"
    )


def find_headers() -> Path:
    """Returns CUTLASS's include folder, from CUTLASS_PATH or FlashInfer. Raises BuildError."""
    if home := os.environ.get("CUTLASS_PATH"):
        folder = Path(home, "include")
    elif (spec := importlib.util.find_spec("flashinfer")) and spec.origin:  # SGLang installs it
        folder = Path(spec.origin).parent / "data" / "cutlass" / "include"
    else:
        raise BuildError(
            "CUTLASS's headers are missing: install flashinfer-python or set CUTLASS_PATH"
        )
    if not (folder / "cute" / "tensor.hpp").is_file():
        raise BuildError(
            f"{folder} does not hold CUTLASS's headers: set CUTLASS_PATH to a copy of CUTLASS"
        )
    return folder.resolve()
