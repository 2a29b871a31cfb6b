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
    # Engine arguments and checkpoints name the method later, through SGLang's registry.
    from mxfp8_plugin.integration.startup.registry import claim_with_refusal

    claim_with_refusal(reason)


def _asked_for_mxfp8(argv: list[str]) -> bool:
    return "--quantization=mxfp8" in argv or ("--quantization", "mxfp8") in pairwise(argv)
