"""compressed-tensors, as llm-compressor and AutoRound write it."""

from mxfp8_plugin.checkpoint.dialects.base import Dialect, Fields
from mxfp8_plugin.checkpoint.patterns import Patterns


def _is_mxfp8(arguments: Fields) -> bool:
    sizes = arguments.number("num_bits"), arguments.number("group_size")
    return arguments.word("type") == "float" and sizes == (8, 32)


def _is_four_bit(weights: Fields) -> bool:
    """Whether the weights are MXFP4, or symmetric INT4 without activation reordering."""
    if weights.number("num_bits") != 4:
        return False
    if weights.word("type") == "float":
        return weights.number("group_size") == 32
    reordered = weights.values.get("actorder") in (True, "group", "dynamic")
    return weights.values.get("symmetric") is not False and not reordered


def _name(arguments: Fields) -> str:
    return f"{arguments.word('type')}{arguments.number('num_bits')}"


def read(config: Fields) -> Dialect | None:
    if config.word("quant_method").replace("_", "-") != "compressed-tensors":
        return None
    groups = {name: g for name, g in config.child("config_groups").children() if "weights" in g}
    ours = {
        name
        for name, group in groups.items()
        if _is_mxfp8(group.child("weights"))
        # Groups of 32 can also have arbitrary float scales, which is not MXFP8.
        and (
            "mxfp8-quantized" in (config.word("format"), group.word("format"))
            or group.child("weights").word("scale_dtype").endswith("uint8")
            or group.child("weights").values.get("is_mx") is True  # AutoRound's early exports
        )
    }
    if not ours:
        return None
    targets = []
    for name, group in groups.items():
        layers, activations = (
            ", ".join(group.names("targets")[:3]),
            group.child("input_activations"),
        )
        if name not in ours and _is_four_bit(group.child("weights")):
            continue  # the tensor headers are checked later: only routed experts may be 4-bit
        if name not in ours:
            raise config.mixed(layers, _name(group.child("weights")))
        if activations.values and not _is_mxfp8(activations):
            raise config.mixed(f"the activations of {layers}", _name(activations))
        targets += group.names("targets")
    for key in ("transform_config", "sparsity_config"):
        if config.child(key).values and config.child(key).word("format") != "dense":
            raise config.mixed("the layers", key)
    return Dialect(
        "compressed-tensors",
        config.patterns(Patterns.of_names, _with_class(config.names("ignore")), globs=False),
        config.patterns(Patterns.of_names, _with_class(targets), globs=False),
        weight_only=any("input_activations" not in groups[name] for name in ours),
        fp8_kv_cache=config.fp8_kv_cache(),
        four_bit=len(ours) < len(groups),
    )


def _with_class(names: list[str]) -> list[str]:
    """Replace the class name "Linear" with a pattern that matches every layer."""
    return ["re:" if name == "Linear" else name for name in names]
