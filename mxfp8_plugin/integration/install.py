"""Puts the plugin into a running SGLang."""

from mxfp8_plugin.integration.contract import check, patches
from mxfp8_plugin.integration.contract.table import Feature, Phase


def install() -> None:
    """Raises if a core row of the contract fails. The name "mxfp8" is claimed last."""
    check.require(Feature.CORE)

    # These import SGLang's names directly, so the contract has to report a missing one first.
    from mxfp8_plugin.integration.layers.config import Mxfp8Config
    from mxfp8_plugin.integration.startup import cpu, flags, registry

    patches.apply(Phase.PLUGIN_LOAD)
    cpu.install()
    flags.install()
    registry.claim(Mxfp8Config)
