"""A checkpoint held open, so that it can be read twice even if its folder is replaced meanwhile."""

import fcntl
import mmap
import os
import re
import signal
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import torch
from torch import Tensor

from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.checkpoint.dialects import SIDE_FILE, inline_config, read_dialect
from mxfp8_plugin.checkpoint.dialects.base import Fields
from mxfp8_plugin.checkpoint.files import CheckpointError, Entry
from mxfp8_plugin.checkpoint.manifest import Manifest, read_tensors

_NUMBERED = re.compile(r".*-\d+-of-(\d{1,6})\.safetensors")


class _MappedFile:
    def __init__(self, path: Path) -> None:
        self.path, self._file = path, path.open("rb")
        # A lease makes a writer wait until we are done, where the file system grants one: reading a
        # mapped file that has been truncated is fatal. The holder is told by a harmless signal.
        with suppress(OSError):
            fcntl.fcntl(self._file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        self._version = self._current_version()
        # Private, because some models' loading code changes a tensor in place.
        self._bytes = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)

    def close(self) -> None:
        """The tensors stay readable, and keep the mapping until they go."""
        with suppress(OSError):
            fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        self._file.close()

    def _current_version(self) -> tuple[int, int]:
        status = os.fstat(self._file.fileno())
        return status.st_size, status.st_mtime_ns

    @property
    def changed(self) -> bool:
        return self._current_version() != self._version

    def is_still_at_its_path(self) -> bool:
        return os.path.samestat(os.fstat(self._file.fileno()), self.path.stat())

    def tensor(self, entry: Entry) -> Tensor:
        if entry.nbytes == 0:
            return torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        raw = torch.frombuffer(
            self._bytes, dtype=torch.uint8, count=entry.nbytes, offset=entry.offset
        )
        return raw.view(entry.dtype).view(entry.shape)


def _check_series(paths: set[Path]) -> None:
    """The index is written last, so without it only the files' names show that some are missing."""
    for path in paths:
        match = _NUMBERED.fullmatch(path.name)
        if match and len(paths) < int(match[1]) and not (path.parent / files.INDEX).exists():
            raise CheckpointError(
                f"{path.parent} has {len(paths)} of {int(match[1])} files and no {files.INDEX}"
            )


class MappedCheckpoint:
    """Whole or partial; config.json may be absent. Raises CheckpointError for a faulty header."""

    def __init__(self, folder: Path) -> None:
        self.manifest = manifest = Manifest(folder)
        if (folder / "config.json").exists():
            manifest.config = files.read_json(folder / "config.json")
        inline = inline_config(Fields(manifest.config, str(folder / "config.json")))
        manifest.dialect = read_dialect(inline, folder / SIDE_FILE)
        read_tensors(manifest, as_update=True)
        manifest.raise_faults()
        _check_series(self._paths())
        with ExitStack() as opened:
            self._files = {p: opened.enter_context(closing(_MappedFile(p))) for p in self._paths()}
            mapped_headers = Manifest(folder, manifest.dialect)
            read_tensors(mapped_headers, as_update=True)
            same_files = all(file.is_still_at_its_path() for file in self._files.values())
            if mapped_headers.entries != manifest.entries or not same_files:
                raise CheckpointError(f"{folder} is still being written")
            self.close = opened.pop_all().close

    def _paths(self) -> set[Path]:
        return {entry.path for entry in self.manifest.entries.values()}

    def tensors(self) -> list[tuple[str, Tensor]]:
        """Views of the files, in the order in which SGLang reads them at start-up."""
        entries = sorted(self.manifest.entries.values(), key=lambda e: (e.path, e.name))
        return [(entry.name, self._files[entry.path].tensor(entry)) for entry in entries]

    def check_unchanged(self) -> None:
        for file in self._files.values():
            if file.changed:
                raise CheckpointError(f"{file.path} was written to while it was being read")
