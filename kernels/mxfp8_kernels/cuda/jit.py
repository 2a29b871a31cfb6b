"""Compiles CUDA sources into a shared library once, and caches it by a hash of its inputs."""

import fcntl
import hashlib
import logging
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import torch

from mxfp8_kernels.cuda.toolchain import BuildError, find_headers, find_nvcc

logger = logging.getLogger(__name__)

SHARED_SOURCES = Path(__file__).parent / "csrc"

_HOST_FLAGS = ("-Xcompiler", "-fPIC,-fvisibility=hidden")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "sglang-mxfp8"


def _target_flags(sm: int) -> tuple[str, ...]:
    # Without the "a" suffix, CUTLASS compiles its MMA instructions to traps. Without NDEBUG, its
    # assertions make the compiler serialize them.
    return "-std=c++17", "-O3", "-DNDEBUG", "-gencode", f"arch=compute_{sm}a,code=sm_{sm}a"


def _run(folder: str, *command: str) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise BuildError(f"{' '.join(command)} failed:\n{(done.stdout + done.stderr)[-2000:]}")


def _compile(
    compiler: str, target: Path, files: Mapping[str, str], flags: Sequence[str], sm: int
) -> None:
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        for name, text in files.items():
            Path(scratch, name).write_text(text)
        units = [name for name in files if name.endswith(".cu")]
        nvcc = partial(_run, scratch, compiler, *_target_flags(sm), *_HOST_FLAGS)
        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(lambda unit: nvcc(*flags, "-c", unit, "-o", f"{unit}.o"), units))
        nvcc("-shared", *(f"{unit}.o" for unit in units), "-o", target.name)
        os.replace(Path(scratch, target.name), target)


@cache
def _digest_of_folder(folder: Path) -> str:
    digest = hashlib.sha256()
    try:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            digest.update(bytes(path.relative_to(folder)) + b"\0" + path.read_bytes())
    except OSError as error:
        raise BuildError(f"a header cannot be read: {error}") from None
    return digest.hexdigest()


def build(
    name: str,
    files: Mapping[str, str],
    flags: Sequence[str] = (),
    headers: Path | None = None,
    sm: int = 90,
) -> Path:
    """Returns the shared library for `files` (name to text), compiling it unless it is cached.

    Every .cu file is a translation unit, and the library runs only on architecture `sm`. The cache
    key covers the files, the contents of the `headers` folder and the flags. It leaves out the
    compiler's version, so that a library built ahead of time is found on a machine without nvcc.
    Host code is compiled by nvcc too, since nvcc finds its own headers, which CUDA 13 moved to
    include/cccl. Raises BuildError.
    """
    sources = sorted(files.items()), headers and _digest_of_folder(headers)
    key = repr((sources, _target_flags(sm), _HOST_FLAGS, tuple(flags), os.uname().machine))
    digest = hashlib.sha256(key.encode()).hexdigest()[:16]
    try:
        target = cache_folder() / f"{name}-{digest}.so"
        if target.exists():
            return target
        compiler = find_nvcc(sm)
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # one rank builds, and the others wait for it
            if not target.exists():
                logger.warning(
                    "Building mxfp8's %s kernels, once, into %s, with %s", name, target, compiler
                )
                began = time.monotonic()
                _compile(
                    compiler, target, files, [*flags, f"-I{headers}"] if headers else flags, sm
                )
                logger.warning("Built the %s kernels in %.0f s", name, time.monotonic() - began)
    except (OSError, RuntimeError) as error:  # Path.home() raises RuntimeError
        raise BuildError(f"there is no folder to build in (set XDG_CACHE_HOME): {error}") from None
    return target


@cache
def build_in_background(library: Callable[[torch.dtype], Path], dtype: torch.dtype) -> None:
    """Begin a build. The library's first user then waits on the lock in `build`."""

    def run() -> None:
        with suppress(BuildError):  # that user builds again, and reports the error
            library(dtype)

    threading.Thread(target=run, daemon=True).start()


def type_flags(dtype: torch.dtype, w8a16: bool = False) -> list[str]:
    return ["-DMXFP8_FLOAT16"] * (dtype == torch.float16) + ["-DMXFP8_WEIGHT_ONLY"] * w8a16


def build_with_headers(name: str, files: Mapping[str, str], flags: list[str], sm: int) -> Path:
    """`build` with CUTLASS's headers on the include path."""
    # pip installs the newest nvcc of a major release beside the older runtime that torch pins.
    flags = ["-DCCCL_DISABLE_CTK_COMPATIBILITY_CHECK", *flags]
    return build(name, files, ["--expt-relaxed-constexpr", *flags], find_headers(), sm)
