"""The forward passes that replace those of a model's linear layers and experts.

They are objects and not closures, so that a deep copy of a model uses its own weights.
"""

from dataclasses import dataclass
from typing import Any
from uuid import UUID

import torch
from torch import Tensor

from mxfp8_plugin.trainer.projection import Projection, autocast
from mxfp8_plugin.trainer.selection import is_llama4_experts


@dataclass
class Forward:
    module: Any
    projections: dict[str, Projection]  # by the name of the module's parameter
    owner: UUID  # of the handle that removes this, and any copy of it


class _Linear(Forward):
    def __call__(self, input: Tensor) -> Tensor:
        x = input.reshape(-1, input.shape[-1])
        y = self.projections["weight"].multiply(x, self.module.bias)
        return y.view(*input.shape[:-1], y.shape[-1])


class _Experts(Forward):
    """Stands in for whichever of transformers' `experts_implementation`s the model has."""

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        module, down = self.module, self.projections["down_proj"]
        up = self.projections["gate_up_proj" if module.has_gate else "up_proj"]
        experts, order = top_k_index.flatten().sort(stable=True)
        every_expert = torch.arange(len(module.down_proj), device=experts.device)
        ends = torch.searchsorted(experts, every_expert, right=True, out_int32=True)

        def bias(projection: Projection) -> Tensor | None:
            name = f"{projection.matrix.attribute}_bias"
            return getattr(module, name)[experts] if module.has_bias else None

        x = autocast(hidden_states)[order // top_k_index.shape[1]]
        hidden = up.multiply(x, bias(up), ends)
        hidden = module._apply_gate(hidden) if module.has_gate else module.act_fn(hidden)
        y = down.multiply(hidden, bias(down), ends)
        y = y[order.argsort()].view(*top_k_index.shape, y.shape[-1])
        return (y * top_k_weights.float()[..., None]).sum(1).to(hidden_states.dtype)


class _Llama4Experts(Forward):
    """Llama 4 gives each expert every token, already scaled by the router."""

    def __call__(self, hidden_states: Tensor) -> Tensor:
        up, down = self.projections["gate_up_proj"], self.projections["down_proj"]
        count = len(self.module.down_proj)
        ends = torch.arange(1, count + 1, dtype=torch.int32, device=hidden_states.device)
        ends *= len(hidden_states) // count
        gate, linear = up.multiply(hidden_states, None, ends).chunk(2, -1)
        return down.multiply(linear * self.module.act_fn(gate), None, ends)


def forward_of(module: Any, projections: dict[str, Projection], owner: UUID) -> Forward:
    experts = _Llama4Experts if is_llama4_experts(module) else _Experts
    return (_Linear if "weight" in projections else experts)(module, projections, owner)
