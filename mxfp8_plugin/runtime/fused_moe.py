"""The norm before an MoE layer, which also quantizes the experts' input and may route it.

The norm returns an ordinary tensor. What else it has computed waits here until the model calls its
gate, its top-k and its experts with that tensor.
"""

from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mxfp8_kernels import PackedTensor
from mxfp8_kernels.host import BACKENDS, Norm, Operand, Router, current_stream

T = TypeVar("T")


class Precomputed(Generic[T]):
    """Holds what was computed from a tensor, until the layer that would compute it asks."""

    def __init__(self) -> None:
        self._held: tuple[Tensor, T] | None = None
        self._stream: int | None = None

    def put(self, x: Tensor, result: T | None) -> None:
        self._held = None if result is None else (x, result)
        self._stream = current_stream(x.get_device()) if x.is_cuda else None

    def take(self, x: Tensor) -> T | None:
        """The result, once, if x has the address and shape of the tensor that was put."""
        held, self._held = self._held, None
        if held is None or x.data_ptr() != held[0].data_ptr() or x.shape != held[0].shape:
            return None
        # Some models run their routed experts on a second stream. The allocator must know that, or
        # it would give the result's memory to the first stream as soon as their kernels are queued.
        if x.is_cuda and current_stream(x.get_device()) != self._stream:
            for part in filter(torch.is_tensor, tree_leaves(held[1])):
                part.record_stream(torch.cuda.current_stream())
        return held[1]


class MoeInput:
    def __init__(self, experts: PackedTensor) -> None:
        backend = BACKENDS[experts.backend]
        self._quantizer, self.gemv = backend.quantizer, backend.grouped.gemv
        self.quantizes = experts.compute == "folded"
        self.router: Callable[[], Router] | None = None  # set if the router is fused too
        self.operand: Precomputed[Operand] = Precomputed()
        self.logits: Precomputed[Tensor] = Precomputed()
        self.choices: Precomputed[tuple[Tensor, Tensor]] = Precomputed()  # from the logits
        self.block_input: Tensor | None = None  # set while a block runs whose gate reads a copy

    def original_of(self, gate_input: Tensor) -> Tensor:
        return gate_input if self.block_input is None else self.block_input

    def normalize(self, x: Tensor, norm: Norm) -> tuple[Tensor, Tensor | None] | None:
        """A `Normalize`."""
        router = self.router and self.router()
        if router and self.gemv and self.gemv.takes_router(x, norm, router):
            routed = self.gemv.router(x, norm, router, self.quantizes)
            self.operand.put(routed.normalized, routed.operand)
            self.logits.put(routed.normalized, routed.logits)
            self.choices.put(routed.logits, routed.choices)
            return routed.normalized, routed.residual
        if not self.quantizes:
            return None
        out = torch.empty_like(x)
        self.operand.put(out, self._quantizer.normalized(x, norm._replace(out=out)))
        return out, norm.residual
