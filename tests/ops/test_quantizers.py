"""The quantizers that run on this device give the bytes of the definition, computed on the CPU."""

import math

import pytest
import torch

from mxfp8_kernels import MXTensor, fold, per_token_group_quant, quantize, reference
from mxfp8_kernels.ops import training
from support.numerics import as_bytes, randn
from support.targets import DEVICE, DTYPES, INTERPRETED, ON_GPU


def awkward(rows, k, dtype):
    """All magnitudes, with ties, zeros, subnormals, Inf and NaN in the first rows."""
    x = randn(rows, k // 32, 32) * (randn(rows, k // 32, 1, seed=5) * 3).exp2()
    x = x.flatten(1) * (randn(rows, 1, seed=6) * (2 if dtype == torch.float16 else 25)).exp2()
    x[0] = (torch.arange(k) % 897 - 448) / 2 ** (torch.arange(k) % 11)
    x[1] = 0.0
    x[2] = randn(k) * torch.finfo(dtype).smallest_normal / 4
    x[3, 7], x[4, k - 1], x[5, 0] = math.inf, math.nan, -math.inf
    x[6, 3] = torch.finfo(dtype).max / 2
    return x.to(dtype)


def assert_same(got, want):
    assert got.shape == want.shape
    if want.dtype == torch.float32:
        torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0, equal_nan=True)
    else:
        assert torch.equal(as_bytes(got), as_bytes(want))


@pytest.mark.parametrize("source", [*DTYPES, torch.float32], ids=str)
@pytest.mark.parametrize("rounding", ["rceil", "floor"])
def test_quantize(source, rounding):
    x = awkward(21, 1120, source).view(3, 7, 1120)
    got, want = quantize(x.to(DEVICE), rounding), reference.quantize(x, rounding)
    assert_same(got.scales, want.scales)
    assert_same(got.data, want.data)


def test_quantize_every_16_bit_value(dtype):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    x = torch.cat([x.view(-1, 32), x.view(1, -1, 1024).transpose(1, 2).reshape(-1, 32)])
    got, want = quantize(x.to(DEVICE)), reference.quantize(x)
    assert_same(got.scales, want.scales)
    assert_same(got.data, want.data)


def test_views_and_empty_tensors(dtype):
    x = randn(64, 96, dtype=dtype)
    assert_same(quantize(x.to(DEVICE).T).data, reference.quantize(x.T.contiguous()).data)
    empty = quantize(x[:0].to(DEVICE))
    assert (empty.scales.shape, fold(empty).scales.shape) == ((0, 3), (0,))


@pytest.mark.parametrize("k", [32, 1120, 4128])
def test_fold(k):
    q = reference.quantize(awkward(12, k, torch.float32))
    q.data.view(torch.uint8)[8, 1] = 0xFF
    got, want = fold(MXTensor(q.data.to(DEVICE), q.scales.to(DEVICE))), reference.fold(q)
    assert want.scales[8].isnan()
    assert_same(got.scales, want.scales)
    assert_same(got.data, want.data)


@pytest.mark.parametrize("source", [*DTYPES, torch.float32], ids=str)
@pytest.mark.parametrize("k", [32, 1120])
def test_a_trainers_rounding(source, k):
    x = awkward(12, k, source)
    x[7, 0] = 449.0 * 32  # rounding to MXFP8 lowers this row's scale
    x[7, 1:] = randn(k - 1) / 8
    blocks = reference.quantize(x)
    forms = {(True, False): blocks, (False, True): reference.quantize_rows(x)}
    for steps, want in {**forms, (True, True): reference.fold(blocks)}.items():
        for dtype in {source, DTYPES[0]}:
            got = training.rounded(x.to(DEVICE).view(3, 4, k), dtype, *steps)
            assert got.dtype == dtype
            assert_same(got.float().flatten(0, 1), want.dequantize(dtype).float())
    if ON_GPU or INTERPRETED:
        got, want = training.folded_weight(x.to(DEVICE)), reference.fold(blocks)
        assert_same(got.scales, want.scales)
        assert_same(got.data, want.data)


@pytest.mark.parametrize("group", [32, 96, 128])
@pytest.mark.parametrize("column_major", [False, True])
@pytest.mark.parametrize("ue8m0", [False, True])
def test_per_token_group_quant(dtype, group, column_major, ue8m0):
    x = awkward(9 if INTERPRETED else 67, 768, dtype)
    values, scales = per_token_group_quant(x.to(DEVICE), group, column_major, ue8m0)
    assert scales.stride() == ((1, len(x)) if column_major else (768 // group, 1))
    want_values, want_scales = reference.quantize_groups(x, group, ue8m0)
    assert_same(scales, want_scales)
    assert_same(values, want_values)

    groups = x[7:].double().unflatten(1, (-1, group))
    ideal = groups.abs().amax(-1).clamp(min=1e-10) / 448
    ideal = ideal.log2().ceil().exp2() if ue8m0 else ideal
    torch.testing.assert_close(scales[7:].cpu().double(), ideal, rtol=2e-7, atol=0)
    restored = values[7:].cpu().double().view_as(groups) * ideal[..., None]
    assert ((restored - groups).abs() <= groups.abs() / 15.9 + ideal[..., None] / 1000).all()


@pytest.mark.parametrize("group", [32, 96])
@pytest.mark.parametrize("rows", [35, *[601, 4501] * ON_GPU])
def test_group_scales_by_columns_with_a_last_band_cut_short(rows, group):
    x = awkward(rows, 1920, torch.bfloat16)
    got = per_token_group_quant(x.to(DEVICE), group, True)
    for part, want in zip(got, reference.quantize_groups(x, group, False), strict=True):
        assert_same(part, want)
