"""Finds a checkpoint's folder, and reads its JSON files and safetensors headers."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import list_repo_files, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors import SafetensorError, safe_open

_WITHOUT_PICKLES = ("*.json", "*.safetensors", "*.txt", "*.jinja", "*.model", "*.py", "LICENSE*")
WITH_DOCUMENTS = (*_WITHOUT_PICKLES, "*.md", "*.tiktoken", "NOTICE*")
_MAX_JSON_BYTES = 256 << 20

DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "U16": torch.uint16,
    "I16": torch.int16,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "F32": torch.float32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F64": torch.float64,
    "C64": torch.complex64,
}


class CheckpointError(ValueError):
    """An invalid checkpoint. The message names the file, and the tensor or key."""


class MalformedJsonError(CheckpointError):
    pass


@dataclass(frozen=True)
class Entry:
    """One tensor's entry in a safetensors header."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    path: Path
    offset: int  # of its first byte in the file

    def __str__(self) -> str:
        return f"{self.path}: {self.name}"

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    def read_into(self, buffer: torch.Tensor, start: int = 0) -> None:
        """Fill a uint8 buffer with this tensor's bytes from `start` on."""
        with self.path.open("rb") as file:
            file.seek(self.offset + start)
            if file.readinto(buffer.numpy().data) != len(buffer):
                raise CheckpointError(f"{self} is cut short")

    def read_runs_into(self, buffer: torch.Tensor, start: int, stride: int) -> None:
        """Fill row i of a uint8 matrix with this tensor's bytes from `start + i * stride` on."""
        with self.path.open("rb") as file:
            for index, row in enumerate(buffer.numpy()):
                offset = self.offset + start + index * stride
                if os.preadv(file.fileno(), [row], offset) != len(row):
                    raise CheckpointError(f"{self} is cut short")

    def read(self) -> torch.Tensor:
        if self.nbytes == 0:
            return torch.empty(self.shape, dtype=self.dtype)
        buffer = torch.empty(self.nbytes, dtype=torch.uint8)
        self.read_into(buffer)
        return buffer.view(self.dtype).view(self.shape)


@contextmanager
def asking_the_hub(failure: str) -> Iterator[None]:
    """Turn any error of the Hugging Face client into a CheckpointError that starts `failure`."""
    try:
        yield
    except Exception as error:  # the hub's client raises its HTTP library's errors too
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"{failure}: {reason}") from None


def locate(
    model: str,
    revision: str | None = None,
    cache_dir: str | None = None,
    wanted: Sequence[str] = _WITHOUT_PICKLES,
) -> Path:
    """The folder for a local path or a hub id. For a hub id, download the `wanted` files."""
    path = Path(os.path.expanduser(model))
    if path.is_dir():
        return path
    if path.exists():
        raise CheckpointError(f"{model} is a file; give the checkpoint's folder")
    if model.startswith((".", "/", "~")) or model.count("/") > 1:
        raise CheckpointError(f"{model}: no such folder")
    with asking_the_hub(f"{model} is no folder, and the hub says"):
        try:
            return Path(
                snapshot_download(
                    model, revision=revision, cache_dir=cache_dir, allow_patterns=[*wanted]
                )
            )
        except LocalEntryNotFoundError:
            # Offline, `snapshot_download` fails if any matching file is not cached, even a licence.
            # Use the cached snapshot anyway: missing weights are detected later, as in any folder.
            config = try_to_load_from_cache(model, "config.json", cache_dir, revision)
            if not isinstance(config, str):
                raise
            return Path(config).parent


def not_downloaded(model: str, folder: Path) -> list[str]:
    """The files of a hub repository that `folder` lacks, or a placeholder when offline."""
    if Path(os.path.expanduser(model)).is_dir():
        return []
    try:
        names = list_repo_files(model, revision=folder.name)
    except Exception:  # the hub's client raises its HTTP library's errors too
        return ["any file that the cache does not hold"]
    return [name for name in names if not (folder / name).exists()]


class Stamp(NamedTuple):
    """File metadata that changes when the file is modified or replaced."""

    inode: int
    size: int
    modified: int
    status_changed: int


def stamp(path: Path) -> Stamp | None:
    """The file's stamp, or None if it cannot be opened.

    Opening the file makes an NFS client refresh its cached attributes, which `stat` may not.
    """
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return None
    try:
        status = os.fstat(descriptor)
    finally:
        os.close(descriptor)
    return Stamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def read_json(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError("it is over 256 MiB")
        value = json.loads(path.read_bytes())  # given bytes, json handles a BOM
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise MalformedJsonError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return value


def read_header(path: Path) -> list[Entry]:
    try:
        # safetensors checks that the tensors cover the file exactly, but does not expose their
        # offsets, so the header is parsed here too.
        with safe_open(path, "numpy"), path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(size))
    except FileNotFoundError:
        raise CheckpointError(f"{path} is missing") from None
    except (SafetensorError, OSError, ValueError) as error:
        raise CheckpointError(f"{path} is truncated or is no safetensors file: {error}") from None
    header.pop("__metadata__", None)
    return list(_entries(path, header, 8 + size))


def _entries(path: Path, header: dict[str, Any], start: int) -> Iterator[Entry]:
    for name, fields in header.items():
        if not isinstance(fields, dict) or fields["dtype"] not in DTYPES:
            raise CheckpointError(f"{path}: {name} has a type that is not supported: {fields}")
        dtype, offset = DTYPES[fields["dtype"]], start + fields["data_offsets"][0]
        yield Entry(name, dtype, tuple(fields["shape"]), path, offset)
