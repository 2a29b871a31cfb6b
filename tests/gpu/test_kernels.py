"""What only a GPU can show. tests/ops checks the arithmetic there."""

import pytest
import torch

from mxfp8_kernels import (
    fused_moe,
    grouped_gemm,
    linear,
    pack,
    per_token_group_quant,
    quantize,
    reference,
)
from mxfp8_kernels.core import device
from mxfp8_kernels.tiles import tables
from mxfp8_kernels.triton.activations import prepare
from support.numerics import (
    activations,
    as_bytes,
    decode,
    grouped_matmul,
    operand,
    routes,
    tolerance,
    weights,
    worst_row_error,
)
from support.targets import DEVICE, DTYPES, PLANS


@pytest.mark.parametrize("k", [32, 2560, 8224, 9728, 14336, 28672])
@pytest.mark.parametrize("rows", [5, 300])
def test_activation_quantizers_give_the_definitions_bytes(rows, k):
    x = activations(rows, k, torch.bfloat16)
    x[0], x[1, k - 1], x[2] = 0, 3000, x[2] * 2.0**-100
    values, scales = prepare(x.to(DEVICE), "folded")
    want = reference.quantize_rows(x)
    assert torch.equal(as_bytes(values), as_bytes(want.data))
    assert torch.equal(scales.cpu(), want.scales)
    rounded = prepare(x.to(DEVICE), "exact").values
    assert torch.equal(rounded.cpu().double(), decode(reference.quantize(x)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_float_scales_divide_exactly(dtype):
    """Every value under each group maximum of one binade, and some under every other maximum."""
    every = torch.arange(-(2**15), 2**15, device=DEVICE).to(torch.int16).view(dtype)
    binade, groups = every[(every >= 1) & (every < 2)], every.view(1, -1, 64)
    some = every[:, None, None] * torch.linspace(-1, 1, 64, device=DEVICE).to(dtype)
    for tops, values in ((binade, groups), (every, some)):
        tops, values = torch.broadcast_tensors(tops[:, None, None], values)
        x = torch.cat([tops, values.where(values.abs() <= tops.abs(), 0)], 2).flatten(1)
        for size in (
            2**16,
            2**20,
            2**23,
            x.numel(),
        ):  # these sizes reach each of the kernel's tiles
            rows = x.view(-1, 128)[-size // 128 :]
            got, want = per_token_group_quant(rows), reference.quantize_groups(rows, 128, False)
            assert torch.equal(as_bytes(got[0]), as_bytes(want[0]))
            assert torch.equal(got[1].nan_to_num(-1), want[1].nan_to_num(-1))


@pytest.mark.parametrize("plan", PLANS, ids="/".join)
@pytest.mark.parametrize("tokens", [2, 1500])
def test_graph_replays_follow_new_inputs_routes_and_weights(plan, tokens):
    """Capture also proves that nothing waits for the device."""

    def arguments(seed):
        shapes = [(2560, 2560), (16, 512, 2560), (16, 2560, 256)]
        packed = [pack(quantize(weights(*s, seed=seed, device=DEVICE)), *plan) for s in shapes]
        x = activations(tokens, 2560, torch.bfloat16, seed, DEVICE)
        return packed, [x, *routes(tokens, 16, 4, seed, device=DEVICE)]

    def run(packed, inputs):
        return fused_moe(linear(inputs[0], packed[0]), *packed[1:], *inputs[1:])

    packed, inputs = arguments(0)
    run(packed, inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(packed, inputs)
    for seed in (10, 20):
        new_packed, new_inputs = arguments(seed)
        for old, new in zip(packed, new_packed, strict=True):
            old.data.copy_(new.data)
            old.scales.copy_(new.scales)
        for old, new in zip(inputs, new_inputs, strict=True):
            old.copy_(new)
        torch.cuda.synchronize()
        want = run(new_packed, new_inputs)
        for _ in range(20):
            graph.replay()
            assert torch.equal(y, want)


TABLES = {
    "dense": ("folded", "triton"),
    "cuda": ("folded", "auto"),
    "weight-only": ("weight-only", "auto"),
}


def table_rows(op):
    table = tables.shipped(device.describe(DEVICE).sm, op)
    return [(shape, [entry.rows for entry in entries]) for shape, entries in table.items()]


@pytest.mark.parametrize(
    ("plan", "shape", "row_counts"),
    [(plan, *case) for op, plan in TABLES.items() for case in table_rows(op)],
)
def test_every_shipped_dense_tile(plan, shape, row_counts):
    n, k = map(int, shape.split("x"))
    q = quantize(weights(n, k, device=DEVICE))
    packed, exact = pack(q, *plan), decode(q)
    for rows in row_counts:
        x = activations(rows - 1, k, torch.bfloat16, device=DEVICE)
        assert worst_row_error(linear(x, packed), operand(x, plan[0]) @ exact.T) <= tolerance(k)


@pytest.mark.parametrize("backend", ["triton", "auto"])
@pytest.mark.parametrize(("shape", "row_counts"), table_rows("grouped"))
def test_every_shipped_grouped_tile(backend, shape, row_counts):
    n, k = map(int, shape.split("x"))
    q = quantize(weights(4, n, k, device=DEVICE))
    packed, exact = pack(q, "folded", backend), decode(q)
    for rows in row_counts:
        counts = [rows, 0, 3 * rows, 1]
        x = activations(sum(counts), k, torch.bfloat16, device=DEVICE)
        y = grouped_gemm(x, packed, torch.tensor(counts, device=DEVICE))
        want = grouped_matmul(operand(x, "folded"), exact, counts)
        assert worst_row_error(y, want) <= tolerance(k)


@pytest.mark.parametrize("plan", PLANS, ids="/".join)
def test_offsets_past_two_billion_elements(plan):
    one = weights(1, 4096, 4096, device=DEVICE)
    w = torch.zeros(130, 4096, 4096, dtype=torch.bfloat16, device=DEVICE)
    w[-1:] = one
    x = activations(3, 4096, torch.bfloat16, device=DEVICE)
    counts = torch.tensor([0] * 129 + [3], device=DEVICE)
    y = grouped_gemm(x, pack(quantize(w), *plan), counts)
    want = operand(x, plan[0]) @ decode(quantize(one))[0].T
    assert worst_row_error(y, want) <= tolerance(4096)


@pytest.mark.parametrize("compute", ["folded", "exact", "weight-only"])
@pytest.mark.parametrize(("n", "k"), [(6144, 2560), (2560, 9728), (130, 96), (1024, 28672)])
def test_a_batch_invariant_row_ignores_the_batch(compute, n, k):
    packed = pack(quantize(weights(n, k, device=DEVICE)), compute, "batch-invariant")
    x = activations(4100, k, torch.bfloat16, device=DEVICE)
    whole = linear(x, packed)
    for rows in (1, 9, 17, 33, 65, 129, 257, 513, 1025):
        assert torch.equal(linear(x[-rows:], packed), whole[-rows:]), rows


@pytest.mark.parametrize("compute", ["folded", "exact", "weight-only"])
def test_batch_invariant_experts_ignore_the_batch(compute):
    shapes = [(32, 1536, 2048), (32, 2048, 768)]
    packed = [
        pack(quantize(weights(*s, device=DEVICE)), compute, "batch-invariant") for s in shapes
    ]
    x, choices = (
        activations(2100, 2048, torch.bfloat16, device=DEVICE),
        routes(2100, 32, 8, 0, device=DEVICE),
    )
    whole = fused_moe(x, *packed, *choices)
    for rows in (1, 9, 33, 65, 129, 257, 513):
        part = fused_moe(x[-rows:], *packed, *(c[-rows:] for c in choices))
        assert torch.equal(part, whole[-rows:]), rows
