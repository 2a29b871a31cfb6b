"""Hopper's kernels for a few tokens in plain torch, so that their use can be tested on a CPU."""

from collections import Counter

import torch

from mxfp8_kernels import reference
from mxfp8_kernels.backends.reference import REFERENCE
from mxfp8_kernels.host import Gemv, Routed


def _normalized(x, norm):
    norm = norm._replace(residual=None if norm.residual is None else norm.residual.clone())
    return reference.rms_norm(x, norm), norm.residual


class PlainGemv(Gemv):
    """It takes any number of tokens, and leaves experts to the grouped GEMM."""

    def __init__(self):
        self.calls = Counter()

    def install(self, monkeypatch):
        for part in (REFERENCE.dense, REFERENCE.grouped):
            monkeypatch.setattr(part, "gemv", self)
        return self

    def takes_linear(self, x, weight, norm=None):
        return True

    def linear(self, x, weight, bias, norm=None, activation=None):
        self.calls.update(norm=norm is not None, gated=activation is not None)
        x, residual = (x, None) if norm is None else _normalized(x, norm)
        operand = REFERENCE.quantizer.operand(x, weight.compute)
        y = REFERENCE.dense.gemm(operand, weight, bias, torch.float32)
        return (reference.activate(y, activation) if activation else y).to(x.dtype), residual

    def takes_experts(self, x, experts, weights):
        return False

    def experts(self, x, experts, weights, ids):
        raise NotImplementedError

    def takes_router(self, x, norm, router):
        return True

    def router(self, x, norm, router, quantizes):
        self.calls.update(router=1, top_k=router.top_k is not None)
        x, residual = _normalized(x, norm)
        logits = x.float() @ router.weight.float().T
        logits = logits if router.float_logits else logits.to(x.dtype)
        operand = REFERENCE.quantizer.operand(x, "folded") if quantizes else None
        choices = router.top_k and reference.top_experts(logits, router.top_k)
        return Routed(x, residual, operand, logits, choices)
