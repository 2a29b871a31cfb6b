"""The MXFP8_* environment variables, read and checked here and nowhere else."""

import logging
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from mxfp8_kernels.formats import COMPUTE_MODES
from mxfp8_plugin.ignore import Pattern, user_pattern

logger = logging.getLogger(__name__)

_NAMES = ("MXFP8_COMPUTE", "MXFP8_IGNORE")


@dataclass(frozen=True)
class Settings:
    compute: str
    ignore: tuple[Pattern, ...]


def read_settings(environ: Mapping[str, str] = os.environ) -> Settings:
    for name in environ:
        if name.startswith("MXFP8_") and name not in _NAMES:
            logger.warning("%s is not a setting; the settings are %s", name, ", ".join(_NAMES))
    compute = environ.get("MXFP8_COMPUTE", "").strip().lower() or "auto"
    if compute not in ("auto", *COMPUTE_MODES):
        raise ValueError(
            f"MXFP8_COMPUTE={compute!r} is unknown; use auto, {', '.join(COMPUTE_MODES)}"
        )
    try:
        ignore = parse_patterns(environ.get("MXFP8_IGNORE", ""))
    except ValueError as error:
        raise ValueError(f"MXFP8_IGNORE: {error}") from None
    return Settings(compute, ignore)


def parse_patterns(text: str) -> tuple[Pattern, ...]:
    """Split at commas, but not at one in a regular expression's {m,n}."""
    parts = (part.strip() for part in re.split(r",(?!\d*})", text))
    return tuple(user_pattern(part) for part in parts if part)
