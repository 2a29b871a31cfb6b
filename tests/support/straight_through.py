"""Fake quantization in plain torch, which shares no code with the plugin."""

import re

import torch
import torch.nn.functional as F
from torch import nn


def e4m3(x, group):
    """x rounded under the smallest power-of-two scale that fits each `group` of columns."""
    groups = x.detach().double().unflatten(-1, (-1, group))
    scales = (groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448).log2().ceil().exp2()
    return (
        ((groups / scales).float().to(torch.float8_e4m3fn).double() * scales)
        .flatten(-2)
        .to(x.dtype)
    )


def passing(x, values):
    """`values`, with x's gradient."""
    return values + (x - x.detach())


def weight(w, compute, shards=1):
    values = e4m3(w, 32)
    return passing(w, e4m3(values, w.shape[-1] // shards) if compute == "folded" else values)


def linear(x, w, bias, compute, shards=1):
    if compute != "weight-only":
        x = passing(x, e4m3(x, x.shape[-1] // shards if compute == "folded" else 32))
    return F.linear(x, weight(w, compute, shards), bias)


def _experts(module, compute, x, ids, weights):
    def project(x, name, expert):
        w = getattr(module, name)[expert]
        bias = getattr(module, f"{name}_bias")[expert] if module.has_bias else None
        return linear(x, w.T if module.is_transposed else w, bias, compute)

    out = x.new_zeros((*ids.shape, x.shape[1]))
    for expert in ids.unique():
        tokens, choices = torch.where(ids == expert)
        if module.has_gate:
            hidden = module._apply_gate(project(x[tokens], "gate_up_proj", expert))
        else:
            hidden = module.act_fn(project(x[tokens], "up_proj", expert))
        out[tokens, choices] = project(hidden, "down_proj", expert)
    return (out * weights[..., None]).sum(1)


def prepared(model, compute, kept="kv_b_proj"):
    """Changes the model's projections and experts in place, but for those that match `kept`."""
    for name, module in model.named_modules():
        if re.search(kept, name):
            continue
        if isinstance(module, nn.Linear) and re.search("_proj$|_mqa$", name):
            module.forward = lambda x, m=module: linear(x, m.weight, m.bias, compute)
        elif name.endswith(".experts"):
            module.forward = lambda *inputs, m=module: _experts(m, compute, *inputs)
    return model
