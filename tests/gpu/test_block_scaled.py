"""The grouped GEMM on Blackwell's MXFP8 tensor cores."""

import pytest
import torch

from mxfp8_kernels.core import device
from mxfp8_kernels.cuda.cutlass import block_scaled, collective
from support.numerics import worst_row_error
from support.scaled import EDGES, block_scaled_case
from support.targets import DEVICE, DTYPES

GPU = device.describe(DEVICE)
pytestmark = [
    pytest.mark.skipif(bool(block_scaled.why_not(GPU, None)), reason="needs Blackwell"),
    pytest.mark.usefixtures("poisoned_outputs"),
]


@pytest.fixture(params=[0, 1], ids=["narrow", "wide"], autouse=True)
def tile(request, monkeypatch):
    width = block_scaled.RECIPE.widths[collective.FAMILIES[GPU.sm]][request.param]
    monkeypatch.setattr(collective.Recipe, "width", lambda *_: width)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("gathered", [False, True])
@pytest.mark.parametrize(
    ("counts", "n", "k"),
    [
        (EDGES * 16, 256, 256),
        (EDGES, 392, 800),
        ([1], 128, 128),
        ([1], 8, 32),
        ([0, 0], 128, 128),
        ([0, 2, 0, 0, 1] * 60, 64, 9728),
    ],
)
def test_the_result_is_right_and_repeats(counts, n, k, gathered, dtype):
    x, weight, ends, gather, want = block_scaled_case(counts, n, k, gathered, DEVICE)
    y, again = (block_scaled.grouped_gemm(x, weight, ends, dtype, gather) for _ in range(2))
    rows = len(want)
    assert worst_row_error(y[:rows], want) <= 5e-3
    assert torch.equal(y[:rows], again[:rows]) and y[rows:].isnan().all()


def test_a_graph_replays_with_other_ends():
    x, weight, ends, gather, _ = block_scaled_case(EDGES, 256, 288, True, DEVICE)
    block_scaled.load(GPU.sm, torch.bfloat16)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = block_scaled.grouped_gemm(x, weight, ends, torch.bfloat16, gather)
    for counts in (EDGES[::-1], [0] * 7 + [sum(EDGES)], EDGES):
        _, _, other, _, want = block_scaled_case(counts, 256, 288, True, DEVICE)
        ends.copy_(other)
        graph.replay()
        assert worst_row_error(y[: len(want)], want) <= 5e-3
