"""AMD Quark."""

from mxfp8_plugin.checkpoint.dialects.base import Dialect, Fields
from mxfp8_plugin.checkpoint.patterns import Patterns
from mxfp8_plugin.checkpoint.storage import COARSE_BLOCKS, MX_BLOCK


def _block(scheme: Fields) -> tuple[int, int] | None:
    """The block shape, if the weights are E4M3 with E8M0 scales. None for any other format."""
    if not isinstance(scheme.values.get("weight"), dict):  # a list means multi-stage quantization
        return None
    weight = scheme.child("weight")
    scales = weight.word("scale_type") + weight.word("scale_format")
    if weight.word("dtype") not in ("fp8_e4m3", "fp8_e4m3fn") or "e8m0" not in scales:
        return None
    per_group = weight.word("qscheme") == "per_group"
    block = (1, weight.number("group_size")) if per_group else weight.block("block_size")
    return block if block in (MX_BLOCK, *COARSE_BLOCKS) else None


def read(config: Fields) -> Dialect | None:
    if config.word("quant_method") != "quark":
        return None
    layers = dict(config.child("layer_quant_config").children())
    everywhere = config.child("global_quant_config")
    schemes = {n: s for n, s in {"most layers": everywhere, **layers}.items() if "weight" in s}
    blocks = {name: _block(scheme) for name, scheme in schemes.items()}
    ours = [block for block in blocks.values() if block is not None]
    if not ours or (None in blocks.values() and MX_BLOCK not in ours):
        return None
    for name, block in blocks.items():
        if block is None:
            weight = schemes[name].values["weight"]
            other = schemes[name].child("weight").word("dtype") if isinstance(weight, dict) else ""
            raise config.mixed(name, other or "another format")
    unquantized = [name for name in layers if name not in schemes]
    listed = [name for name in layers if name in schemes]
    return Dialect(
        "quark",
        config.patterns(Patterns.of_names, config.names("exclude") + unquantized, globs=True),
        None if "weight" in everywhere else config.patterns(Patterns.of_names, listed, globs=True),
        block=max(ours),
        weight_only=any("input_tensors" not in scheme for scheme in schemes.values()),
        fp8_kv_cache=bool(config.child("kv_cache_quant_config").values),
    )
