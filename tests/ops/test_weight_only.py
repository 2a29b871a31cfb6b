"""Weights of 4 to 16 bits against 16-bit activations. Their values come from gfloat."""

import pytest
import torch

from mxfp8_kernels import fused_moe, grouped_gemm, linear, pack_weight_only
from mxfp8_kernels.core import device
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.tiles.selection import Choice
from mxfp8_kernels.tiles.tables import Tile
from support.low_bit import code_values, random_weights, stored
from support.numerics import (
    activations,
    grouped_matmul,
    mixture,
    randn,
    routes,
    tolerance,
    worst_row_error,
)
from support.targets import DEVICE, INTERPRETED, ON_GPU

BOTH = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
FORMATS = pytest.mark.parametrize(
    "form",
    [
        ("e4m3", torch.uint8, 32),
        ("e4m3", torch.float32, None),
        ("e4m3", torch.float32, 96),
        ("e5m2", torch.float32, None),
        ("e5m2", torch.uint8, 32),
        ("mxfp4", torch.uint8, 32),
        ("int4", torch.bfloat16, 32),
        ("int4", torch.float16, 64),
    ],
    ids=str,
)


def packed_and_values(form, *shape, seed=0):
    data, scales, values = random_weights(*form, *shape, seed=seed)
    return pack_weight_only(data.to(DEVICE), scales.to(DEVICE)), values.to(DEVICE)


@BOTH
@pytest.mark.parametrize("kind", ["cuda", "xpu"] if INTERPRETED else [None])
@pytest.mark.parametrize("elements", ["e4m3", "e5m2", "mxfp4", "int4"])
def test_every_code_dequantizes_exactly_in_every_place(monkeypatch, kind, elements, dtype):
    if kind == "xpu":
        monkeypatch.setattr(device, "describe", lambda _: Device("xpu", "interpreter"))
    table = code_values(elements)
    finite = table.isfinite().nonzero()[:, 0]
    codes = finite[(torch.arange(len(finite))[:, None] + 7 * torch.arange(64)) % len(finite)]
    tiny = -12 if dtype == torch.float16 else -127
    exponents = torch.tensor([[0, -3], [tiny, -1]]).repeat(len(codes) // 2, 1)
    scales = exponents.double().exp2().to(dtype) if elements == "int4" else (exponents + 127).byte()
    packed = pack_weight_only(stored(elements, codes).to(DEVICE), scales.to(DEVICE))
    want = table[codes] * exponents.double().exp2().repeat_interleave(32, 1)
    assert torch.equal(packed.dequantize(torch.float64).cpu(), want)
    got = linear(torch.eye(64, dtype=dtype, device=DEVICE), packed).cpu().T
    normal = (want.abs() >= 2.0**-120) | (want == 0)  # a float32 sum may flush smaller values
    assert torch.equal(got[normal], want.to(dtype)[normal])


@pytest.mark.parametrize("elements", ["mxfp4", "int4"])
@pytest.mark.parametrize(("least", "most"), [(-119, 4), (5, 5), (13, 13), (14, 14), (15, 123)])
def test_four_bit_weights_are_exact_under_every_scale(elements, least, most):
    """The fast dequantization path takes scales up to 2^5 for INT4 and 2^14 for MXFP4."""
    exponents = torch.stack((torch.arange(least, most + 1), torch.zeros(most + 1 - least)), 1)
    codes, factors = torch.arange(64).repeat(len(exponents), 1) % 16, exponents.double().exp2()
    if elements == "int4":
        factors *= torch.tensor([1 + 2**-7, -1.0])
    scales = factors.bfloat16() if elements == "int4" else (exponents + 127).byte()
    packed = pack_weight_only(stored(elements, codes).to(DEVICE), scales.to(DEVICE))
    want = code_values(elements)[codes] * factors.repeat_interleave(32, 1)
    got = linear(torch.eye(64, dtype=torch.bfloat16, device=DEVICE), packed)
    assert torch.equal(got.cpu().T, want.bfloat16())


@pytest.mark.parametrize(
    "form",
    [("mxfp4", torch.uint8, 32), ("int4", torch.bfloat16, 96), ("int4", torch.float16, 512)],
    ids=str,
)
def test_tiles_of_eight_tokens_keep_them_apart(monkeypatch, form):
    choice = Choice(Tile(8, 32, 512, 4, 3, True), False)
    monkeypatch.setattr("mxfp8_kernels.tiles.selection.choose_for_w8a16", lambda *_: choice)
    counts, (data, scales, values) = [0, 2, 9], random_weights(*form, 3, 40, 1536)
    boost = 0 if form[1] == torch.float16 else 40  # takes one row past the fast path's limit
    scales[2, 5] = scales[2, 5] + boost if form[0] == "mxfp4" else scales[2, 5] * 2.0**boost
    x = activations(11, 1536, torch.bfloat16, device=DEVICE)
    x[0, 300] = torch.nan
    packed = pack_weight_only(data.to(DEVICE), scales.to(DEVICE))
    y = grouped_gemm(x, packed, torch.tensor(counts, device=DEVICE))
    want = grouped_matmul(x.double(), values.to(DEVICE), counts)
    y[2:, 5] *= 2.0**-boost
    assert y[0].isnan().all() and worst_row_error(y[1:], want[1:]) <= tolerance(1536)


@BOTH
@FORMATS
@pytest.mark.parametrize(
    ("counts", "n", "k"),
    [
        ([0, 1, 17, 0, 3], 80, 192),
        *[([0, 1, 257, 2049, 0, 3, 128, 129], 256, 384), ([2] * 16, 5120, 2880)] * ON_GPU,
        *[([0, 1, 9, 0], 200, 4608)] * ON_GPU,
    ],
)
def test_experts_with_biases(form, dtype, counts, n, k):
    packed, values = packed_and_values(form, len(counts), n, k)
    x, rows = activations(sum(counts), k, dtype, device=DEVICE), torch.tensor(counts, device=DEVICE)
    bias = randn(len(counts), n, dtype=dtype, device=DEVICE)
    y = grouped_gemm(x, packed, rows, bias)
    want = grouped_matmul(x.double(), values, counts) + bias.repeat_interleave(rows, 0)
    assert worst_row_error(y, want) <= tolerance(k)
    assert torch.equal(y, grouped_gemm(x, packed, rows, bias))


@FORMATS
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        (2, 40, 3072),
        (1030, 24, 192),
        *[(5, 200, 6144), *((m, 2560, 9600) for m in (1, 64, 300, 2000))] * ON_GPU,
    ],
    ids=str,
)
def test_dense(form, m, n, k):
    packed, values = packed_and_values(form, n, k)
    x = activations(m, k, torch.bfloat16, device=DEVICE)
    bias = randn(n, dtype=x.dtype, device=DEVICE)
    assert worst_row_error(linear(x, packed, bias), x.double() @ values.T + bias) <= tolerance(k)


def test_a_weight_too_large_to_widen_at_once_is_done_in_parts(monkeypatch):
    monkeypatch.setattr("mxfp8_kernels.core.layouts._ELEMENTS_AT_ONCE", 1)
    packed, values = packed_and_values(("mxfp4", torch.uint8, 32), 200, 64)
    x = activations(1030, 64, torch.bfloat16, device=DEVICE)
    assert worst_row_error(linear(x, packed), x.double() @ values.T) <= tolerance(64)


@BOTH
def test_sixteen_bit_weights(dtype):
    w, counts = randn(3, 48, 96, dtype=dtype, device=DEVICE), [5, 0, 20]
    x, rows = activations(25, 96, dtype, device=DEVICE), torch.tensor(counts, device=DEVICE)
    y = grouped_gemm(x, pack_weight_only(w), rows)
    assert worst_row_error(y, grouped_matmul(x.double(), w.double(), counts)) <= tolerance(96)
    other = torch.float16 if dtype == torch.bfloat16 else torch.bfloat16
    with pytest.raises(ValueError, match=f"x is {other}, but the weights are {dtype}"):
        grouped_gemm(x.to(other), pack_weight_only(w), rows)


@pytest.mark.parametrize(
    "form", [("mxfp4", torch.uint8, 32), ("int4", torch.bfloat16, 32)], ids=str
)
@pytest.mark.parametrize("tokens", [1, 9])
def test_a_moe_of_four_bit_experts(form, tokens):
    (w13, first), (w2, second) = (
        packed_and_values(form, 4, *shape, seed=seed)
        for seed, shape in enumerate([(128, 96), (96, 64)])
    )
    x = randn(tokens, 96, dtype=torch.bfloat16, device=DEVICE)
    choices = routes(tokens, 4, 2, device=DEVICE)
    want = mixture(x, first, second, *choices)
    assert worst_row_error(fused_moe(x, w13, w2, *choices), want) <= 0.01


@pytest.mark.skipif(INTERPRETED, reason="nothing here depends on the kernels")
def test_refusals():
    fp4, e8m0, _ = random_weights("mxfp4", torch.uint8, 32, 2, 8, 64)
    e5m2, floats, _ = random_weights("e5m2", torch.float32, 32, 2, 8, 64)
    infinite = e5m2.view(torch.uint8).index_fill(2, torch.tensor(3), 0x7C).view(e5m2.dtype)
    for arguments, message in [
        ((fp4.char(), e8m0), "torch.int8 cannot be packed"),
        ((fp4[0, 0], e8m0[0, 0]), r"must be \[N, K\]"),
        ((fp4[..., :8], e8m0), "multiple of 32, but these MXFP4 weights have 16"),
        ((fp4,), "MXFP4 weights need scales of torch.uint8, not None"),
        ((fp4, floats), "MXFP4 weights need scales of torch.uint8, not torch.float32"),
        ((fp4, e8m0.repeat(1, 1, 2)), r"groups of a multiple of 32, not \[2, 8, 4\]"),
        ((fp4, e8m0[:1]), r"need scales of shape \[2, 8, 'groups'\]"),
        ((e5m2.half(), floats), "take no scales"),
        ((fp4, torch.full_like(e8m0, 255)), "byte 255"),
        ((fp4, torch.full_like(e8m0, 254)), "too large"),
        ((infinite, floats), "Inf"),
    ]:
        with pytest.raises(ValueError, match=message):
            pack_weight_only(*arguments)
