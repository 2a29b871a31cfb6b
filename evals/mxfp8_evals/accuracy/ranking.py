"""Ranks layers by the KL divergence that quantizing them adds, and picks some within a budget.

If a layer's output for one token is off by d, the KL grows by about E[(g . d)^2] / 2. Here g is the
gradient, at that output, of the log-likelihood of tokens drawn from the model itself. So one
backward pass scores every layer, where trying each in turn would take a forward pass per layer.
Squaring token by token keeps the noise low, but misses errors that add up in attention.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mxfp8_evals.accuracy import simulation
from mxfp8_evals.accuracy.simulation import Layer
from mxfp8_plugin.cli import console

_TOKENS_AT_ONCE = 512  # their activations are all kept for the backward pass
_DRAWS = 2
_MAX_BUDGET_STEPS = 1 << 16


def _add_error(
    compute: str, share: Tensor, module: Any, inputs: tuple[Tensor, ...], output: Tensor
) -> Tensor:
    """A forward hook that adds `share` times the layer's quantization error d to its output.

    `share` is zero, so the output is unchanged, and the gradient of `share` is g . d for each
    token.
    """
    with torch.no_grad():
        error = simulation.forward(module, compute, *inputs) - output
    return output + (share.view(*output.shape[:-1], 1) * error).to(output.dtype)


def _summed_harm(
    model: Any, layers: Sequence[Layer], compute: str, ids: Tensor, generator: torch.Generator
) -> Tensor:
    shares = torch.zeros(len(layers), ids.numel(), device=ids.device, requires_grad=True)
    with ExitStack() as hooks:
        for layer, share in zip(layers, shares, strict=True):
            for module in layer.modules:
                hook = partial(_add_error, compute, share)
                hooks.enter_context(module.register_forward_hook(hook))
        logprobs = model(ids, use_cache=False).logits[:, :-1].flatten(0, 1).float().log_softmax(-1)
    if logprobs.isnan().any():
        raise ValueError("the unquantized model gives NaN on this text")
    drawn = torch.multinomial(logprobs.detach().exp(), _DRAWS, True, generator=generator)
    likelihoods = logprobs.gather(1, drawn).sum(0)
    slopes = [torch.autograd.grad(each, shares, retain_graph=True)[0] for each in likelihoods]
    return torch.stack(slopes).double().square().mean(0).sum(1) / 2


def harms(model: Any, layers: Sequence[Layer], compute: str, windows: Tensor) -> list[float]:
    """Estimates of the mean KL on `windows` [count, tokens] if each layer alone were quantized."""
    generator = torch.Generator(windows.device).manual_seed(0)
    parts = console.steps("ranking", windows.split(max(1, _TOKENS_AT_ONCE // windows.shape[1])))
    total = torch.stack([_summed_harm(model, layers, compute, ids, generator) for ids in parts])
    return (total.sum(0) / windows[:, 1:].numel()).tolist()


def _add_errors(total: Tensor, module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    for index, compute in enumerate(("folded", "exact")):
        error = simulation.forward(module, compute, *inputs) - output
        total[index] += error.double().square().sum().item()


@torch.no_grad()
def folding_penalties(model: Any, layers: Sequence[Layer], windows: Tensor) -> list[float]:
    """How many times larger each layer's error is in `folded` mode than in `exact`.

    With one scale per token, an outlier activation costs the token's other values their low bits.
    The weights alone cannot reveal that.
    """
    totals = torch.zeros(len(layers), 2, dtype=torch.float64)
    with ExitStack() as hooks:
        for layer, total in zip(layers, totals, strict=True):
            for module in layer.modules:
                hooks.enter_context(module.register_forward_hook(partial(_add_errors, total)))
        parts = windows.split(max(1, _TOKENS_AT_ONCE // windows.shape[1]))
        for ids in console.steps("comparing modes", parts):
            model(ids, use_cache=False)
    return (totals[:, 0] / totals[:, 1]).nan_to_num(nan=1.0, posinf=1e12).sqrt().tolist()


def best_within(values: Sequence[float], costs: Sequence[int], budget: int) -> list[int]:
    """The indices with the greatest total value whose costs fit the budget: a knapsack."""
    budget = min(budget, sum(costs))
    if budget == sum(costs):
        return list(range(len(costs)))
    unit = max(math.gcd(*costs), budget // _MAX_BUDGET_STEPS)
    sizes, room = [-(-cost // unit) for cost in costs], budget // unit
    best, taken = torch.zeros(room + 1, dtype=torch.float64), []
    for value, size in zip(values, sizes, strict=True):
        with_it = best.roll(size) + value
        with_it[:size] = -math.inf
        taken.append(with_it > best)
        best = best.maximum(with_it)
    picks = []
    for index in reversed(range(len(sizes))):
        if taken[index][room]:
            picks.append(index)
            room -= sizes[index]
    return picks[::-1]
