"""Apple's MLX, whose config has no `quant_method` and which quantizes weights only."""

from mxfp8_plugin.checkpoint.dialects.base import Dialect, Fields
from mxfp8_plugin.checkpoint.patterns import Patterns


def read(config: Fields) -> Dialect | None:
    if "quant_method" in config or config.word("mode") != "mxfp8":
        return None
    for key, wanted in (("bits", 8), ("group_size", 32)):
        if config.number(key, wanted) != wanted:
            raise config.error(key, f"must be {wanted} for MXFP8")
    # Any other key names a module, and holds false or that module's own settings.
    for name, value in config.values.items():
        if isinstance(value, dict) and (mode := config.child(name).word("mode")) != "mxfp8":
            raise config.mixed(name, mode or "affine")
    ignored = [name for name, value in config.values.items() if value is False]
    return Dialect(
        "mlx", config.patterns(Patterns.of_names, ignored, globs=False), weight_only=True
    )
