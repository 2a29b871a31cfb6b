"""The CUTLASS grouped GEMM in every instantiation, and the CUDA sort that precedes it."""

import pytest
import torch

from mxfp8_kernels import fused_moe, pack, quantize, reference
from mxfp8_kernels.backends import cutlass
from mxfp8_kernels.core import device
from mxfp8_kernels.core.operands import SWIGLU, Operand, Projection
from mxfp8_kernels.cuda.hopper import grouped_library
from mxfp8_kernels.cuda.hopper.grouped import grouped_gemm
from mxfp8_kernels.cuda.hopper.routing import route
from mxfp8_kernels.cuda.hopper.rows import quantize_rows
from mxfp8_kernels.cuda.toolchain import BuildError
from mxfp8_kernels.tiles import hopper_grouped
from mxfp8_kernels.tiles.hopper_grouped import GroupedTile
from support.formulas import ALPHA, is_alpha_of
from support.numerics import (
    activations,
    decode,
    grouped_matmul,
    is_swiglu_of,
    operand,
    randn,
    routes,
    tolerance,
    weights,
    worst_row_error,
)
from support.scaled import EDGES
from support.targets import DEVICE, DTYPES

pytestmark = [
    pytest.mark.skipif(device.describe(DEVICE).sm != 90, reason="needs Hopper"),
    pytest.mark.usefixtures("poisoned_outputs"),
]
BUILDS = {
    ("folded", "cutlass"): (hopper_grouped.KERNELS, [(256, 256), (592, 800), (64, 9728)]),
    ("weight-only", "cuda-a16"): (
        hopper_grouped.W8A16_KERNELS,
        [(32, 64), (592, 832), (64, 9728)],
    ),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("plan", "kernel", "n", "k"),
    [
        (plan, kernel, *shape)
        for plan, (kernels, shapes) in BUILDS.items()
        for kernel in kernels
        for shape in shapes
        if plan[0] != "folded" or kernel[2] != 144 or shape[1] <= 4096
    ],
    ids=str,
)
def test_every_kernel_at_every_width(plan, kernel, n, k, dtype):
    counts = torch.tensor(EDGES + list(range(8, 257, 8)), device=DEVICE)
    ids = torch.arange(len(counts), device=DEVICE).repeat_interleave(counts)
    ids = ids[randn(len(ids), device=DEVICE).argsort()].view(-1, 1)
    routing, q = (
        reference.route(ids, len(counts)),
        quantize(weights(len(counts), n, k, device=DEVICE)),
    )
    x, bias = activations(len(ids), k, dtype, device=DEVICE), randn(len(counts), n, device=DEVICE)
    gemm = grouped_matmul(operand(x, plan[0])[routing.tokens], decode(q), counts.tolist())
    want = gemm + bias.repeat_interleave(counts, 0)

    def run(capacity, activation=None, cluster=1):
        projection = Projection(pack(q, *plan), bias, "first", activation)
        tile = GroupedTile(*kernel, capacity, 227, 1, prefetch_mib=1, cluster=cluster)
        tokens = quantize_rows(x) if plan[0] == "folded" else Operand(x, None)
        return grouped_gemm(tokens, projection, routing, dtype, tile)

    y = run(kernel[2])
    assert worst_row_error(y, want) <= tolerance(k)
    assert torch.equal(y, run(16))
    assert is_swiglu_of(gated := run(kernel[2], SWIGLU), y)
    for capacity in (16, kernel[2]) if kernel[1] == 2 and plan[0] == "folded" else ():
        assert torch.equal(y, run(capacity, None, 2))
        assert torch.equal(gated, run(capacity, SWIGLU, 2))
    assert is_alpha_of(run(kernel[2], ALPHA), y)


@pytest.mark.parametrize("experts", [1, 31, 32, 128, 1023])
@pytest.mark.parametrize("tokens", [1, 5, 128, 129, 9000])
def test_the_sort_is_the_definitions(experts, tokens):
    generator = torch.Generator(DEVICE).manual_seed(0)
    ids = torch.randint(-1, experts + 1, (tokens, 8), generator=generator, device=DEVICE)
    ids[0, 0] = 1 << 32  # out of range, though its low 32 bits are a valid expert
    for chosen in (ids, ids.int(), torch.zeros_like(ids)):
        got, want = route(chosen, experts, torch.bfloat16), reference.route(chosen, experts)
        assert all(map(torch.equal, got[1:4], want[1:4]))


def test_rows_past_two_billion_elements():
    rows, k = 1 << 19, 4352
    last = activations(100, k, torch.bfloat16, device=DEVICE)
    x = torch.zeros((rows, k), dtype=torch.bfloat16, device=DEVICE)
    x[-100:] = last
    q13, q2 = quantize(weights(2, 64, k, device=DEVICE)), quantize(weights(2, k, 32, device=DEVICE))
    chosen = routes(rows, 2, 1, device=DEVICE)
    for backend in ("cutlass", "triton"):
        packed = pack(q13, "folded", backend), pack(q2, "folded", backend)
        want = fused_moe(last, *packed, *(part[-100:] for part in chosen))
        assert want.any() and torch.equal(fused_moe(x, *packed, *chosen)[-100:], want)


def test_without_headers_auto_says_so_and_cutlass_refuses(monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("CUTLASS_PATH", str(tmp_path))
    monkeypatch.setattr(grouped_library, "load", grouped_library.load.__wrapped__)
    monkeypatch.setattr(cutlass, "has_cutlass_kernels", cutlass.has_cutlass_kernels.__wrapped__)
    stacks = [quantize(weights(4, *shape, device=DEVICE)) for shape in ((128, 96), (96, 64))]
    x, chosen = activations(9, 96, torch.bfloat16, device=DEVICE), routes(9, 4, 2, device=DEVICE)

    def run(backend):
        return fused_moe(x, *(pack(q, "folded", backend) for q in stacks), *chosen)

    assert torch.equal(run("auto"), run("triton"))
    assert "Triton for experts" in caplog.text and str(tmp_path) in caplog.text
    with pytest.raises(BuildError, match=r"backend cutlass cannot run experts.*CUTLASS_PATH"):
        run("cutlass")
