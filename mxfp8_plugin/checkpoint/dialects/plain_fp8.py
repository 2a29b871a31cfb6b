"""FP8 with float scales for each tensor, row or block, which the converter reads and no server.

The tensor headers show the element type and the scales' shape. A config is read only for its block
size, and to rule out anything besides scales that would change what a weight means.
"""

from mxfp8_plugin.checkpoint.dialects.base import Dialect, Fields

NO_BLOCK = (0, 0)
_MODELOPT_BLOCKS = {"fp8": NO_BLOCK, "fp8_per_channel_per_token": NO_BLOCK, "fp8_pb_wo": (128, 128)}


def _compressed_tensors(config: Fields) -> set[tuple[int, int] | None]:
    changes = (config.child(key) for key in ("transform_config", "sparsity_config"))
    if any(change.values and change.word("format") != "dense" for change in changes):
        return {None}
    groups = (group for _, group in config.child("config_groups").children() if "weights" in group)
    return {
        weights.block("block_structure")
        or ((1, size) if (size := weights.number("group_size")) > 0 else NO_BLOCK)
        if (weights.word("type"), weights.number("num_bits")) == ("float", 8)
        else None
        for weights in (group.child("weights") for group in groups)
    }


def _quark(config: Fields) -> set[tuple[int, int] | None]:
    layers = (scheme for _, scheme in config.child("layer_quant_config").children())
    schemes = [s for s in (config.child("global_quant_config"), *layers) if "weight" in s]
    if config.values.get("algo_config") or any(type(s.values["weight"]) is list for s in schemes):
        return {None}
    return {
        weight.block("block_size") or NO_BLOCK if "fp8_e4m3" in weight.word("dtype") else None
        for weight in (scheme.child("weight") for scheme in schemes)
    }


def read(config: Fields) -> Dialect | None:
    if "quantization" in config:
        config = config.child("quantization")
    method, blocks = config.word("quant_method").replace("_", "-"), set[tuple[int, int] | None]()
    if method in ("fp8", "fbgemm-fp8"):
        blocks = {config.block("weight_block_size") or NO_BLOCK}
    elif method == "compressed-tensors":
        blocks = _compressed_tensors(config)
    elif method == "quark":
        blocks = _quark(config)
    elif "quant_algo" in config:
        blocks = {_MODELOPT_BLOCKS.get(config.word("quant_algo"))}
    sizes = {block for block in blocks if block is not None and min(block) > 0}
    if not blocks or None in blocks or len(sizes) > 1:
        return None
    block = max(sizes, default=NO_BLOCK)
    return Dialect("FP8", block=block, fp8_kv_cache=config.fp8_kv_cache(), plain_fp8=True)
