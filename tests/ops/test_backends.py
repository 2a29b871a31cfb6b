"""The backends that need larger or rounder shapes than the other files use, and the self-check.

In Triton's interpreter our own kernels run, and torch stands in for DeepGEMM and CUTLASS.
"""

import pytest
import torch

from mxfp8_kernels import fused_moe, grouped_gemm, linear, pack, quantize
from mxfp8_kernels.backends import deep_gemm
from mxfp8_kernels.backends.base import KINDS
from mxfp8_kernels.backends.registry import BACKENDS, Plan
from mxfp8_kernels.core import device
from mxfp8_kernels.core.operands import Experts, Norm
from mxfp8_kernels.cuda.cutlass import block_scaled, collective
from mxfp8_kernels.formats import COMPUTE_MODES
from mxfp8_kernels.host import self_check
from mxfp8_kernels.ops.moe import moe_forward
from support import stand_ins
from support.numerics import (
    activations,
    decode,
    grouped_matmul,
    mixture,
    operand,
    randn,
    routes,
    tolerance,
    weights,
    worst_row_error,
)
from support.targets import DEVICE, INTERPRETED, ON_GPU

BLACKWELLS = ("triton-mx", "cutlass-mx", "deep_gemm")
NAMES = ("triton-a16", *BLACKWELLS, "cuda-a16", *(() if ON_GPU else ("reference",)))
PLANS = [
    Plan(compute, name)
    for compute in COMPUTE_MODES
    for name in NAMES
    if BACKENDS[name].why_not(device.describe(DEVICE), compute, None) is None
]
if INTERPRETED:
    PLANS = [Plan("weight-only", "triton-a16"), Plan("folded", "deep_gemm")]
    PLANS += [Plan("exact", name) for name in BLACKWELLS]


@pytest.fixture(params=PLANS, ids="/".join)
def plan(request, monkeypatch):
    if INTERPRETED:
        monkeypatch.setitem(deep_gemm._COMPUTE, 89, request.param.compute)
        monkeypatch.setattr(deep_gemm, "library", stand_ins.DeepGemm)
        monkeypatch.setitem(collective.FAMILIES, 89, 120)
        monkeypatch.setattr(block_scaled, "load", lambda *_: None)
        monkeypatch.setattr(collective, "grouped_gemm", stand_ins.cutlass_grouped_gemm)
    return request.param


@pytest.mark.parametrize(
    ("m", "n", "k"), [(5, 144, 1024), *[(m, 2560, 9728) for m in (1, 100, 3001)] * ON_GPU]
)
def test_dense(plan, dtype, m, n, k):
    q, x = quantize(weights(n, k, device=DEVICE)), activations(m, k, dtype, device=DEVICE)
    packed, bias = pack(q, *plan), randn(n, dtype=dtype, device=DEVICE)
    y = linear(x, packed, bias)
    assert y.dtype == dtype
    assert worst_row_error(y, operand(x, plan.compute) @ decode(q).T + bias) <= tolerance(k)
    assert torch.equal(y, linear(x, packed, bias))


@pytest.mark.parametrize("counts", [[0, 1, 130, 3], *[[0, 1, 257, 2049, 0, 3, 128, 129]] * ON_GPU])
def test_grouped(plan, dtype, counts):
    q, rows = quantize(weights(len(counts), 128, 256, device=DEVICE)), sum(counts)
    x, bias = activations(rows + 2, 256, dtype, device=DEVICE), randn(len(counts), 128).to(DEVICE)
    sizes = torch.tensor(counts, device=DEVICE)
    y = grouped_gemm(x, pack(q, *plan), sizes, bias)
    want = grouped_matmul(operand(x[:rows], plan.compute), decode(q), counts)
    assert worst_row_error(y[:rows], want + bias.repeat_interleave(sizes, 0)) <= tolerance(256)
    assert (y[rows:] == 0).all()


def test_a_moe_with_skipped_pairs(plan, dtype):
    stacks = [quantize(weights(2, n, 128, seed=n, device=DEVICE)) for n in (256, 128)]
    packed, compute = [pack(q, *plan) for q in stacks], plan.compute
    for tokens in (1, 9):
        x, (shares, ids) = randn(tokens, 128, dtype=dtype).to(DEVICE), routes(tokens, 2, 2)
        ids[0, 1] = -1
        choices = shares.to(DEVICE), ids.to(DEVICE)
        want = mixture(x, *map(decode, stacks), *choices, rounded=lambda v: operand(v, compute))
        assert worst_row_error(fused_moe(x, *packed, *choices), want) <= 0.08
    if compute == "folded":  # a fused norm's operand has one scale per row
        out = torch.empty_like(x)
        ready = BACKENDS[plan.backend].quantizer.normalized(
            x, Norm(torch.ones_like(x[0]), 1e-6, None, out)
        )
        want = mixture(out, *map(decode, stacks), *choices, rounded=lambda v: operand(v, compute))
        assert worst_row_error(moe_forward(out, Experts(*packed), *choices, ready), want) <= 0.08


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "dtype", [pytest.param(torch.bfloat16, marks=[pytest.mark.slow] * INTERPRETED)], ids=str
)
def test_the_self_check_passes(plan, kind, dtype):
    self_check.check(DEVICE, plan, kind, dtype)


@pytest.mark.skipif(INTERPRETED, reason="nothing here depends on the kernels")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("failure", ["a scale", "NaN"])
def test_the_self_check_notices(plan, monkeypatch, kind, failure):
    def damaged(q, *plan):
        packed = pack(q, *plan)
        if failure == "NaN":
            packed.data.view(torch.uint8).fill_(0x7F)
        else:
            packed.scales.view(-1)[:] = packed.scales.view(-1).roll(1)
        return packed

    monkeypatch.setattr(self_check, "pack", damaged)
    with pytest.raises(self_check.WrongResult, match=r"of \d+ rows is off by"):
        self_check.check(DEVICE, plan, kind, torch.bfloat16)
