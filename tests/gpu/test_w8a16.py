"""Hopper's weight-only kernels. test_cutlass.py has the grouped one at every width."""

import pytest
import torch

from mxfp8_kernels import MXTensor, fused_moe, grouped_gemm, linear, pack, quantize
from mxfp8_kernels.backends import hopper_w8a16
from mxfp8_kernels.backends.registry import BACKENDS
from mxfp8_kernels.core import device
from mxfp8_kernels.core.operands import Norm, Operand
from mxfp8_kernels.cuda import toolchain
from mxfp8_kernels.cuda.hopper import grouped_library as cutlass_library
from mxfp8_kernels.cuda.hopper import library as cuda_library
from mxfp8_kernels.cuda.hopper.dense import dense_gemm
from mxfp8_kernels.formats import E4M3
from mxfp8_kernels.tiles.hopper_dense import W8A16Tile, kernels_for
from support.low_bit import code_values
from support.numerics import (
    activations,
    decode,
    randn,
    routes,
    tolerance,
    weights,
    worst_row_error,
)
from support.targets import DEVICE, DTYPES
from support.tiles import FORMS

pytestmark = [
    pytest.mark.skipif(device.describe(DEVICE).sm != 90, reason="needs Hopper"),
    pytest.mark.usefixtures("poisoned_outputs"),
    pytest.mark.parametrize("dtype", DTYPES, ids=str),
]
PLAN = "weight-only", "cuda-a16"


@pytest.mark.parametrize("kernel", kernels_for(w8a16=True), ids=str)
def test_every_dense_form_on_ragged_shapes(kernel, dtype):
    """The last shape has more tiles than the GPU has SMs."""
    plain = W8A16Tile(*kernel, 3, *FORMS[0])
    for m, n, k in [(2, 16, 64), (1, 80, 832), (5 * plain.tokens + 3, 23 * plain.rows + 48, 704)]:
        q, x = quantize(weights(n, k, device=DEVICE)), activations(m, k, dtype, device=DEVICE)
        packed, bias = pack(q, *PLAN), randn(n, dtype=dtype, device=DEVICE)
        want = x.double() @ decode(q).T + bias
        tiles = [tile for form in FORMS if (tile := W8A16Tile(*kernel, 3, *form)).fits(k)]
        assert tiles
        for tile in tiles:
            y = dense_gemm(Operand(x, None), packed, bias, dtype, tile)
            assert worst_row_error(y, want) <= tolerance(k), tile
            assert torch.equal(y, dense_gemm(Operand(x, None), packed, bias, dtype, tile)), tile


def test_every_element_under_every_scale_dequantizes_exactly(dtype):
    """Each row holds all finite elements, and its blocks' scales differ."""
    table = code_values("e4m3").to(DEVICE)
    finite, top = table.isfinite().nonzero()[:, 0], 134 if dtype == torch.float16 else 246
    rows, columns = torch.arange(256, device=DEVICE)[:, None], torch.arange(512, device=DEVICE)
    codes, scales = finite[(rows + 7 * columns) % len(finite)], (rows + columns[:16]) % (top + 1)
    q = MXTensor(codes.byte().view(E4M3), scales.byte())
    want = table[codes] * (scales.cpu().double() - 127).exp2().repeat_interleave(32, 1).to(DEVICE)
    normal = (want.abs() >= 2.0**-120) | (want == 0)  # a float32 sum may flush smaller values
    eye, stack = torch.eye(512, dtype=dtype, device=DEVICE), MXTensor(q.data[None], q.scales[None])
    dense = linear(eye, pack(q, *PLAN))
    expert = grouped_gemm(eye, pack(stack, *PLAN), torch.tensor([512], device=DEVICE))
    for got in (dense, expert):
        assert torch.equal(got.T[normal], want.to(dtype)[normal])


def test_tokens_may_start_at_any_address(dtype):
    packed = pack(quantize(weights(128, 256, device=DEVICE)), *PLAN)
    x = activations(5, 256, dtype, device=DEVICE)
    shifted = x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x)
    assert torch.equal(linear(shifted, packed), linear(x, packed))


def test_without_a_compiler_triton_serves_and_says_so(dtype, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(toolchain, "compilers", list)
    for library in (cuda_library, cutlass_library):
        monkeypatch.setattr(library, "load", library.load.__wrapped__)
    for name in ("has_cuda_kernels", "has_cutlass_kernels"):
        monkeypatch.setattr(hopper_w8a16, name, getattr(hopper_w8a16, name).__wrapped__)
    shapes = (128, 128), (4, 128, 128), (4, 128, 64)
    stacks = [quantize(weights(*shape, device=DEVICE)) for shape in shapes]
    x, chosen = randn(9, 128, dtype=dtype, device=DEVICE), routes(9, 4, 2, device=DEVICE)

    def run(backend):
        dense, *experts = (pack(q, "weight-only", backend) for q in stacks)
        return fused_moe(linear(x, dense), *experts, *chosen)

    assert torch.equal(run("marlin"), run("triton-a16"))
    assert "weight-only dense layers" in caplog.text and "weight-only experts" in caplog.text


@pytest.mark.parametrize(("rows", "k"), [(5, 96), (32, 2048), (300, 7168)])
def test_the_norm_is_that_of_folded_mode(dtype, rows, k):
    x, residual = (activations(rows, k, dtype, seed, DEVICE) for seed in (0, 1))
    norm = Norm(randn(k, dtype=x.dtype, device=DEVICE), 1e-5, residual, None, 1.0)
    twin = norm._replace(residual=residual.clone(), out=torch.empty_like(x))
    quantizer = BACKENDS["cuda-a16"].quantizer
    assert quantizer.takes_norm(x, norm, "weight-only")
    values, scales = quantizer.normalized(x, norm)
    BACKENDS["auto"].quantizer.normalized(x, twin)
    assert scales is None and torch.equal(values, twin.out)
    assert torch.equal(norm.residual, twin.residual)
