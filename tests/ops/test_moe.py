import pytest
import torch

from mxfp8_kernels import fused_moe, grouped_gemm, pack, quantize
from mxfp8_kernels.backends.selection import BACKENDS
from support.numerics import (
    activations,
    decode,
    grouped_product,
    mixture,
    operand,
    randn,
    routes,
    tolerance,
    weights,
    worst_row_error,
)
from support.targets import DEVICE, INTERPRETED, ON_GPU

GROUPS = [([0, 1, 17, 0, 3], 48, 96), ([0, 0, 70], 80, 256), ([0, 0], 32, 32)]
LAYERS = [(1, 8, 2, 64, 32), (19, 5, 3, 160, 96)]  # tokens, experts, top k, hidden, intermediate
if not INTERPRETED:
    GROUPS += [([0, 1, 257, 2049, 0, 3, 128, 129], 256, 256)]
if ON_GPU:
    GROUPS += [([3, 0, 200, 41], 1024, 14336), ([1, 0, 2, 0] * 64, 256, 512)]
    LAYERS += [(t, 128, 8, 2048, 768) for t in (1, 32, 300, 2500)]
    LAYERS += [(40, 8, 2, 2688, 1856), (700, 8, 2, 2688, 928)]


@pytest.mark.parametrize(("counts", "n", "k"), GROUPS)
def test_grouped_gemm(plan, dtype, counts, n, k):
    q = quantize(weights(len(counts), n, k, device=DEVICE))
    x = activations(sum(counts) + 2, k, dtype, device=DEVICE)
    y = grouped_gemm(x, pack(q, *plan), torch.tensor(counts, device=DEVICE))
    want = grouped_product(operand(x[:-2], plan[0]), decode(q), counts)
    assert y.dtype == dtype
    assert worst_row_error(y[:-2], want) <= tolerance(k)
    assert (y[-2:] == 0).all()


@pytest.mark.parametrize("counts", [[3, 3], [5, -1]])
def test_counts_that_do_not_fit_cannot_go_unnoticed(plan, dtype, counts):
    packed = pack(quantize(weights(2, 32, 32, device=DEVICE)), *plan)
    x, counts = activations(4, 32, dtype, device=DEVICE), torch.tensor(counts, device=DEVICE)
    if ON_GPU:
        assert grouped_gemm(x, packed, counts).isnan().all()
    else:
        with pytest.raises(ValueError, match="does not fit 4 rows"):
            grouped_gemm(x, packed, counts)


@pytest.mark.parametrize("ids_dtype", [torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize(("tokens", "top_k"), [(1, 1), (50, 3), (700, 2), (2100, 2)])
def test_routing_is_a_stable_sort_with_skipped_slots_last(plan, ids_dtype, tokens, top_k):
    ids = torch.randint(-1, 7, (tokens, top_k), generator=torch.Generator().manual_seed(0))
    routing = BACKENDS[plan[1]].route(ids.to(DEVICE, ids_dtype), 6)
    flat = [6 if expert < 0 else expert for expert in ids.flatten().tolist()]
    order = sorted(range(len(flat)), key=flat.__getitem__)
    row_of = {slot: row for row, slot in enumerate(order) if flat[slot] < 6}
    assert routing.ends.tolist() == [sum(e <= last for e in flat) for last in range(6)]
    assert routing.tokens.tolist() == [slot // top_k for slot in order]
    assert routing.rows.flatten().tolist() == [row_of.get(s, -1) for s in range(len(flat))]


@pytest.mark.parametrize("activation", ["silu", "gelu"])
def test_activation_feeds_the_second_gemm(plan, dtype, activation):
    q = quantize(weights(2, 256, 768, device=DEVICE))
    gate_up = randn(9, 2 * 768, dtype=dtype, device=DEVICE)
    ends = torch.tensor([4, 9], dtype=torch.int32, device=DEVICE)
    y = BACKENDS[plan[1]].grouped(gate_up, pack(q, *plan), ends, activation=activation)
    gate, up = gate_up.double().chunk(2, dim=-1)
    hidden = getattr(torch.nn.functional, activation)(gate) * up
    want = grouped_product(operand(hidden, plan[0]), decode(q), [4, 5])
    assert worst_row_error(y, want) <= tolerance(768)


def layer(plan, experts, hidden, intermediate):
    q13 = quantize(weights(experts, 2 * intermediate, hidden, device=DEVICE))
    q2 = quantize(weights(experts, hidden, intermediate, seed=20, device=DEVICE))
    return (pack(q13, *plan), pack(q2, *plan)), (decode(q13), decode(q2))


@pytest.mark.parametrize(("tokens", "experts", "top_k", "hidden", "intermediate"), LAYERS)
def test_fused_moe(plan, dtype, tokens, experts, top_k, hidden, intermediate):
    """Each step against float64 on that step's own input, then the whole against the steps.

    End to end, a last-bit difference after the first GEMM flips roundings before the second.
    """
    (w13, w2), (exact13, exact2) = layer(plan, experts, hidden, intermediate)
    x = activations(tokens, hidden, dtype, device=DEVICE)
    topk_weights, ids = routes(tokens, experts, top_k, device=DEVICE)
    y = fused_moe(x, w13, w2, topk_weights, ids, routed_scaling_factor=2.5)

    backend = BACKENDS[w13.backend]
    routing = backend.route(ids, experts)
    counts = ids.flatten().bincount(minlength=experts).tolist()
    gate_up = backend.grouped(x, w13, routing.ends, gather=routing.tokens)
    want = grouped_product(operand(x, plan[0])[routing.tokens], exact13, counts)
    assert worst_row_error(gate_up, want) <= tolerance(hidden)
    down = backend.grouped(gate_up, w2, routing.ends, activation="silu")
    want = 2.5 * (down.double()[routing.rows] * topk_weights[..., None]).sum(1)
    assert y.dtype == dtype
    assert worst_row_error(y, want) <= tolerance(intermediate)

    # As near to unrounded activations as the mode's own roundings allow.
    ideal = 2.5 * mixture(x, exact13, exact2, topk_weights, ids)
    twin = 2.5 * mixture(
        x, exact13, exact2, topk_weights, ids, rounded=lambda v: operand(v, plan[0])
    )
    assert (y - ideal).norm() <= 1.1 * (twin - ideal).norm() + 2 * tolerance(hidden) * ideal.norm()
    assert torch.equal(y, fused_moe(x, w13, w2, topk_weights, ids, routed_scaling_factor=2.5))


def test_skipped_ids_add_nothing(plan, dtype):
    (w13, w2), _ = layer(plan, 4, 64, 32)
    x = activations(6, 64, dtype, device=DEVICE)
    topk_weights, ids = routes(6, 4, 2, device=DEVICE)
    skipped = torch.tensor([[1, 1], [0, 1], [1, 0], [0, 0], [0, 1], [0, 0]], device=DEVICE).bool()
    want = fused_moe(x, w13, w2, topk_weights.masked_fill(skipped, 0), ids)
    garbage = topk_weights.masked_fill(skipped, torch.nan)
    assert torch.equal(fused_moe(x, w13, w2, garbage, ids.masked_fill(skipped, -1)), want)
    assert (fused_moe(x, w13, w2, topk_weights, torch.full_like(ids, -1)) == 0).all()
    assert fused_moe(x[:0], w13, w2, topk_weights[:0], ids[:0]).shape == (0, 64)


def test_gelu_reaches_the_kernels(plan, dtype):
    (w13, w2), exact = layer(plan, 4, 64, 32)
    x = randn(16, 64, dtype=dtype, device=DEVICE)
    chosen = routes(16, 4, 2, device=DEVICE)
    y = fused_moe(x, w13, w2, *chosen, activation="gelu")
    gelu, silu = (
        mixture(x, *exact, *chosen, name, lambda v: operand(v, plan[0]))
        for name in ("gelu", "silu")
    )
    assert (y - gelu).norm() < 0.5 * (y - silu).norm()
