"""One quantized GEMM of a trainer, with straight-through gradients to its master weight."""

import logging
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.distributed.tensor import DTensor
from torch.nn.utils.parametrize import is_parametrized

from mxfp8_kernels import FoldedTensor, MXTensor
from mxfp8_kernels.host import folding, never_compiled, training
from mxfp8_plugin.trainer.rounding import quantized_shards, rounded_input, rounded_weight
from mxfp8_plugin.trainer.selection import Matrix
from mxfp8_plugin.weights.live import check_quantizable

logger = logging.getLogger(__name__)


class WeightCache:
    """Rounded weights by name and form, each with its master weight and that one's version."""

    def __init__(self) -> None:
        self.enabled = False
        self.entries: dict[tuple[str, torch.dtype, bool], tuple[Tensor, int, Any]] = {}

    def clear(self, *_: object) -> None:
        """Takes any arguments, so that it can be a hook."""
        self.entries.clear()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return WeightCache, ()  # nothing would empty the cache of a copied model


@dataclass
class ServedWeight:
    """The matrices that the server holds as one weight, and so computes in one mode."""

    matrices: list[Matrix]
    shards: int
    requested: str
    _compute: str | None = field(default=None, init=False)

    @property
    def compute(self) -> str:
        """The mode, which is fixed at the first forward pass as the server's is at its first load.

        Before that pass, the model may not have its values yet.
        """
        if self._compute is None:
            self._compute = self._choose() if self.requested == "folded" else self.requested
        return self._compute

    @never_compiled
    @torch.no_grad()
    def _choose(self) -> str:
        for matrix in self.matrices:
            if (loss := self._folding_loss(matrix)) > folding.MAX_LOSS:
                logger.warning("%s runs in exact mode: %s", matrix.name, folding.describe(loss))
                return "exact"
        return "folded"

    def _folding_loss(self, matrix: Matrix) -> float:
        weight = getattr(matrix.module, matrix.attribute)
        if weight.is_meta:
            raise ValueError(f"{matrix.name} is offloaded or unloaded, so folded mode cannot run")
        if isinstance(weight, DTensor):  # FSDP2 has gathered only the module that is running
            weight = weight.full_tensor()
        check_quantizable(matrix.name, weight)
        q = quantized_shards(weight.mT if matrix.is_transposed else weight, self.shards)
        errors = folding.row_errors(MXTensor(q.data.flatten(0, -2), q.scales.flatten(0, -2)))
        # The server measures each rank's part of each expert's gate and up projection by itself.
        rows = matrix.shape[0] // (2 if matrix.name.endswith("gate_up_proj") else 1)
        return folding.loss(errors.view(-1, rows, self.shards, 2).transpose(1, 2))


@dataclass
class Projection:
    matrix: Matrix
    served: ServedWeight
    cache: WeightCache

    def multiply(self, x: Tensor, bias: Tensor | None, ends: Tensor | None = None) -> Tensor:
        """x [M, K] times the weight's transpose, both rounded as the server rounds them.

        For a stack, x is sorted by expert, `ends` has the end of each expert's rows, and `bias` has
        a row for each of x's.
        """
        master = getattr(self.matrix.module, self.matrix.attribute)
        if isinstance(master, DTensor):
            raise ValueError(
                f"{self.matrix.name} is still sharded in the forward pass. fake_quantize works "
                "under FSDP2, but not under the trainer's own tensor parallelism"
            )
        if is_parametrized(self.matrix.module):  # PEFT adds these during each pass
            raise ValueError(
                f"{self.matrix.name} is parametrized, as by LoRA on experts, which fake_quantize "
                "would round with the weight. Name it in `ignore` and in MXFP8_IGNORE"
            )
        x, compute = autocast(x), self.served.compute
        bias = None if bias is None else bias.to(x.dtype)
        # torch.compile can trace neither the cache nor a grouped GEMM of another type.
        is_traceable = not self.cache.enabled and (ends is None or x.dtype == torch.bfloat16)
        gemm = _Gemm.apply if is_traceable else _eager_gemm
        y: Tensor = gemm(x, master, bias, ends, self, compute)
        return y

    def is_cached(self, master: Tensor) -> bool:
        return self.cache.enabled and isinstance(master, nn.Parameter)

    def weight(self, master: Tensor, dtype: torch.dtype, in_fp8: bool = False) -> Any:
        """`round_weight`, from the cache if that is in use."""
        if not self.is_cached(master):
            return self.round_weight(master, dtype, in_fp8)
        key, now = (
            (self.matrix.name, dtype, in_fp8),
            0 if master.is_inference() else master._version,
        )
        source, version, rounded = self.cache.entries.get(key, (None, 0, None))
        if source is not master or version != now:
            rounded = self.round_weight(master, dtype, in_fp8)
            self.cache.entries[key] = master, now, rounded
        return rounded

    def round_weight(
        self, master: Tensor, dtype: torch.dtype, in_fp8: bool = False
    ) -> Tensor | FoldedTensor:
        """Rounds the weight as a layer of type `dtype` reads it, which under autocast is a cast.

        One in 16 of a bf16 checkpoint's weights is a tie in E4M3. Rounded from float32, all of
        those would follow the smallest update by a whole step.
        """
        weight = (master.mT if self.matrix.is_transposed else master).detach().to(dtype)
        if in_fp8:
            return training.folded_weight(weight)
        return rounded_weight(weight, self.served.compute, self.served.shards, dtype)


def autocast(x: Tensor) -> Tensor:
    """x in the type in which a linear layer would multiply it."""
    kind = x.device.type
    return x.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else x


def _matmul(a: Tensor, b: Tensor, ends: Tensor | None) -> Tensor:
    return a @ b if ends is None else F.grouped_mm(a, b, offs=ends)


class _Gemm(torch.autograd.Function):
    """Saves the unrounded operands for the backward pass, and rounds them again there.

    Saving the rounded weight would keep a whole copy of the model on each of FSDP's ranks, and
    saving the rounded input would keep one copy for each layer that reads it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        master: Tensor,
        bias: Tensor | None,
        ends: Tensor | None,
        projection: Projection,
        compute: str,
    ) -> Tensor:
        ctx.save_for_backward(x, master, ends)
        ctx.projection, ctx.compute, shards = projection, compute, projection.served.shards
        keeps = projection.is_cached(master) and x.requires_grad
        ctx.cached = projection.weight(master, x.dtype) if keeps else None
        dense_bias = bias if ends is None else None
        if compute == "folded" and shards == 1 and training.has_folded_gemm(x):
            folded = projection.weight(master, x.dtype, in_fp8=True)
            y = training.folded_gemm(x, folded, dense_bias, ends)
        else:
            x, weight = rounded_input(x, compute, shards), projection.weight(master, x.dtype)
            y = F.linear(x, weight, bias) if ends is None else _matmul(x, weight.mT, ends)
        return y if bias is None or ends is None else y.add_(bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, master, ends), projection, grad = ctx.saved_tensors, ctx.projection, grad.contiguous()
        # The graph may outlive this pass, and must not keep the cache's memory.
        weight, ctx.cached = ctx.cached, None
        x_grad = master_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            weight = projection.round_weight(master, x.dtype) if weight is None else weight
            x_grad = _matmul(grad, weight, ends)
        if ctx.needs_input_grad[1]:
            x = rounded_input(x, ctx.compute, projection.served.shards)
            left, right = (x, grad) if projection.matrix.is_transposed else (grad, x)
            master_grad = _matmul(left.mT, right, ends)
        if ctx.needs_input_grad[2]:
            bias_grad = grad.sum(0) if ends is None else grad
        return x_grad, master_grad, bias_grad, None, None, None


@never_compiled
def _eager_gemm(*arguments: Any) -> Any:
    return _Gemm.apply(*arguments)
