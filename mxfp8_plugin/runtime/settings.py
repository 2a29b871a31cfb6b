"""The MXFP8_* environment variables, read and checked here. activation.py reads MXFP8_DISABLE."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mxfp8_kernels.host import COMPUTE_MODES, tables
from mxfp8_plugin.checkpoint.patterns import Patterns, ignore_patterns

logger = logging.getLogger(__name__)

_NAMES = ("MXFP8_COMPUTE", "MXFP8_IGNORE", "MXFP8_FUSE", "MXFP8_TILES", "MXFP8_DISABLE")


@dataclass(frozen=True)
class Settings:
    compute: str
    ignore: Patterns
    fuse: bool
    tiles: Path | None


def read_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    for name in environ:
        if name.startswith("MXFP8_") and name not in _NAMES:
            logger.warning("%s is not a setting; the settings are %s", name, ", ".join(_NAMES))
    compute = environ.get("MXFP8_COMPUTE", "").strip().lower() or "auto"
    if compute not in ("auto", *COMPUTE_MODES):
        raise ValueError(
            f"MXFP8_COMPUTE={compute!r} is unknown; use auto, {', '.join(COMPUTE_MODES)}"
        )
    # SGLang's own mxfp8 honours the second, and launch scripts have it.
    texts = [environ.get(name, "") for name in ("MXFP8_IGNORE", "SGLANG_FP8_IGNORED_LAYERS")]
    try:
        ignore = ignore_patterns(texts)
    except ValueError as error:
        raise ValueError(f"MXFP8_IGNORE: {error}") from None
    fuse = environ.get("MXFP8_FUSE", "").strip() or "1"
    if fuse not in ("0", "1"):
        raise ValueError(f"MXFP8_FUSE={fuse!r} is unknown; use 0 or 1")
    return Settings(compute, ignore, fuse == "1", _tiles(environ.get("MXFP8_TILES", "")))


def _tiles(text: str) -> Path | None:
    if not text.strip():
        return None
    folder = Path(os.path.expanduser(text))
    try:
        tables.read_folder(folder)
    except ValueError as error:
        raise ValueError(f"MXFP8_TILES: {error}") from None
    return folder
