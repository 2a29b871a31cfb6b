"""The plain-torch definition against gfloat, an outside implementation of the OCP formats."""

import math

import gfloat
import numpy as np
import pytest
import torch
from gfloat.formats import format_info_mxfp8_e4m3, format_info_ocp_e4m3

from mxfp8_kernels import MXTensor, dequantize, fold, quantize
from support.numerics import as_bytes, decode, randn, weights


def block(*values):
    return torch.tensor([[*values] + [0.0] * (32 - len(values))])


def round_e4m3(values):
    return gfloat.round_ndarray(format_info_ocp_e4m3, values, sat=True)


def test_floor_is_the_ocp_rule():
    x = randn(64, 32) * (randn(64, 1, seed=1) * 20).exp2()
    want = [
        gfloat.quantize_block(format_info_mxfp8_e4m3, row, gfloat.compute_scale_amax)
        for row in x.double().numpy()
    ]
    assert np.array_equal(quantize(x, "floor").dequantize(torch.float64).numpy(), np.array(want))


def test_rceil_for_every_finite_bfloat16_maximum():
    amax = torch.arange(1, 0x7F80, dtype=torch.int16).view(torch.bfloat16)
    x = (randn(len(amax), 32).clamp(-1, 1) * amax.float()[:, None]).bfloat16()
    x[:, 5] = -amax
    q = quantize(x)
    exponents = np.array([max(math.ceil(math.log2(a / 448)), -127) for a in amax.tolist()])
    assert np.array_equal(q.scales[:, 0].numpy(), exponents + 127)
    want = round_e4m3(x.double().numpy() / np.exp2(exponents)[:, None])
    assert np.array_equal(q.data.double().numpy(), want)


@pytest.mark.parametrize(
    ("amax", "rceil", "floor"), [(1, 119, 119), (446, 127, 127), (448, 127, 127), (450, 128, 127)]
)
def test_scale_bytes_at_the_boundary(amax, rceil, floor):
    assert quantize(block(float(amax))).scales.item() == rceil
    assert quantize(block(float(amax)), rounding="floor").scales.item() == floor


@pytest.mark.parametrize("rounding", ["rceil", "floor"])
def test_zero_tiny_and_non_finite_blocks(rounding):
    tiny = block(2.0**-130, -(2.0**-136))
    x = torch.cat([block(), tiny, block(1.0, -math.inf), block(1.0, -math.nan), block(1.0)], dim=1)
    q = quantize(x, rounding)
    assert q.scales.tolist() == [[0, 0, 255, 255, 119]]
    assert torch.equal(dequantize(q)[:, :64], x[:, :64])
    assert (as_bytes(q.data)[:, 64:128] == 0x7F).all()
    assert dequantize(q)[:, 64:128].isnan().all()
    assert torch.equal(dequantize(q)[:, 128:], x[:, 128:])


def test_every_element_dequantizes_under_every_scale():
    data = torch.arange(256, dtype=torch.uint8).repeat(255, 1).view(torch.float8_e4m3fn)
    q = MXTensor(data, torch.arange(255, dtype=torch.uint8)[:, None].repeat(1, 8))
    elements = gfloat.decode_ndarray(format_info_ocp_e4m3, np.arange(256))
    want = elements[None, :] * np.exp2(np.arange(255.0) - 127)[:, None]
    assert np.array_equal(q.dequantize(torch.float64).numpy(), want, equal_nan=True)


def test_folding_moves_only_the_smallest_elements_and_only_a_little():
    spread = (randn(200, 16, 1, seed=9) * 8).exp2()
    q = quantize((randn(200, 16, 32) * spread).flatten(1))
    before, folded = decode(q), fold(q)
    largest = before.abs().amax(1, keepdim=True)
    moved = (folded.dequantize(torch.float64) - before).abs() / largest
    assert 0 < moved.max() <= 2**-17.8
    assert (moved[before.abs() / largest >= 2**-13.8] == 0).all()
    assert (folded.scales.frexp().mantissa == 0.5).all()
    assert (folded.data.float().abs().amax(1) > 224).all()


def test_a_zero_block_with_a_large_scale_does_not_flush_its_row():
    q = quantize(weights(4, 64))
    q.data.view(torch.uint8)[:, :32] = 0
    q.scales[:, 0] = 254
    assert torch.equal(fold(q).dequantize(), q.dequantize())


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: quantize(torch.zeros(2, 48)), r"multiple of 32: shape is \[2, 48\]"),
        (lambda: quantize(torch.zeros(2, 32, dtype=torch.int32)), "not torch.int32"),
        (lambda: quantize(torch.zeros(2, 32), "nearest"), "rceil or floor"),
        (lambda: MXTensor(quantize(block()).data, torch.ones(1, 1)), "uint8 scales"),
        (lambda: MXTensor(quantize(block()).data, torch.ones(1, 2).byte()), r"shape \[1, 1\]"),
    ],
)
def test_bad_input_is_named(make, message):
    with pytest.raises(ValueError, match=message):
        make()
