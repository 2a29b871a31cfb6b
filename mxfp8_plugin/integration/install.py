"""Puts the plugin into a running SGLang."""

from mxfp8_plugin.integration import compat


def install() -> None:
    """The name is claimed last, so that it is never ours with a part of the plugin missing."""
    compat.check_sglang()

    from mxfp8_plugin.integration.layers.config import Mxfp8Config
    from mxfp8_plugin.integration.loading import loaders
    from mxfp8_plugin.integration.startup import checkpoints, cpu, flags, registry
    from mxfp8_plugin.integration.updates import weight_version

    cpu.install()
    flags.install()
    checkpoints.install()
    loaders.install()
    weight_version.install()
    registry.claim(Mxfp8Config)
