"""Simulates MXFP8 in a transformers model, by running the quantized layers in plain torch."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from mxfp8_kernels import PackedTensor, fused_moe, linear, quantize
from mxfp8_kernels.backends.registry import Plan
from mxfp8_kernels.ops import folding
from mxfp8_kernels.ops.packing import check_finite, folding_loss, pack_for
from mxfp8_plugin.checkpoint.layer_names import (
    experts_of,
    in_prediction_head,
    in_tower,
    layer_number,
    served_as,
)
from mxfp8_plugin.checkpoint.manifest import Manifest
from mxfp8_plugin.checkpoint.patterns import Patterns
from mxfp8_plugin.policy.stored import decide_layers


class Layer(NamedTuple):
    """The modules that SGLang serves as one, and so quantizes or ignores together."""

    name: str  # a pattern for MXFP8_IGNORE
    stored_as: str  # the whole name, as the checkpoint has it
    modules: list[Any]


def _place(name: str) -> tuple[int | None, str]:
    """A key that matches a layer in the checkpoint to its module, which transformers may rename."""
    number = layer_number(name)
    return number, "experts" if experts_of(name) else name.partition(f".{number}.")[2]


def _pattern(name: str) -> str:
    """The name from `layers.N` on, because the prefix differs between checkpoints and SGLang."""
    before, number, after = name.partition(f".{layer_number(name)}.")
    return before.rpartition(".")[2] + number + after


def chosen(manifest: Manifest, ignore: Patterns) -> list[str]:
    """The checkpoint's layers that would be served in MXFP8."""
    decisions = decide_layers(manifest, ignore, "MXFP8_IGNORE:")
    names = [name for name, d in decisions.items() if d.quantized and not in_prediction_head(name)]
    if not names:
        raise ValueError(f"nothing in {manifest.folder} would be quantized")
    return names


def _is_plain_experts(module: Any) -> bool:
    gate = getattr(module, "_apply_gate", None)
    return (
        getattr(gate, "__name__", None) == "_default_apply_gate"
        and (module.has_gate and module.is_concatenated)
        and not (module.has_bias or module.is_transposed)
        and getattr(module.config, "hidden_act", None) in ("silu", "gelu")
    )


def layers(model: nn.Module, names: Iterable[str]) -> list[Layer]:
    """The modules of each layer that `chosen` named."""
    found = defaultdict(list)
    for name, module in model.named_modules():
        usable = _is_plain_experts(module) if experts_of(name) else type(module) is nn.Linear
        if usable and not in_tower(name):
            found[_place(served_as(name))].append(module)
    result = []
    depth = model.config.get_text_config().num_hidden_layers  # type: ignore[operator, union-attr]
    # A speculative draft's layers are numbered past the model's.
    for name in (name for name in names if (layer_number(name) or 0) < depth):
        if not (modules := found.pop(_place(name), None)):
            raise ValueError(
                f"{name} is neither a linear layer nor plain gated experts in transformers, so it "
                "cannot be simulated; MXFP8_IGNORE can leave it out"
            )
        result.append(Layer(_pattern(name), name, modules))
    return result


def _packed(weight: Tensor, compute: str) -> PackedTensor:
    """Packs a weight as a server would: one that folding would damage keeps its block scales."""
    q, plan = quantize(weight), Plan(compute, "reference")
    check_finite(q)
    if compute == "folded" and "mxfp8_folding_loss" not in vars(weight):
        vars(weight)["mxfp8_folding_loss"] = folding_loss(q, plan)  # cached, as each batch repacks
    if compute == "folded" and vars(weight)["mxfp8_folding_loss"] > folding.MAX_LOSS:
        plan = Plan("exact", "reference")
    return pack_for(q, plan)


def extra_bytes(layer: Layer, compute: str) -> int:
    """The memory that a server needs in addition if this layer stays in 16 bits."""
    total = 0
    for weight in (p for module in layer.modules for p in module.parameters() if p.ndim > 1):
        rows = weight.flatten(0, -2)
        one = _packed(rows[:1], compute)
        total += len(rows) * (2 * rows.shape[1] - one.nbytes)
    return total


def stand_in(module: Any, compute: str) -> Callable[..., Tensor]:
    """The forward function of a linear layer, or of a block's experts, in MXFP8."""
    if isinstance(module, nn.Linear):
        return partial(linear, packed=_packed(module.weight, compute), bias=module.bias)
    w13, w2 = _packed(module.gate_up_proj, compute), _packed(module.down_proj, compute)
    activation = module.config.hidden_act
    return lambda x, ids, weights: fused_moe(x, w13, w2, weights, ids, activation=activation)


def forward(module: Any, compute: str, *inputs: Tensor) -> Tensor:
    """Quantizes the weights for this call alone, so that no second copy of the model is held."""
    return stand_in(module, compute)(*inputs)


@contextmanager
def quantized(layers: Iterable[Layer], compute: str) -> Iterator[None]:
    modules = [module for layer in layers for module in layer.modules]
    for module in modules:
        module.forward = partial(forward, module, compute)
    try:
        yield
    finally:
        for module in modules:
            del module.forward
