"""Which of an unquantized checkpoint's matrices can be quantized, judged by name and shape."""

from collections.abc import Mapping, Sequence
from typing import Any

from mxfp8_kernels.formats import BLOCK, FLOAT_DTYPES
from mxfp8_plugin.checkpoint.dialects.base import Fields
from mxfp8_plugin.checkpoint.manifest import Manifest, Matrix, by_served_layer
from mxfp8_plugin.layer_names import (
    all_or_none,
    expert_slices,
    is_absorbed,
    is_router_or_head,
    module_of,
)
from mxfp8_plugin.patterns import Patterns

_TOWERS = ("vis", "audio", "speech", "image")
# These store their linear layers as [K, N].
_TRANSPOSED_MODELS = ("gpt2", "openai-gpt", "imagegpt")


def text_config(config: Mapping[str, Any], file: str) -> Fields:
    fields = Fields(config, file)
    return fields.child("text_config") if "text_config" in fields else fields


def layer_number(module: str) -> int | None:
    return next((int(p) for p in module.split(".") if p.isdecimal() and len(p) < 10), None)


def reasons_to_keep(manifest: Manifest) -> dict[str, str]:
    """By weight name, why a matrix is not one to quantize. Those that are, are not listed."""
    transposed = manifest.config.get("model_type") in _TRANSPOSED_MODELS
    reasons = {}
    for parts in by_served_layer(manifest.matrices).values():
        reason = next(filter(None, map(_reason, parts)), None)
        if reason is None and (transposed or _is_transposed_stack(parts)):
            reason = "stored transposed"
        if reason is not None:
            reasons.update(dict.fromkeys((matrix.name for matrix in parts), reason))
    return reasons


def ignored_layers(manifest: Manifest, ignore: Patterns, setting: str) -> dict[str, bool]:
    """For each served layer that could be quantized, whether the patterns leave it out.

    Raises ValueError for a pattern that matches nothing, or only part of such a layer.
    """
    kept, ignored = reasons_to_keep(manifest), {}
    unused = set(ignore.texts).difference(*map(ignore.matching, (*manifest.entries, "lm_head")))
    for layer, parts in by_served_layer(manifest.matrices).items():
        hits = {m.module: ignore.matching(m.module) | ignore.matching(layer) for m in parts}
        unused.difference_update(*hits.values())
        if parts[0].name not in kept:
            ignored[layer] = all_or_none(layer, "ignored", {n: bool(h) for n, h in hits.items()})
    if unused:
        raise ValueError(f"{setting} {min(unused)!r} matches no tensor of {manifest.folder}")
    return ignored


def in_tower(name: str) -> bool:
    return any(part.startswith(_TOWERS) for part in name.split("."))


def _reason(matrix: Matrix) -> str | None:
    reason = reason_to_keep(matrix.name, matrix.shape)
    if reason is None and not matrix.quantized and matrix.weight.dtype not in FLOAT_DTYPES:
        return f"stored as {matrix.weight.dtype}"
    return reason


def reason_to_keep(name: str, shape: Sequence[int]) -> str | None:
    """What one matrix shows by itself."""
    module = module_of(name)
    parts = module.split(".")
    if "embed" in parts[-1] or parts[-1] in ("wte", "wpe"):
        return "embedding"
    if is_router_or_head(module) or parts[-1] == "head":
        return "output head" if parts[-1].endswith("head") else "router"
    if "norm" in parts[-1]:
        return "norm"
    if is_absorbed(module):
        return "absorbed into latent attention"
    if in_tower(module):
        return "vision or audio tower"
    if layer_number(module) is None:
        return "outside the transformer's layers"
    if len(shape) == 3 and expert_slices(name, shape) is None:
        return "neither a linear layer nor a known stack of experts"
    if shape[-1] % BLOCK or 0 in shape:
        return "K is no multiple of 32"
    return None


def _is_transposed_stack(parts: list[Matrix]) -> bool:
    """Llama 4, GPT-OSS and Qwen3-VL stack experts as [E, H, 2I] and [E, I, H]."""
    shapes = {m.module.rpartition(".")[2]: m.shape for m in parts if len(m.shape) == 3}
    if "gate_up_proj" not in shapes or "down_proj" not in shapes:
        return False
    experts, hidden, intermediate = shapes["down_proj"]
    return shapes["gate_up_proj"] != (experts, 2 * intermediate, hidden)
