"""Turns a CUDA library's failed build into one warning, so that slower kernels can run instead."""

import logging
from collections.abc import Callable

from mxfp8_kernels.cuda.toolchain import BuildError

logger = logging.getLogger(__name__)

failed_builds: list[str] = []  # the warnings that `loads` has given in this process


def loads(load: Callable[[], object], instead: str) -> bool:
    """Whether a library builds and loads. If not, warn that `instead` runs in its place."""
    try:
        load()
    except BuildError as error:
        failed_builds.append(f"mxfp8 uses {instead}, which is slower, because {error}")
        logger.warning("%s", failed_builds[-1])
        return False
    return True
