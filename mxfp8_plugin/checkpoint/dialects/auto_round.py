"""Intel AutoRound's own format."""

import re

from mxfp8_plugin.checkpoint.dialects.base import Dialect, Fields
from mxfp8_plugin.checkpoint.patterns import Patterns


def read(config: Fields) -> Dialect | None:
    if config.word("quant_method").replace("_", "-") != "auto-round":
        return None

    def format_of(layer: Fields) -> str:
        bits = layer.number("bits", config.number("bits"))
        kind = layer.word("data_type") or config.word("data_type")
        if bits >= 16:
            return "none"
        if not kind.startswith("mx_fp"):
            return f"{kind}{bits}"
        plain = "e5m2" not in kind and layer.number("group_size", config.number("group_size")) == 32
        return f"mxfp{bits}" if plain else kind

    formats = {name: format_of(layer) for name, layer in config.child("extra_config").children()}
    default = format_of(config)
    if "mxfp8" not in (default, *formats.values()):
        return None
    for name, other in {"most layers": default, **formats}.items():
        if other not in ("mxfp8", "mxfp4", "none"):
            raise config.mixed(name, other)
    # A key is a layer's name, or a regular expression that may match anywhere in one.
    ignored = [
        name if re.fullmatch(r"[\w.]+", name) else f"re:.*?(?:{name})"
        for name, other in formats.items()
        if other == "none"
    ]
    blocks = config.values.get("block_name_to_quantize")
    blocks = (
        blocks.split(",") if isinstance(blocks, str) else config.names("block_name_to_quantize")
    )
    listed = [name for name, other in formats.items() if other == "mxfp8"]
    return Dialect(
        "auto-round",
        config.patterns(Patterns.of_parts, ignored),
        config.patterns(Patterns.of_parts, [b.strip() for b in blocks] + listed)
        if blocks
        else None,
        weight_only=config.number("act_bits", 16) > 8,
        four_bit="mxfp4" in (default, *formats.values()),
    )
