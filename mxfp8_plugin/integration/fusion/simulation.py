"""Tests fusions on model code that the project does not know, against the unfused model.

The fused kernels round differently from the unfused ones, which would hide a small error. So the
simulation passes the same objects between the layers as real fusion does, but computes with the
unfused kernels. The model's output then has to be the same bit for bit.
"""

import sys
from collections.abc import Collection
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from mxfp8_kernels import linear
from mxfp8_kernels.host import Operand
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.fusion.models import Fuser, Fusion
from mxfp8_plugin.integration.layers.linear import Mxfp8LinearMethod
from mxfp8_plugin.runtime.fused import (
    FusedLinear,
    PrequantizedInput,
    QuantizedActivation,
    QueriesAndRest,
)
from mxfp8_plugin.runtime.state import state_of

_TOKENS = 8
_ROUNDING = 0.01  # more than two roundings to bf16, relative to a tensor's norm


def failures(model: Any) -> dict[Fusion, str]:
    """The fusions that change the model's result or cannot be checked, each with the reason."""
    try:
        unfused = _run(model, None)
    except Exception as error:  # the code is unknown, and may need more than `_batch` gives it
        return dict.fromkeys(Fusion, f"the model cannot be run alone: {_describe(error)}")
    if _failure(model, list(Fusion), unfused) is None:
        return {}
    found = {fusion: why for fusion in Fusion if (why := _failure(model, [fusion], unfused))}
    others = [fusion for fusion in Fusion if fusion not in found]
    if together := _failure(model, others, unfused):
        return dict.fromkeys(Fusion, together)
    return found


def _failure(model: Any, fusions: Collection[Fusion], unfused: Tensor) -> str | None:
    try:
        return None if torch.equal(_run(model, fusions), unfused) else "the output changes"
    except Exception as error:  # as when the code takes a QuantizedActivation for a tensor
        return _describe(error)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _run(model: Any, fusions: Collection[Fusion] | None) -> Tensor:
    """The final hidden states of a prefill step and a decode step."""
    tokens = torch.arange(_TOKENS, device=state_of(model).torch_device)
    with ExitStack() as undo, torch.no_grad():
        simulation = _Simulation(fusions or (), undo)
        simulation.replace_attention(model)
        if fusions is not None:
            simulation.fuse(model)
        batches = [_batch("EXTEND", tokens, 1), _batch("DECODE", tokens, _TOKENS)]
        return torch.stack([model.model(tokens, tokens, batch) for batch in batches])


def _batch(mode: str, tokens: Tensor, requests: int) -> Any:
    return compat.get("forward_batch")(
        forward_mode=getattr(compat.get("forward_mode"), mode),
        batch_size=requests,
        input_ids=tokens,
        req_pool_indices=tokens[:requests],
        seq_lens=tokens.new_full((requests,), len(tokens) // requests),
        out_cache_loc=tokens,
        seq_lens_sum=len(tokens),
    )


class _Simulation(Fuser):
    def __init__(self, fusions: Collection[Fusion], undo: ExitStack) -> None:
        super().__init__(fusions)
        self._undo = undo

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._undo.enter_context(patch.object(owner, name, value))

    def new_linear(self, method: Mxfp8LinearMethod, activation: Any) -> FusedLinear:
        return _Linear(method, activation)

    def new_norm(self, norm: Any, backend: str, prequantized: PrequantizedInput | None) -> Any:
        return partial(_norm, norm, norm.forward, prequantized)

    def new_prequantized(self) -> PrequantizedInput:
        return _Snapshot()

    def replace_attention(self, model: Any) -> None:
        """There is no KV cache yet, so nothing may read it or store into it."""
        for module in model.modules():
            if isinstance(module, compat.get("attention")):
                self.set(module, "forward", _attend)
        for code in {sys.modules[type(module).__module__] for module in model.modules()}:
            if "enable_fused_set_kv_buffer" in vars(code):
                self.set(code, "enable_fused_set_kv_buffer", lambda _: False)


def _attend(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Stands in for attention with a cheap function that depends on all three inputs."""
    q, k, v = (tensor.flatten(1) for tensor in (q, k, v))
    return q + (k + v).repeat(1, q.shape[1] // k.shape[1])


def _opaque(x: Tensor) -> QuantizedActivation:
    return QuantizedActivation(Operand(x, None), x.dtype)


def _expect(got: Tensor, want: Tensor, what: str) -> None:
    """The fused kernels compute `want`, so SGLang's layer must do so too."""
    floor = torch.finfo(got.dtype).tiny * got.numel() ** 0.5  # dummy weights underflow float16
    if (got.float() - want).norm() > _ROUNDING * want.norm() + floor:
        raise ValueError(f"SGLang's layer does not compute {what}")


class _Linear(FusedLinear):
    def __init__(self, method: Mxfp8LinearMethod, activation: Any) -> None:
        super().__init__(method.weights[0].packed)
        self._weight = method.weights[0].packed()
        self._activation: Any = activation and activation.forward

    def __call__(self, x: Tensor | QuantizedActivation, bias: Tensor | None) -> Any:
        y = linear(
            x.operand.values if isinstance(x, QuantizedActivation) else x, self._weight, bias
        )
        if self.gated:
            gate, up = y.float().chunk(2, 1)
            _expect(out := self._activation(y), F.silu(gate) * up, "SwiGLU")
            return _opaque(out)
        if self.queries:
            return QueriesAndRest(y[:, : self.queries].clone(), y[:, self.queries :].clone())
        return y


def _norm(
    norm: Any,
    unfused: Any,
    prequantized: PrequantizedInput | None,
    x: Tensor,
    residual: Tensor | None = None,
    addition: Any = None,
    **others: Any,
) -> Any:
    if addition is not None or others:  # `FusedNorm` also leaves such calls unfused
        return unfused(x, residual, *(() if addition is None else (addition,)), **others)
    total = x.float() + (0 if residual is None else residual.float())
    want = F.rms_norm(total, total.shape[-1:], norm.weight.float(), norm.variance_epsilon)
    out, new_residual = (unfused(x), None) if residual is None else unfused(x, residual)
    _expect(out, want, "RMSNorm")
    if prequantized is None:
        out = _opaque(out)
    else:
        prequantized.put(out, Operand(out.clone(), None))
    return out if residual is None else (out, new_residual)


class _Snapshot(PrequantizedInput):
    """The real experts would use the norm's quantized copy, and so miss an edit made in place."""

    def put(self, x: Tensor, operand: Operand) -> None:
        super().put(x, operand)
        self._edits = x._version  # torch counts in-place operations, but custom kernels do not

    def take(self, x: Tensor) -> None:
        copy = super().take(x)
        if copy is not None and (x._version != self._edits or not torch.equal(copy.values, x)):
            raise ValueError("the norm's output is edited in place before the experts read it")
