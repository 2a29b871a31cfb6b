"""`quant_method` "mxfp8" (miles, MiniMax), and "fp8" with blocks (Fireworks, DeepSeek)."""

from mxfp8_plugin.checkpoint.dialects.base import Dialect, Fields
from mxfp8_plugin.checkpoint.patterns import Patterns
from mxfp8_plugin.checkpoint.storage import COARSE_BLOCKS, MX_BLOCK

_FOUR_BIT = ("fp4", "mxfp4", "int4")


def read(config: Fields) -> Dialect | None:
    method = config.word("quant_method")
    if method not in ("mxfp8", "fp8"):
        return None
    block = MX_BLOCK if method == "mxfp8" else config.block("weight_block_size")
    if block is None or block not in (MX_BLOCK, *COARSE_BLOCKS):
        return None
    if config.word("fmt") not in ("", "e4m3"):
        raise config.error("fmt", f"is {config.word('fmt')}, and only e4m3 is served")
    experts = [config.word(key) for key in ("moe_quant_algo", "expert_dtype")]
    for kind in experts:
        if kind not in ("", "mxfp8", "fp8", "bf16", "bfloat16", *_FOUR_BIT):
            raise config.mixed("the routed experts", kind, block)
    names = config.names("ignored_layers", "modules_to_not_convert")
    # These lists name a module with or without "model." in front.
    short = [name.removeprefix("model.") for name in names if name.count(".") > 1]
    return Dialect(
        method if method == "mxfp8" else f"fp8 {block[0]}x{block[1]}",
        config.patterns(Patterns.of_parts, names + short),
        block=block,
        fp8_kv_cache=config.fp8_kv_cache(),
        four_bit=any(kind in _FOUR_BIT for kind in experts),
    )
