"""The entry point, which SGLang calls in each of its processes.

SGLang only logs a plugin's exception, and then serves "mxfp8" with its own code. So a failure here
is turned into a refusal that fires if, and only if, the launch uses mxfp8.
"""

import logging
import sys
from itertools import pairwise

logger = logging.getLogger(__name__)


def register() -> None:
    try:
        from mxfp8_plugin.integration.install import install

        install()
    except Exception as error:
        _refuse_mxfp8(f"the mxfp8 plugin could not load: {type(error).__name__}: {error}")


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
            "uninstall sglang-mxfp8 or leave it out of SGLANG_PLUGINS"
        ) from error


def _asked_for_mxfp8(argv: list[str]) -> bool:
    return "--quantization=mxfp8" in argv or ("--quantization", "mxfp8") in pairwise(argv)
