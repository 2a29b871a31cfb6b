import math

import pytest
import torch
from safetensors import safe_open

from mxfp8_kernels import linear, pack, quantize
from support.models import real_weights_file
from support.numerics import (
    activations,
    decode,
    operand,
    randn,
    tolerance,
    weights,
    worst_row_error,
)
from support.targets import DEVICE, INTERPRETED, ON_GPU, slow_if_interpreted

SHAPES = [(1, 32, 32), (33, 96, 96), (0, 32, 96), (17, 144, 576), (70, 80, 256), (2, 64, 16416)]
if ON_GPU:
    SHAPES += [(m, 6144, 2560) for m in (1, 31, 64, 100, 256, 1000, 4099)]
    SHAPES += [(m, 2560, k) for m in (5, 200, 2100) for k in (9728, 16384, 28672)]


def check(x, w, plan, bias=None, bound=None):
    q = quantize(w)
    y = linear(x, pack(q, *plan), bias)
    want = operand(x, plan[0]) @ decode(q).T + (0 if bias is None else bias.double())
    assert y.dtype == x.dtype
    assert worst_row_error(y, want) <= (bound or tolerance(x.shape[-1]))


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_matches_float64(plan, dtype, m, n, k):
    check(activations(m, k, dtype, device=DEVICE), weights(n, k, device=DEVICE), plan)


@pytest.mark.parametrize("n", [1, 130])
@pytest.mark.parametrize("m", [1, 33])
def test_any_number_of_weight_rows(plan, m, n):
    x, w = activations(m, 96, torch.float16, device=DEVICE), weights(n, 96, device=DEVICE)
    # Terms of one sign: a row of one element has no norm to speak of if they cancel.
    if plan[1].startswith("cutlass"):
        with pytest.raises(ValueError, match=r"multiple of (16|8) weight rows.*triton"):
            check(x.abs(), w.abs(), plan)
    else:
        check(x.abs(), w.abs(), plan)


@pytest.mark.parametrize("m", [3, 3000 if ON_GPU else 40])
def test_bias(plan, dtype, m):
    n = 2560 if ON_GPU else 48
    x, w = activations(m, 256, dtype, device=DEVICE), weights(n, 256, device=DEVICE)
    check(x, w, plan, randn(n, dtype=dtype, device=DEVICE))


@pytest.mark.parametrize("k", [2560, 4096, 8192, 9728, 16384, 28672] if ON_GPU else [2560])
@pytest.mark.parametrize("m", [8, 2100] if ON_GPU else [8])
def test_one_activation_a_thousand_times_the_rest(plan, m, k):
    x = randn(m, k, device=DEVICE)
    x[:, 11] = torch.linspace(700, 1400, m)  # the error is largest just past a power of two
    w = randn(2560 if ON_GPU else 64, k, seed=1, device=DEVICE) * 0.02
    check(x.half() if INTERPRETED else x.bfloat16(), w.bfloat16(), plan)


@slow_if_interpreted
@pytest.mark.parametrize("k", [4096, 16384] if ON_GPU else [256])
@pytest.mark.parametrize(("n", "bound"), [(256, 5e-3), (16, 1e-2)])
def test_the_bound_after_such_an_activation_depends_on_the_outputs_in_a_row(plan, n, bound, k):
    x = randn(4200 if ON_GPU else 8, k, device=DEVICE)
    x[:, 11] = torch.linspace(700, 1400, len(x))
    w = randn(n, k, seed=1, device=DEVICE) * 0.02
    check(x.half() if INTERPRETED else x.bfloat16(), w.bfloat16(), plan, bound=bound)


@slow_if_interpreted
@pytest.mark.parametrize("k", [4096, 16384] if ON_GPU else [256])
def test_terms_of_one_sign_lose_more_on_fp8_tensor_cores_only(plan, dtype, k):
    x, w = randn(64, k, device=DEVICE).abs(), 0.02 * randn(256, k, seed=1, device=DEVICE).abs()
    is_fp8 = ON_GPU and plan[0] == "folded"
    check(x.to(dtype), w.bfloat16(), plan, bound=8e-2 if is_fp8 else None)


@pytest.mark.parametrize("name", ["self_attn.q_proj", "mlp.gate_proj", "mlp.down_proj"])
def test_real_weights(plan, dtype, name):
    with safe_open(real_weights_file(), "pt") as file:
        w = file.get_tensor(f"model.layers.11.{name}.weight")[: 128 if INTERPRETED else None]
    x = activations(20, w.shape[1], dtype, device=DEVICE)
    x[:, 100] *= 100
    check(x, w.to(DEVICE), plan)


def test_leading_dimensions_and_strides(plan, dtype):
    packed = pack(quantize(weights(48, 64, device=DEVICE)), *plan)
    wide = activations(6, 131, dtype, device=DEVICE)
    for x in (wide[:, 3:67], wide[:, :128:2]):
        want = linear(x.contiguous(), packed)
        assert torch.equal(linear(x, packed), want)
        assert torch.equal(linear(x.unflatten(0, (2, 3)), packed), want.view(2, 3, 48))
    assert linear(wide[0, :64], packed).shape == (48,)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_token_shows_in_its_own_row_only(plan, dtype, bad):
    packed = pack(quantize(weights(48, 64, device=DEVICE)), *plan)
    x = activations(4, 64, dtype, device=DEVICE)
    x[3] = 0
    want = linear(x, packed)
    x[1, 40] = bad
    y = linear(x, packed)
    assert not y[1].isfinite().any()
    assert torch.equal(y[[0, 2, 3]], want[[0, 2, 3]])
    assert (y[3] == 0).all()


def test_packed_weights_are_a_copy_of_about_half_the_size(plan):
    w = weights(128, 256, device=DEVICE)
    q = quantize(w)
    packed = pack(q, *plan)
    want = decode(q)
    q.data.view(torch.uint8).zero_()
    assert worst_row_error(packed.dequantize(), want) < 1e-5
    assert packed.nbytes <= 0.52 * w.nbytes


def test_bias_is_added_once_when_k_is_split(plan, dtype):
    x, w = activations(3, 8224, dtype, device=DEVICE), weights(48, 8224, device=DEVICE)
    check(x, w, plan, randn(48, dtype=dtype, device=DEVICE))
