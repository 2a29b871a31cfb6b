"""The dialects that `mxfp8 quantize` writes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mxfp8_plugin.checkpoint.dialects import SIDE_FILE

Json = dict[str, Any]


class OutputDialect(NamedTuple):
    scale_suffix: str
    splits_experts: bool  # whether its readers need experts stored one by one, as linear layers
    is_known_to_transformers: bool
    needs_linear_layers: bool  # whether transformers applies its scales only to linear layers
    # Takes the unquantized modules' names. Returns `quantization_config`, and other files by name.
    configs: Callable[[list[str]], tuple[Json, dict[str, Json]]]


def _mxfp8(kept: list[str]) -> tuple[Json, dict[str, Json]]:
    return {
        "quant_method": "mxfp8",
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "scale_fmt": "ue8m0",
        "weight_block_size": [1, 32],
        "modules_to_not_convert": kept,
    }, {}


def _modelopt(kept: list[str]) -> tuple[Json, dict[str, Json]]:
    producer, scheme = {"name": "sglang-mxfp8"}, {"quant_algo": "MXFP8", "group_size": 32}
    side = {**scheme, "kv_cache_quant_algo": None, "exclude_modules": kept}
    inline = {"quant_method": "modelopt", "producer": producer, **scheme, "ignore": kept}
    return inline, {SIDE_FILE: {"producer": producer, "quantization": side}}


def _compressed_tensors(kept: list[str]) -> tuple[Json, dict[str, Json]]:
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
        "input_activations": {**numbers, "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "mxfp8-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": kept,
    }, {}


OUTPUT_DIALECTS = {
    "mxfp8": OutputDialect("_scale_inv", False, True, False, _mxfp8),
    "modelopt": OutputDialect("_scale", True, False, False, _modelopt),
    "compressed-tensors": OutputDialect("_scale", True, True, True, _compressed_tensors),
}
