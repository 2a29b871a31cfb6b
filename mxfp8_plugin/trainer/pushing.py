"""Quantizes a trainer's weights before it pushes them, which halves the bytes to send."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from mxfp8_kernels import quantize
from mxfp8_kernels.host import FLOAT_DTYPES
from mxfp8_plugin.checkpoint.layer_names import (
    in_tower,
    layer_number,
    module_of,
    served_as,
    stack_is_transposed,
    stacked_projections,
)
from mxfp8_plugin.checkpoint.model_facts import ModelFacts, Stacks
from mxfp8_plugin.checkpoint.patterns import ignore_patterns
from mxfp8_plugin.policy.rules import Layer, Policy, is_projection
from mxfp8_plugin.policy.stored import matrix_shape
from mxfp8_plugin.weights.live import check_quantizable

# Without a config, any of these tensors identifies the model as GPT-OSS.
_OF_GPT_OSS = (".self_attn.sinks", ".experts.gate_up_proj_bias", ".experts.down_proj_bias")
# The last dimension of these tensors is the model's hidden size.
_AS_WIDE_AS_THE_MODEL = (".input_layernorm.weight", ".q_proj.weight", ".gate.weight")


def quantize_weights(
    named_tensors: Iterable[tuple[str, Tensor]] | Mapping[str, Tensor],
    *,
    ignore: str | Sequence[str] = (),
    tp_size: int = 1,
    config: Any = None,
) -> Iterator[tuple[str, Tensor]]:
    """Quantize a trainer's weights as the server would, and yield the tensors to send.

    The tensors must be whole, not sharded, and named as in a checkpoint or as by transformers'
    `named_parameters()`. A weight that the server quantizes becomes `NAME` (float8_e4m3fn) and
    `NAME_scale_inv` (uint8), on its own device, with the same bytes that the server would compute.
    All other tensors pass through. One tensor is converted at a time.

    To match the server's choice of layers, pass its MXFP8_IGNORE as `ignore`, its --tp as
    `tp_size`, and the model's `config`, as transformers' object or a dict. Without a config, the
    kind of model is inferred from the tensors, and an ambiguous weight passes through.

    Raises ValueError for a DTensor, or if a weight to be quantized holds NaN or Inf.
    """
    if tp_size < 1:
        raise ValueError(f"tp_size must be 1 or more, not {tp_size}")
    model = _Model(Policy(ignore=ignore_patterns(ignore), tp_size=tp_size), config)
    items = named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    # Look ahead only in plain containers. Any other iterable may be single-use, or may materialize
    # each tensor on access.
    for name, tensor in items if isinstance(named_tensors, dict | list | tuple) else ():
        model.learn(name, tensor.shape)
    for name, tensor in items:
        if isinstance(tensor, DTensor):
            raise ValueError(f"{name} is sharded; pass its full_tensor()")
        weight = model.weight_to_quantize(name, tensor.detach())
        model.learn(name, tensor.shape)
        if weight is None:
            yield name, tensor.detach()
        else:
            check_quantizable(name, weight)
            q = quantize(weight)
            yield from ((name, q.data), (f"{name}_scale_inv", q.scales))


class _Model:
    """What is known about the model, from its config or from the tensors seen so far."""

    def __init__(self, policy: Policy, config: Any) -> None:
        self._policy, self._has_config = policy, config is not None
        if config is not None:
            values = config if isinstance(config, Mapping) else config.to_dict()
            self._policy = replace(policy, facts=ModelFacts.of(values))
        self._hidden = self._policy.facts.hidden
        self._stacks: dict[str, Sequence[int]] = {}  # the latest shape, by first projection

    def learn(self, name: str, shape: Sequence[int]) -> None:
        if name.endswith(_OF_GPT_OSS) and not self._has_config:
            self._policy = replace(self._policy, facts=ModelFacts.of({"model_type": "gpt_oss"}))
        if layer_number(name) is None or in_tower(name) or not shape:
            return
        if name.endswith(_AS_WIDE_AS_THE_MODEL) and not self._hidden:
            self._hidden = shape[-1]
        elif len(shape) == 3 and (stack := stacked_projections(name)):
            self._stacks[stack[1][0]] = shape

    def weight_to_quantize(self, name: str, tensor: Tensor) -> Tensor | None:
        """The weight as [..., N, K], or None if it should be sent unquantized.

        None is the safe answer when in doubt, since the server quantizes floats to the same bytes.
        """
        module = module_of(name)
        if not name.endswith(("weight", "_proj")) or tensor.dtype not in FLOAT_DTYPES:
            return None
        if not self._has_config and not is_projection(module):
            return None
        transposed = tensor.ndim == 3 and self._is_transposed(name, tensor.shape)
        shape = matrix_shape(name, tensor.shape, bool(transposed))
        if transposed is None or shape is None:
            return None
        layer = Layer(served_as(module), [(module, served_as(module))], [shape])
        if not self._policy.decide(layer).quantized:
            return None
        return tensor.mT if transposed else tensor

    def _is_transposed(self, name: str, shape: Sequence[int]) -> bool | None:
        """Whether a stack of experts is [experts, K, N], or None if that cannot be told yet."""
        if self._has_config and (stacks := self._policy.facts.family.stacks) is not Stacks.EITHER:
            return stacks is Stacks.TRANSPOSED
        if ".experts." not in name:  # Granite's and MLX's stacks are never transposed
            return False
        first, second = self._stacks.get("gate_proj"), self._stacks.get("down_proj")
        if first is not None and second is not None:
            return (first[1], first[2]) == (second[2], 2 * second[1])
        # If the layer's other stack is square, the server infers its layout from this stack's
        # unquantized shape. So this one must be sent unquantized too.
        may_be_square = max(shape[1:]) == 2 * min(shape[1:])
        if may_be_square or self._hidden not in shape[1:]:
            return None
        return stack_is_transposed(name, shape, self._hidden)
