"""NVIDIA ModelOpt, in config.json or under "quantization" in hf_quant_config.json."""

from mxfp8_plugin.checkpoint.dialects.base import Dialect, Fields
from mxfp8_plugin.checkpoint.patterns import Patterns


def read(config: Fields) -> Dialect | None:
    if "quantization" in config:
        config = config.child("quantization")
    algorithm, targets = config.word("quant_algo"), None
    if algorithm == "mixed_precision":
        layers = config.child("quantized_layers").children()
        formats = {name: layer.word("quant_algo") for name, layer in layers}
        if "mxfp8" not in formats.values():
            return None
        for name, other in formats.items():
            if other != "mxfp8":
                raise config.mixed(name, other or "an unnamed format")
        targets = config.patterns(Patterns.of_parts, list(formats))
    elif algorithm != "mxfp8":
        return None
    elif config.number("group_size", 32) != 32:
        raise config.error("group_size", "must be 32 for MXFP8")
    names = config.names("ignore", "exclude_modules")
    # A module's name also excludes its submodules.
    children = [f"{name}.*" for name in names if not name.endswith(("*", "_proj"))]
    ignored = config.patterns(Patterns.of_names, names + children, globs=True)
    return Dialect("modelopt", ignored, targets, fp8_kv_cache=config.fp8_kv_cache())
