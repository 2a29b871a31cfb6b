"""The dialects that `mxfp8 quantize` writes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mxfp8_plugin.checkpoint.dialects import SIDE_FILE

Json = dict[str, Any]

_FP8_KV_CACHE = {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": False}
# transformers loads a weight without its scales if it cannot match them to it. This spelling of the
# scale format makes it raise an error instead, and means the same to SGLang and vLLM.
STOPS_TRANSFORMERS = {"scale_fmt": "e8m0"}


class Contents(NamedTuple):
    """What a config has to declare."""

    kept: list[str]  # the names of the unquantized modules
    fp8_kv_cache: bool = False
    weight_only: bool = False


class OutputDialect(NamedTuple):
    scale_suffix: str
    splits_experts: bool  # whether its readers need experts stored one by one, as linear layers
    needs_linear_layers: bool  # whether transformers applies its scales only to linear layers
    # Returns `quantization_config`, and other files by name.
    configs: Callable[[Contents], tuple[Json, dict[str, Json]]]


def _mxfp8(contents: Contents) -> tuple[Json, dict[str, Json]]:
    return {
        "quant_method": "mxfp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [1, 32],
        "modules_to_not_convert": contents.kept,
        "ignored_layers": contents.kept,  # the only spelling that vLLM reads
        **({"kv_cache_quant_algo": "FP8"} if contents.fp8_kv_cache else {}),
    }, {}


def _modelopt(contents: Contents) -> tuple[Json, dict[str, Json]]:
    """config.json gives the method as "mxfp8", which SGLang and vLLM read to the same effect.

    transformers does not know "modelopt", and would load the weights without their scales.
    """
    producer, scheme = {"name": "sglang-mxfp8"}, {"quant_algo": "MXFP8", "group_size": 32}
    cache = "FP8" if contents.fp8_kv_cache else None
    side = {**scheme, "kv_cache_quant_algo": cache, "exclude_modules": contents.kept}
    inline = _mxfp8(contents)[0] | STOPS_TRANSFORMERS | scheme
    inline |= {"producer": producer, "ignore": contents.kept}
    inline |= {"kv_cache_scheme": _FP8_KV_CACHE} if cache else {}
    return inline, {SIDE_FILE: {"producer": producer, "quantization": side}}


def _compressed_tensors(contents: Contents) -> tuple[Json, dict[str, Json]]:
    numbers = {
        "type": "float",
        "num_bits": 8,
        "strategy": "group",
        "group_size": 32,
        "symmetric": True,
        "scale_dtype": "torch.uint8",
    }
    group = {
        "targets": ["Linear"],
        "format": "mxfp8-quantized",
        "weights": {**numbers, "dynamic": False},
        **({} if contents.weight_only else {"input_activations": {**numbers, "dynamic": True}}),
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "mxfp8-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": contents.kept,
        **({"kv_cache_scheme": _FP8_KV_CACHE} if contents.fp8_kv_cache else {}),
    }, {}


OUTPUT_DIALECTS = {
    "mxfp8": OutputDialect("_scale_inv", False, False, _mxfp8),
    "modelopt": OutputDialect("_scale", True, False, _modelopt),
    "compressed-tensors": OutputDialect("_scale", True, True, _compressed_tensors),
}
