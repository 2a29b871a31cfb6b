"""Runs a backend on small problems, and compares its results with plain torch's on the CPU."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mxfp8_kernels import reference
from mxfp8_kernels.backends.base import MoeKernel
from mxfp8_kernels.backends.reference import REFERENCE
from mxfp8_kernels.backends.registry import BACKENDS, Plan
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.operands import SWIGLU, Activation, Experts, KvSlots, Norm, Rotary
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.formats import MXTensor
from mxfp8_kernels.ops.linear import grouped_gemm, linear
from mxfp8_kernels.ops.moe import fused_moe, moe_forward
from mxfp8_kernels.ops.packing import pack, pack_for
from mxfp8_kernels.ops.quantization import quantize
from mxfp8_kernels.ops.rotary import rotate

_GEMM_TOLERANCE = 5e-3
# For results that are quantized between two steps, where a last-bit difference can flip a rounding
# to E4M3. A misplaced scale or row gives an error of about 1.
_CHAINED_TOLERANCE = 0.08
_CPU = torch.device("cpu")


class WrongResult(ValueError):
    pass


class _Case(NamedTuple):
    name: str
    tolerance: float
    got: Tensor
    want: Tensor


def has_been_run(device: Device, backend: str) -> bool:
    """Whether the project has tested these kernels on that architecture."""
    return BACKENDS[backend].tested(device)


class _Problems:
    """Test problems, with row counts that between them select every tile height."""

    def __init__(self, where: torch.device, plan: Plan, dtype: torch.dtype) -> None:
        self._where, self._plan, self._dtype = where, plan, dtype
        self._generator = torch.Generator(_CPU).manual_seed(0)

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device=_CPU)

    def _uneven(self, *shape: int) -> Tensor:
        """Random values whose blocks differ in magnitude, so that a misplaced scale shows."""
        sizes = self._normal(*shape[:-1], shape[-1] // 32).exp2().repeat_interleave(32, -1)
        return (self._normal(*shape) * sizes / 8).to(self._dtype)

    def _moved(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor.to(self._where) for tensor in tensors]

    def _weight(self, *shape: int) -> tuple[PackedTensor, Tensor]:
        w = self._uneven(*shape)
        packed = pack(quantize(w.to(self._where)), *self._plan)
        return packed, reference.quantize(w).dequantize(torch.float64).mT

    def _rounded(self, x: Tensor) -> Tensor:
        return reference.round_activations(x, self._plan.compute, self._dtype).double()

    def dense(self) -> Iterator[_Case]:
        (packed, w), bias = self._weight(384, 1024), self._uneven(384)
        for rows in (1, 24, 50, 200, 1100):
            x = self._uneven(rows, 1024)
            got = linear(x.to(self._where), packed, bias.to(self._where))
            yield _Case(f"linear of {rows} rows", _GEMM_TOLERANCE, got, self._rounded(x) @ w + bias)
        if self._plan.compute == "folded":
            backend, x, gain = BACKENDS[packed.backend], self._uneven(24, 1024), self._uneven(1024)
            normalized = backend.quantizer.normalized
            operand = normalized(x.to(self._where), Norm(gain.to(self._where), 1e-6))
            want = self._rounded(F.rms_norm(x.double(), [1024], gain.double(), 1e-6)) @ w
            got = backend.dense.gemm(operand, packed, None, self._dtype)
            yield _Case("the fused norm", _CHAINED_TOLERANCE, got, want)
        if self._plan.compute != "exact":  # which is never fused
            yield self._rotary()

    def _rotary(self) -> _Case:
        """Three tokens with four query heads, two key heads, and norms."""
        inputs = [self._uneven(3, 1024), self._normal(9, 128), *self._uneven(2, 128)]
        inputs.append(torch.tensor([5, 1, 8], device=_CPU))

        def run(qkv: Tensor, table: Tensor, q_gain: Tensor, k_gain: Tensor, at: Tensor) -> Tensor:
            cache = KvSlots(qkv.new_zeros(9, 256), qkv.new_zeros(9, 256), at)
            parts = rotate(qkv, at, Rotary(4, 2, table, (q_gain, k_gain), 1e-6), cache)
            return torch.cat([*parts, cache.keys[at], cache.values[at]], 1)

        want = run(*inputs).double()
        return _Case("the fused RoPE", _GEMM_TOLERANCE, run(*self._moved(*inputs)), want)

    def experts(self) -> Iterator[_Case]:
        (first, w13), (second, w2) = self._weight(8, 256, 256), self._weight(8, 256, 128)
        for times in (1, 4, 9, 60):
            counts = times * torch.tensor([0, 1, 17, 0, 3, 5, 2, 1], device=_CPU)
            x, bias = self._uneven(29 * times, 256), self._uneven(8, 256)
            got = grouped_gemm(x.to(self._where), first, *self._moved(counts, bias))
            parts = enumerate(self._rounded(x).split(counts.tolist()))
            want = torch.cat([part @ w13[expert] + bias[expert] for expert, part in parts])
            yield _Case(f"grouped_gemm of {len(x)} rows", _GEMM_TOLERANCE, got, want)
        for tokens in (1, 40):
            x, (shares, ids) = self._uneven(tokens, 256), self._normal(tokens, 8).softmax(1).topk(2)
            got = fused_moe(x.to(self._where), first, second, *self._moved(shares, ids))
            gate, up = (self._rounded(x) @ w13).chunk(2, -1)
            results = self._rounded(F.silu(gate) * up) @ w2
            chosen = results[ids, torch.arange(tokens, device=_CPU)[:, None]]
            want = (chosen * shares[..., None]).sum(1)
            yield _Case(f"fused_moe of {tokens} tokens", _CHAINED_TOLERANCE, got, want)

    def whole_layer(self, kernel: MoeKernel, activation: Activation) -> Iterator[_Case]:
        """Six experts, a routed scaling factor, and an id of -1 as under expert parallelism."""
        compute, name = self._plan
        shapes = (6, 512 if activation.gated else 256, 512), (6, 512, 256)
        w13, w2 = (reference.quantize(self._uneven(*shape)) for shape in shapes)

        def experts(where: torch.device, first: str, second: str) -> Experts:
            packed = [
                pack_for(MXTensor(q.data.to(where), q.scales.to(where)), Plan(compute, backend))
                for q, backend in ((w13, first), (w2, second))
            ]
            return Experts(packed[0], packed[1], activation, 2.5)

        tried = experts(self._where, kernel.backend_of_w13(activation, name), name)
        plain = experts(_CPU, REFERENCE.name, REFERENCE.name)
        for tokens in (1, 12, 40, 600):
            x, (shares, ids) = self._uneven(tokens, 512), self._normal(tokens, 7).softmax(1).topk(3)
            moved = self._moved(x, shares, ids - 1)
            got = moe_forward(moved[0], tried, moved[1], moved[2])
            want = moe_forward(x, plain, shares, ids - 1).double()
            yield _Case(f"a MoE layer of {tokens} tokens", _CHAINED_TOLERANCE, got, want)


def check(
    where: torch.device, plan: Plan, kind: str, dtype: torch.dtype, activation: Activation = SWIGLU
) -> None:
    """Check one kind of layer. Raises WrongResult, or the error of a failed build or launch.

    `activation` matters only to a backend that computes it inside a `MoeKernel`.
    """
    problems, kernel = _Problems(where, plan, dtype), BACKENDS[plan.backend].moe
    experts = problems.experts() if kernel is None else problems.whole_layer(kernel, activation)
    for name, tolerance, got, want in problems.dense() if kind == "dense" else experts:
        error = float(((got.cpu() - want).norm(dim=1) / want.norm(dim=1)).max())
        if not error <= tolerance:
            raise WrongResult(f"{name} is off by {error:.2g}, where {tolerance} is allowed")
