"""Creates the converter's output folder all at once, and never at the cost of the source."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from mxfp8_plugin.cli.interruption import uninterrupted

_MAX_LINKS = 40  # Linux's limit on symbolic links in one path
_SYNC_THREADS = 8


def _entries_on_path(path: Path) -> Iterator[Path]:
    """Every directory entry visited in resolving this path, including links and their targets."""
    pending, here, links = list(reversed(path.absolute().parts)), Path("/"), 0
    while pending and links <= _MAX_LINKS:
        part = pending.pop()
        yield (entry := here.parent if part == ".." else here / part)
        if entry.is_symlink():
            links += 1
            pending += reversed(entry.readlink().parts)
        else:
            here = entry


def _check_apart(target: Path, source: Path, files: Iterable[Path]) -> None:
    """Raise ValueError if replacing `target` could delete anything that the source refers to."""
    real = source.resolve()
    if real.is_relative_to(target) or target.is_relative_to(real):
        raise ValueError(f"{target} and the source {source} overlap; choose another folder")
    if not target.exists():
        return
    status = target.stat()  # compared by inode, since a bind mount gives a folder two paths
    for file in (source, *files):
        inside = (place for place in _entries_on_path(file) if place.exists())
        if any(os.path.samestat(place.lstat(), status) for place in inside):
            raise ValueError(
                f"{file} is a link into {target}, so replacing that would destroy the source; "
                "choose another folder"
            )


def _check_replaceable(target: Path, overwrite: bool) -> None:
    if target.exists() and not target.is_dir():
        raise ValueError(f"{target} is a file, not a folder")
    if target.is_dir() and any(target.iterdir()):
        if not overwrite:
            raise ValueError(f"{target} is not empty; pass --overwrite to replace it")
        if not (target / "config.json").is_file() or not any(target.glob("*.safetensors")):
            raise ValueError(f"{target} is no checkpoint, so --overwrite will not delete it")
    if os.path.ismount(target) or target == Path.cwd():
        raise ValueError(f"{target} cannot be replaced by renaming; choose a folder inside it")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL or not path.is_dir():  # not all can sync a folder
            raise
    finally:
        os.close(descriptor)


def _replace(target: Path, new: Path) -> None:
    """Rename `new` to `target`, so that a crash at any step leaves a complete copy on disk.

    The old checkpoint moves to `TARGET.old-*`, and is deleted only after the renames are synced.
    """
    if not target.exists():
        new.rename(target)
        _sync(target.parent)
        return
    old = Path(tempfile.mkdtemp(prefix=f"{target.name}.old-", dir=target.parent))
    try:
        target.rename(old)
        new.rename(target)
    except OSError:
        old.rmdir() if target.exists() else old.rename(target)
        raise
    _sync(target.parent)
    shutil.rmtree(old)


def check_destination(
    destination: Path, source: Path, files: Sequence[Path], overwrite: bool
) -> Path:
    """Its real path. Raises ValueError if it may not be replaced, or holds any of `files`."""
    target = Path(os.path.expanduser(destination)).resolve()
    _check_apart(target, source, files)
    _check_replaceable(target, overwrite)
    return target


@contextmanager
def staged(
    destination: Path, source: Path, files: Sequence[Path], overwrite: bool, nbytes: int
) -> Iterator[Path]:
    """Yield a hidden folder to fill, and on success sync it and rename it to `destination`.

    `files` are all the source's files. The destination is refused if replacing it would delete any
    of them, or if its file system has fewer than `nbytes` free.
    """
    target = check_destination(destination, source, files, overwrite)
    target.parent.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(target.parent).free) < nbytes:
        raise ValueError(f"{target.parent} has {free:,} bytes free, and {nbytes:,} are needed")
    scratch = None
    try:
        with uninterrupted():
            scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.partial-", dir=target.parent))
        (new := scratch / "new").mkdir()
        yield new
        with ThreadPoolExecutor(_SYNC_THREADS) as pool:
            list(pool.map(_sync, [*new.rglob("*"), new]))
        check_destination(target, source, files, overwrite)  # something may have changed meanwhile
        with uninterrupted():
            _replace(target, new)
    finally:
        with uninterrupted():
            if scratch is not None:
                shutil.rmtree(scratch)
