"""Tests fusions on model code that the project does not know, against the unfused model.

The fused kernels round differently from the unfused ones, which would hide a small error. So the
simulation passes the same objects between the layers as real fusion does, but computes with the
unfused kernels. The model's output then has to be the same bit for bit.
"""

import sys
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from mxfp8_kernels import linear
from mxfp8_kernels.host import reference
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.fusion.families import Family, Fusion, part
from mxfp8_plugin.integration.fusion.models import Fuser, Reader
from mxfp8_plugin.integration.fusion.operators import NormForm
from mxfp8_plugin.integration.fusion.router import router_of
from mxfp8_plugin.integration.layers.moe import Mxfp8MoEMethod
from mxfp8_plugin.runtime.fused import (
    FusedLinear,
    GatedActivation,
    Handoff,
    Projected,
    QueriesAndRest,
    SharedInput,
)
from mxfp8_plugin.runtime.fused_moe import MoeInput, Precomputed
from mxfp8_plugin.runtime.state import state_of

_TOKENS = 8
_ROUNDING = 0.01  # more than two roundings to bf16, relative to a tensor's norm


def failures(model: Any, family: Family) -> dict[Fusion, str]:
    """The fusions that change the model's result or cannot be checked, each with the reason."""
    # A branch that this short run does not take, as for far positions, would be lost unnoticed.
    has_rope = family.attention is not None and Fusion.ROPE not in family.breaks
    replaced = {Fusion.ROPE: "it would replace attention's code"} if has_rope else {}
    run, fusions = partial(_run, model, family), [f for f in Fusion if f is not Fusion.ROPE]
    try:
        unfused = run(None)
    except Exception as error:  # the code is unknown, and may need more than `_batch` gives it
        return dict.fromkeys(Fusion, f"the model cannot be run alone: {_describe(error)}")
    if _failure(run, fusions, unfused) is None:
        return replaced
    found = {fusion: why for fusion in fusions if (why := _failure(run, [fusion], unfused))}
    others = [fusion for fusion in fusions if fusion not in found]
    if together := _failure(run, others, unfused):
        return dict.fromkeys(Fusion, together)
    return replaced | found


def _failure(
    run: Callable[..., Tensor], fusions: Collection[Fusion], unfused: Tensor
) -> str | None:
    try:
        return None if torch.equal(run(fusions), unfused) else "the output changes"
    except Exception as error:  # as when the code takes a Handoff for a tensor
        return _describe(error)


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _run(model: Any, family: Family, fusions: Collection[Fusion] | None) -> Tensor:
    """The final hidden states of a prefill step and a decode step."""
    tokens = torch.arange(_TOKENS, device=state_of(model).torch_device)
    with ExitStack() as undo, torch.no_grad():
        simulation = _Simulation(family, fusions or (), undo)
        simulation.replace_attention(model)
        if fusions is not None:
            simulation.fuse(model)
        batches = [_batch("EXTEND", tokens, 1), _batch("DECODE", tokens, _TOKENS)]
        decoder = part(model, family.decoder)
        return torch.stack([decoder(tokens, tokens, batch) for batch in batches])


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
    def __init__(self, family: Family, fusions: Collection[Fusion], undo: ExitStack) -> None:
        super().__init__(family, fusions)
        self._undo = undo

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._undo.enter_context(patch.object(owner, name, value))

    def new_linear(self, layer: Any, activation: Any) -> FusedLinear:
        return _Linear(layer, activation)

    def new_shared_input(self, first: FusedLinear) -> SharedInput:
        return SharedInput(first, _Snapshot())

    def new_moe_input(self, method: Mxfp8MoEMethod) -> MoeInput:
        fused = super().new_moe_input(method)
        fused.operand, fused.logits, fused.choices = _Snapshot(), _Snapshot(), _Snapshot()
        return fused

    def fuse_norm(self, norm: Any, form: NormForm, reader: Reader) -> None:
        self.wrap(norm, "forward", _norm, norm, form, reader)

    def fuse_router(self, block: Any, fused: MoeInput) -> None:
        form = self._family.gate
        router = router_of(block, form)()

        def checked_gate(gate: Any, given: Tensor, *args: Any, **more: Any) -> Any:
            fused.logits.take(x := fused.original_of(given))
            result = gate(given, *args, **more)
            logits = result[0] if form.returns_pair else result
            _expect(logits, x.float() @ router.weight.float().T, "the gate")
            fused.choices.put(logits, None)
            return result

        def checked_top_k(
            choose: Any, hidden_states: Tensor, router_logits: Tensor, **more: Any
        ) -> Any:
            fused.choices.take(router_logits)
            if router.top_k is not None:
                logits = _distinct_logits(router_logits)
                got = choose(hidden_states, logits.clone(), **more)
                count = len(router.weight) + router.top_k.shared_experts
                want = _by_expert(*reference.top_experts(logits, router.top_k), count)
                _expect(_by_expert(got.topk_weights, got.topk_ids, count), want, "the top-k")
            return choose(hidden_states, router_logits, **more)

        self.wrap(block, form.call, checked_gate)
        self.wrap(block, "topk.forward", checked_top_k)

    def replace_attention(self, model: Any) -> None:
        """There is no KV cache yet, so nothing may read it or store into it."""
        for module in model.modules():
            if isinstance(module, compat.get("attention")):
                self.set(module, "forward", _attend)
        for code in {sys.modules[type(module).__module__] for module in model.modules()}:
            if "enable_fused_set_kv_buffer" in vars(code):
                self.set(code, "enable_fused_set_kv_buffer", lambda _: False)


def _attend(q: Tensor, k: Tensor, v: Tensor, *args: Any, idx_q: Any = None, **more: Any) -> Any:
    """Stands in for attention with a cheap function that depends on its inputs."""
    q, k, v = (tensor.flatten(1) for tensor in (q, k, v))
    out = q + (k + v).repeat(1, q.shape[1] // k.shape[1])
    if idx_q is None:
        return out
    index = idx_q.flatten(1)  # MiniMax-M3's indexer has a result of its own
    return index, out * index.mean(1, keepdim=True).cos()


def _expect(got: Tensor, want: Tensor, what: str) -> None:
    """The fused kernels compute `want`, so SGLang's layer must do so too."""
    floor = torch.finfo(got.dtype).tiny * got.numel() ** 0.5  # dummy weights underflow float16
    if (got.float() - want).norm() > _ROUNDING * want.norm() + floor:
        raise ValueError(f"SGLang's layer does not compute {what}")


def _distinct_logits(like: Tensor) -> Tensor:
    """Random logits, because a model's own may be tied. They are float32, so that these are not."""
    values = torch.randn(like.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return values.to(like.device)


def _by_expert(weights: Tensor, ids: Tensor, experts: int) -> Tensor:
    """Each token's weight for every expert."""
    return weights.new_zeros((len(ids), experts)).scatter_add_(1, ids.long(), weights)


class _Linear(FusedLinear):
    def __init__(self, layer: Any, activation: Any) -> None:
        super().__init__(layer, layer.quant_method.weights[0].packed)
        self._models_activation = activation

    def __call__(self, x: Tensor | Handoff, bias: Tensor | None) -> Any:
        if isinstance(x, Projected):
            return x.result_for(self, bias)
        values: Any = x.values if isinstance(x, GatedActivation) else x
        if self.prequantized is not None:
            self.prequantized.take(values)
        y = linear(values, self.storage(), bias)
        if self.activation:
            want = reference.activate(y.float(), self.activation)
            _expect(out := self._models_activation(y), want, "the activation")
            return GatedActivation(out)
        if self.queries:
            return QueriesAndRest(y[:, : self.queries].clone(), y[:, self.queries :].clone())
        return y


def _norm(
    norm: Any,
    form: NormForm,
    reader: Reader,
    unfused: Any,
    x: Tensor,
    residual: Tensor | None = None,
    addition: Any = None,
    **others: Any,
) -> Any:
    if addition is not None or others:  # `FusedNorm` also leaves such calls unfused
        return unfused(x, residual, *(() if addition is None else (addition,)), **others)
    total = x.float() + (0 if residual is None else residual.float())
    want = F.rms_norm(total, total.shape[-1:], norm.weight.float() + form.offset, form.epsilon)
    # With few tokens, the fused norm leaves the old residual as it is.
    out, new_residual = (unfused(x), None) if residual is None else unfused(x, residual.clone())
    _expect(out, want, "RMSNorm")
    if isinstance(reader, MoeInput):
        reader.operand.put(out, None)
        reader.logits.put(out, None)
    elif isinstance(reader, SharedInput):
        reader.operand.put(out, None)
    else:
        out = Projected(out, reader, reader(out, reader.bias()))
    return out if residual is None else (out, new_residual)


class _Snapshot(Precomputed[Any]):
    """The real layer would use what was computed earlier, and so miss an edit made in place."""

    def put(self, x: Tensor, result: None) -> None:
        super().put(x, x.clone())
        self._edits = x._version  # torch counts in-place operations, but custom kernels do not

    def take(self, x: Tensor) -> None:
        copy = super().take(x)
        if copy is not None and (x._version != self._edits or not torch.equal(copy, x)):
            raise ValueError("a layer's input is edited in place before the layer reads it")
