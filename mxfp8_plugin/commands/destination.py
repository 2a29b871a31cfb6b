"""A new checkpoint's folder appears whole or not at all, and replaces nothing unasked."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def _check(target: Path, source: Path, overwrite: bool) -> None:
    if source.is_relative_to(target) or target.is_relative_to(source):
        raise ValueError(f"{target} and the source {source} overlap; choose another folder")
    if target.exists() and not target.is_dir():
        raise ValueError(f"{target} is a file, not a folder")
    if target.is_dir() and any(target.iterdir()):
        if not overwrite:
            raise ValueError(f"{target} is not empty; pass --overwrite to replace it")
        if not (target / "config.json").is_file() or not any(target.glob("*.safetensors")):
            raise ValueError(f"{target} is no checkpoint, so --overwrite will not delete it")
    if os.path.ismount(target) or target == Path.cwd():
        raise ValueError(f"{target} cannot be replaced by renaming; choose a folder inside it")


@contextmanager
def staged(destination: Path, source: Path, overwrite: bool, nbytes: int) -> Iterator[Path]:
    """Yields a hidden folder beside the destination, which takes its name if all goes well."""
    target, source = Path(os.path.expanduser(destination)).resolve(), source.resolve()
    _check(target, source, overwrite)
    target.parent.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(target.parent).free) < nbytes:
        raise ValueError(f"{target.parent} has {free:,} bytes free, and {nbytes:,} are needed")
    scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}.partial-", dir=target.parent))
    new, old = scratch / "new", scratch / "old"
    try:
        new.mkdir()
        yield new
        _check(target, source, overwrite)  # something may have appeared meanwhile
        if target.exists():
            target.rename(old)
        new.rename(target)
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        shutil.rmtree(scratch)
