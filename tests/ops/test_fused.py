"""Kernels that also quantize their output, against the unfused steps in float64."""

import pytest
import torch
import torch.nn.functional as F

from mxfp8_kernels import fold, fused_moe, linear, pack, per_token_group_quant, quantize, reference
from mxfp8_kernels.backends.registry import BACKENDS
from mxfp8_kernels.core.operands import SWIGLU, Experts, Norm
from mxfp8_kernels.ops.moe import moe_forward
from support.formulas import EPILOGUES, FORMULAS
from support.numerics import activations, decode, operand, randn, routes, weights
from support.targets import DEVICE, INTERPRETED, ON_GPU, PLANS

ROUNDING = {torch.bfloat16: 2.0**-8, torch.float16: 2.0**-11}


@pytest.fixture(params=[name for compute, name in PLANS if compute == "folded"])
def backend(request):
    return request.param


def values_of(quantized):
    values = quantized.values.double()
    return values if quantized.scales is None else values * quantized.scales.double()[:, None]


@pytest.mark.parametrize(("has_residual", "offset"), [(False, 0.0), (True, 0.0), (True, 1.0)])
@pytest.mark.parametrize(
    ("rows", "k"), [(3, 96), (2, 2560), *([(300, 2560), (5, 16384), (257, 7168)] * ON_GPU)]
)
def test_norm(backend, dtype, rows, k, has_residual, offset):
    x, residual = (activations(rows, k, dtype, seed, DEVICE) for seed in (0, 1))
    x[0] *= 1e-3  # where epsilon matters
    gain = (1 + randn(k, seed=2, device=DEVICE) / 2).to(dtype)
    total = x.double() + residual.double() * has_residual
    out = torch.empty(x.shape, dtype=dtype, device=DEVICE)
    spare = residual.clone() if has_residual else None
    got = BACKENDS[backend].quantizer.normalized(
        x, Norm(gain, 1e-5, residual if has_residual else None, out, offset)
    )
    want = F.rms_norm(total, [k], gain.double() + offset, 1e-5)
    torch.testing.assert_close(out.double(), want, rtol=2.01 * ROUNDING[dtype], atol=1e-7)
    if has_residual:
        torch.testing.assert_close(residual.double(), total, rtol=2 * ROUNDING[dtype], atol=1e-7)
    assert torch.equal(values_of(got), operand(out, "folded"))
    without_out = BACKENDS[backend].quantizer.normalized(x, Norm(gain, 1e-5, spare, None, offset))
    assert torch.equal(values_of(without_out), values_of(got))


@pytest.mark.skipif(INTERPRETED, reason="the interpreter's NaN arithmetic warns and differs")
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_spoils_its_row_alone(backend, bad):
    x = activations(3, 256, torch.bfloat16, device=DEVICE)
    x[1, 7] = bad
    got = values_of(BACKENDS[backend].quantizer.normalized(x, Norm(torch.ones_like(x[0]), 1e-6)))
    assert got.isnan().all(1).tolist() == [False, True, False]


@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize(
    ("m", "inner", "k", "activation"),
    [
        *((3, 96, 64, activation) for activation in EPILOGUES),
        (20, 32, 256, SWIGLU),
        *([(m, 9728, 2560, SWIGLU) for m in (1, 32, 300, 1100)] * ON_GPU),
    ],
)
def test_gemm_gated(backend, dtype, m, inner, k, activation, has_bias):
    q = quantize(weights(2 * inner, k, device=DEVICE))
    packed, x = pack(q, "folded", backend), activations(m, k, dtype, device=DEVICE)
    bias = randn(2 * inner, dtype=dtype, device=DEVICE) if has_bias else None
    quantizer, dense = BACKENDS[backend].quantizer, BACKENDS[backend].dense
    got = values_of(
        dense.gemm_gated(quantizer.operand(x, "folded"), packed, bias, dtype, activation)
    )
    want = FORMULAS[activation](operand(x, "folded") @ decode(q).T + (bias if has_bias else 0))
    # Apart from rounding to E4M3, which is at most 1/16, the GEMM tolerance holds.
    beyond_rounding = ((got - want).abs() - want.abs() / 16).clamp(min=0)
    assert (beyond_rounding.norm(dim=1) / want.norm(dim=1)).max() < 5e-3
    ideal = (reference.quantize_rows(want.float()).dequantize() - want).norm() / want.norm()
    assert (got - want).norm() / want.norm() < 1.1 * ideal


def test_experts_take_a_norms_operand(backend, dtype):
    shapes = [(4, 128, 96), (4, 96, 64)]
    packed = [pack(quantize(weights(*shape, device=DEVICE)), "folded", backend) for shape in shapes]
    x, choices = activations(9, 96, dtype, device=DEVICE), routes(9, 4, 2, device=DEVICE)
    out = torch.empty_like(x)
    quantized = BACKENDS[backend].quantizer.normalized(
        x, Norm(torch.ones_like(x[0]), 1e-6, None, out)
    )
    got = moe_forward(out, Experts(*packed), *choices, quantized)
    assert torch.equal(got, fused_moe(out, *packed, *choices))


@pytest.mark.skipif(INTERPRETED, reason="nothing here depends on the kernels")
def test_torch_compile_sees_whole_operators(plan):
    shapes = [(96, 64), (4, 128, 96), (4, 96, 64)]
    dense, *experts = (pack(quantize(weights(*shape, device=DEVICE)), *plan) for shape in shapes)

    def layers(x, bias, *choices):
        y = linear(x, dense, bias)[0]
        y = y + fold(quantize(y)).dequantize(y.dtype) + per_token_group_quant(y, 32)[0].to(y.dtype)
        return fused_moe(y, *experts, *choices, routed_scaling_factor=2.0)

    torch.compiler.reset()
    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager")
    for rows in (5, 9, 40):
        x = activations(rows, 64, torch.bfloat16, device=DEVICE)[None]
        arguments = x, randn(96, dtype=x.dtype, device=DEVICE), *routes(rows, 4, 2, device=DEVICE)
        assert torch.equal(compiled(*arguments), layers(*arguments))
