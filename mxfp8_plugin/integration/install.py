"""Puts the plugin into a running SGLang."""

from mxfp8_plugin.integration import compat


def install() -> None:
    """The name is claimed last, so that it is never ours with a part of the plugin missing."""
    compat.check_sglang()

    from mxfp8_plugin.integration import (
        arguments,
        checkpoints,
        cpu,
        loaders,
        registry,
        weight_version,
    )
    from mxfp8_plugin.integration.config import Mxfp8Config

    cpu.install()
    arguments.install()
    checkpoints.install()
    loaders.install()
    weight_version.install()
    registry.claim(Mxfp8Config)
