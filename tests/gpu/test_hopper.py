"""The CUDA kernels: every instantiation, in every launch configuration that a table may name."""

import logging
from itertools import product

import pytest
import torch

from mxfp8_kernels import linear, pack, quantize, reference
from mxfp8_kernels.backends import cutlass, hopper
from mxfp8_kernels.core import device
from mxfp8_kernels.cuda import toolchain
from mxfp8_kernels.cuda.hopper import library
from mxfp8_kernels.cuda.hopper.dense import dense_gemm, dense_gemm_split_output
from mxfp8_kernels.cuda.hopper.rows import quantize_rows
from mxfp8_kernels.tiles.hopper_dense import KERNELS, HopperTile
from support.formulas import EPILOGUES, FORMULAS
from support.numerics import (
    activations,
    as_bytes,
    decode,
    operand,
    randn,
    tolerance,
    weights,
    worst_row_error,
)
from support.targets import DEVICE
from support.tiles import FORMS

UNCACHED = cutlass.has_cuda_kernels.__wrapped__
pytestmark = [
    pytest.mark.skipif(device.describe(DEVICE).sm != 90, reason="needs Hopper"),
    pytest.mark.usefixtures("poisoned_outputs"),
]


def tiles(kernel, k):
    found = [tile for form in FORMS if (tile := HopperTile(*kernel, 3, *form)).fits(k)]
    assert found
    return found


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kernel", KERNELS, ids=str)
def test_every_form_on_ragged_shapes(kernel, dtype):
    """The second shape has more tiles than the GPU has SMs."""
    plain = HopperTile(*kernel, 3, *FORMS[0])
    for m, n, k in [(1, 80, 800), (5 * plain.tokens + 3, 23 * plain.rows + 48, 864)]:
        q, x = quantize(weights(n, k, device=DEVICE)), activations(m, k, dtype, device=DEVICE)
        packed, bias = pack(q), randn(n, dtype=dtype, device=DEVICE)
        want = operand(x, "folded") @ decode(q).T + bias
        for tile in tiles(kernel, k):
            y = dense_gemm(quantize_rows(x), packed, bias, dtype, tile)
            assert worst_row_error(y, want) <= tolerance(k), tile
            parts = dense_gemm_split_output(
                quantize_rows(x), packed, bias, dtype, tile, n // 80 * 64
            )
            assert torch.equal(torch.cat(parts, 1), y), tile
            for activation in () if tile.tokens_as_a else EPILOGUES:
                y = dense_gemm(quantize_rows(x), packed, bias, dtype, tile, activation)
                assert worst_row_error(y, FORMULAS[activation](want)) <= tolerance(k), tile


@pytest.mark.parametrize("k", [4096, 8192, 9728, 16384, 28672])
def test_long_sums_with_an_outlier(k):
    q, x = quantize(randn(2560, k, seed=1, device=DEVICE)), randn(70, k, device=DEVICE).bfloat16()
    x[:, 3] = torch.linspace(700, 1400, 70)
    packed, want = pack(q), operand(x, "folded") @ decode(q).T
    for kernel in KERNELS:
        if (tile := HopperTile(*kernel, 3, *FORMS[0])).fits(k):
            y = dense_gemm(quantize_rows(x), packed, None, x.dtype, tile)
            assert worst_row_error(y, want) <= tolerance(k), tile


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("rows", "k"),
    [*product([5, 300], [32, 2560, 9728, 28672, 65536]), *product([1027], [32, 288, 768, 1024])],
)
def test_the_row_quantizer_gives_the_definitions_bytes(rows, k, dtype):
    x = activations(rows, k + 64, dtype, device=DEVICE)[:, 32:-32]
    x[0], x[1, k - 1], x[2], x[3, 0] = 0, 3000, x[2] * 2.0**-100, torch.inf
    (values, scales), want = quantize_rows(x), reference.quantize_rows(x.cpu())
    assert torch.equal(as_bytes(values), as_bytes(want.data))
    torch.testing.assert_close(scales.cpu(), want.scales, rtol=0, atol=0, equal_nan=True)


def test_results_and_weights_past_two_billion_elements():
    for m, n, k in [(70000, 32768, 32), (3, 264000, 8192)]:
        w = torch.zeros(n, k, dtype=torch.bfloat16, device=DEVICE)
        w[-64:], x = weights(64, k, device=DEVICE), activations(m, k, torch.bfloat16, device=DEVICE)
        want = operand(x[-3:], "folded") @ decode(quantize(w[-64:])).T
        packed = pack(quantize(w))
        del w
        assert worst_row_error(linear(x, packed)[-3:, -64:], want) <= tolerance(k)


def test_a_long_chain_of_pdl_launches_repeats_exactly():
    """With PDL each kernel starts before the previous one ends, and buffers are reused at once."""
    layers = [pack(quantize(weights(2560, 2560, seed=seed, device=DEVICE))) for seed in range(3)]
    for rows in (1, 40, 700):
        results = []
        for wait in (True, False, False):
            x = activations(rows, 2560, torch.bfloat16, device=DEVICE)
            if not wait:
                torch.cuda._sleep(20_000_000)  # so that the whole chain is queued behind it
            for layer in layers * 8:
                x = linear(x, layer)
                if wait:
                    torch.cuda.synchronize()
            results.append(x)
        assert results[0].isfinite().all() and results[0].any()
        assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


def test_a_tile_that_cannot_run_is_an_error():
    packed, x = (
        pack(quantize(weights(64, 128, device=DEVICE))),
        randn(4, 128, device=DEVICE).bfloat16(),
    )
    for tile in (
        HopperTile(1, 24, 0, 3, *FORMS[0]),
        HopperTile(1, 8, 0, 3, *FORMS[2]),
        HopperTile(2, 256, 0, 9, *FORMS[0]),
    ):
        assert not tile.fits(128)
        with pytest.raises(RuntimeError, match="tile"):
            dense_gemm(quantize_rows(x), packed, None, x.dtype, tile)


def test_without_a_compiler_auto_says_so_and_stays_right(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(toolchain, "compilers", list)
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    for backend in (cutlass, hopper):
        monkeypatch.setattr(backend, "has_cuda_kernels", UNCACHED)
    q = quantize(weights(6144, 2560, device=DEVICE))
    for rows in (3, 2000):
        x = activations(rows, 2560, torch.bfloat16, device=DEVICE)
        with caplog.at_level(logging.WARNING):
            y = linear(x, pack(q))
        assert worst_row_error(y, operand(x, "folded") @ decode(q).T) <= tolerance(2560)
    assert "nvcc is neither" in caplog.text
