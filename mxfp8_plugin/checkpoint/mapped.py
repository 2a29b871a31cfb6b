"""Memory-maps a checkpoint for an update, which reads it once to check and once to write.

Both passes see the same data, even if the folder is deleted or replaced in between.
"""

import fcntl
import mmap
import os
import signal
from contextlib import ExitStack, suppress
from pathlib import Path

import torch
from torch import Tensor

from mxfp8_plugin.checkpoint import bus_errors, files
from mxfp8_plugin.checkpoint.declaration import declared_dialect
from mxfp8_plugin.checkpoint.dialects.base import Fields
from mxfp8_plugin.checkpoint.files import CheckpointError, Entry
from mxfp8_plugin.checkpoint.manifest import Manifest, read_tensors


class _MappedFile:
    """One mapped file, with a read lease and a SIGBUS handler that last until `opened` closes.

    Tensors keep the mapping alive after that, but without those protections.
    """

    def __init__(self, path: Path, opened: ExitStack) -> None:
        self.path, self._file = path, opened.enter_context(path.open("rb"))
        # A read lease blocks other processes from opening the file for writing, on file systems
        # that grant leases. Linux signals the holder when a writer waits. The default, SIGIO, would
        # end this process, so ask for SIGURG, which is ignored.
        with suppress(OSError):
            fcntl.fcntl(self._file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        opened.callback(self._end_lease)
        self.version = self._current_version()
        # The mapping is copy-on-write, because some models' loading code changes tensors in place.
        self._bytes = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_COPY)
        self._mapping = opened.enter_context(bus_errors.watched(self._bytes))

    def _end_lease(self) -> None:
        with suppress(OSError):
            fcntl.fcntl(self._file, fcntl.F_SETLEASE, fcntl.F_UNLCK)

    def _current_version(self) -> tuple[int, int] | None:
        """The open file's size and mtime, which renaming or deleting it does not change.

        Returns None if the file is gone, as a deleted one can be on NFS.
        """
        files.stamp(self.path)  # refreshes NFS's cached attributes
        try:
            status = os.fstat(self._file.fileno())
        except OSError:
            return None
        return status.st_size, status.st_mtime_ns

    @property
    def changed(self) -> bool:
        return self._mapping.lost or self._current_version() != self.version

    def tensor(self, entry: Entry) -> Tensor:
        if entry.nbytes == 0:
            return torch.empty(entry.shape, dtype=entry.dtype, device="cpu")
        raw = torch.frombuffer(
            self._bytes, dtype=torch.uint8, count=entry.nbytes, offset=entry.offset
        )
        return raw.view(entry.dtype).view(entry.shape)


class MappedCheckpoint:
    """A whole or partial checkpoint, with or without a config.json, held open until `close`.

    Raises CheckpointError for an invalid config or header.
    """

    def __init__(self, folder: Path) -> None:
        self.manifest = manifest = Manifest(folder)
        config_file = folder / "config.json"
        if config_file.exists():
            manifest.config = files.read_json(config_file)
        manifest.dialect = declared_dialect(Fields(manifest.config, str(config_file)), folder)
        read_tensors(manifest, as_update=True)
        manifest.raise_errors()
        with ExitStack() as opened:
            paths = {entry.path for entry in manifest.entries.values()}
            self._files = {path: _MappedFile(path, opened) for path in sorted(paths)}
            manifest.check_unchanged()  # a file may have been replaced since its header was read
            self.close = opened.pop_all().close

    @property
    def versions(self) -> tuple[object, ...]:
        """The files' sizes and mtimes, by which ranks confirm that they opened the same files."""
        return tuple(file.version for file in self._files.values())

    def tensors(self) -> list[tuple[str, Tensor]]:
        """Views of the files, in the order in which SGLang reads them at start-up."""
        entries = sorted(self.manifest.entries.values(), key=lambda e: (e.path, e.name))
        return [(entry.name, self._files[entry.path].tensor(entry)) for entry in entries]

    def check_unchanged(self) -> None:
        for file in self._files.values():
            if file.changed:
                raise CheckpointError(f"{file.path} was written to while it was being read")
