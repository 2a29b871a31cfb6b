"""The entry points, which SGLang calls in each of its processes.

SGLang only logs a plugin's exception, and then serves "mxfp8" with its own code. So a failure here
is turned into a refusal that fires if, and only if, the launch uses mxfp8.
"""

import logging
import os
import sys
from functools import cache
from itertools import pairwise

from mxfp8_plugin.activation import why_disabled
from mxfp8_plugin.integration.startup.early import before_flags_resolve

logger = logging.getLogger(__name__)

_WARNED = "_MXFP8_WARNED"  # workers inherit this variable, so a launch logs one line


def register_early() -> None:
    """The entry point in the group of hardware platforms. Returning None claims no platform.

    SGLang loads general plugins after it has resolved the flags of a launch from Python, and not
    at all in Ray's actors or its benchmarks. It asks for platforms in every process.
    """
    before_flags_resolve(register)


@cache
def register() -> None:
    try:
        if reason := why_disabled():
            _step_aside(reason)
            return
        from mxfp8_plugin.integration.install import install

        install()
    except Exception as error:
        _refuse_mxfp8(f"the mxfp8 plugin could not load: {type(error).__name__}: {error}")


def _step_aside(reason: str) -> None:
    if _WARNED not in os.environ:
        os.environ[_WARNED] = "1"
        logger.warning(
            "The mxfp8 plugin is off, because %s. SGLang's own code serves mxfp8, without the "
            "plugin's checkpoint dialects and checked weight updates",
            reason,
        )


def _refuse_mxfp8(reason: str) -> None:
    logger.warning("%s. Only launches that use mxfp8 are affected", reason)
    if _asked_for_mxfp8(sys.argv):
        raise SystemExit(reason)  # not an Exception, so SGLang lets it through
    # `Engine`'s arguments and a checkpoint's config can still ask for MXFP8 later.
    try:
        from mxfp8_plugin.integration.startup.refusal import refuse_mxfp8

        refuse_mxfp8(reason)
    except Exception as error:
        raise SystemExit(
            f"{reason}. It cannot keep MXFP8 checkpoints from this SGLang either ({error}), so "
            "uninstall sglang-mxfp8 or set MXFP8_DISABLE=1"
        ) from error


def _asked_for_mxfp8(argv: list[str]) -> bool:
    return "--quantization=mxfp8" in argv or ("--quantization", "mxfp8") in pairwise(argv)
