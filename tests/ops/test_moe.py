import math

import pytest
import torch

from mxfp8_kernels import MXTensor, fused_moe, grouped_gemm, pack, quantize, reference
from mxfp8_kernels.backends.registry import BACKENDS, Plan
from mxfp8_kernels.core.layouts import Rows
from mxfp8_kernels.core.operands import SWIGLU, Activation, Experts, Projection
from mxfp8_kernels.core.packed import write_rows
from mxfp8_kernels.ops.moe import moe_forward
from mxfp8_kernels.ops.moe_lora import Adapters, moe_forward_with_lora
from mxfp8_kernels.ops.moe_masked import masked_experts
from mxfp8_kernels.ops.packing import allocate
from support.formulas import ALPHA, FORMULAS, every_epilogue
from support.numerics import (
    activations,
    decode,
    grouped_matmul,
    is_swiglu_of,
    mixture,
    operand,
    randn,
    routes,
    swiglu,
    tolerance,
    weights,
    worst_row_error,
)
from support.targets import DEVICE, DTYPES, INTERPRETED, ON_GPU

GROUPS = [([0, 1, 17, 0, 3], 48, 96), ([0, 0, 70], 80, 256), ([0, 0], 32, 32)]
# Tokens, experts, top k, hidden, intermediate. The first two cases have too few pairs to sort.
LAYERS = [(1, 8, 2, 64, 32), (2, 32, 2, 64, 64), (19, 5, 3, 160, 96)]
MASKED_LAYERS = [(19, 5, 3, 160, 96), (14, 2, 3, 64, 32)]
if not INTERPRETED:
    GROUPS += [([0, 1, 257, 2049, 0, 3, 128, 129], 256, 256)]
if ON_GPU:
    GROUPS += [([3, 0, 200, 41], 1024, 14336), ([1, 0, 2, 0] * 64, 256, 512)]
    GROUPS += [([0] * 100 + [5000] + [0] * 27, 272, 160), ([*range(1023)], 256, 32)]
    LAYERS += [(t, 128, 8, 2048, 768) for t in (1, 32, 300, 2500)]
    LAYERS += [(40, 8, 2, 2688, 1856), (700, 8, 2, 2688, 928), (4, 256, 8, 7168, 256)]
    LAYERS += [(600, 256, 8, 512, 256), (3000, 8, 2, 512, 4352)]
    MASKED_LAYERS += [(1024, 16, 4, 2048, 768), (64, 4, 2, 9216, 256)]


@pytest.mark.parametrize(("counts", "n", "k"), GROUPS)
def test_grouped_gemm(plan, dtype, counts, n, k):
    q = quantize(weights(len(counts), n, k, device=DEVICE))
    x = activations(sum(counts) + 2, k, dtype, device=DEVICE)
    y = grouped_gemm(x, pack(q, *plan), torch.tensor(counts, device=DEVICE))
    want = grouped_matmul(operand(x[:-2], plan[0]), decode(q), counts)
    assert y.dtype == dtype
    assert worst_row_error(y[:-2], want) <= tolerance(k)
    assert (y[-2:] == 0).all()


@pytest.mark.parametrize("counts", [[3, 3], [5, -1], [2**63 - 1, 2**63 - 1]])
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
def test_routing_is_a_stable_sort_with_skipped_pairs_last(plan, ids_dtype, tokens, top_k):
    ids = torch.randint(-1, 7, (tokens, top_k), generator=torch.Generator().manual_seed(0))
    routing = BACKENDS[plan[1]].grouped.route(ids.to(DEVICE, ids_dtype), 6, DTYPES[0])
    flat = [6 if expert < 0 else expert for expert in ids.flatten().tolist()]
    order = sorted(range(len(flat)), key=flat.__getitem__)
    row_of = {pair: row for row, pair in enumerate(order) if flat[pair] < 6}
    assert routing.ends.tolist() == [sum(e <= last for e in flat) for last in range(6)]
    assert routing.tokens.tolist() == [slot // top_k for slot in order]
    assert routing.rows.flatten().tolist() == [row_of.get(s, -1) for s in range(len(flat))]


@pytest.mark.parametrize("index", range(len(FORMULAS)))
def test_activation_feeds_the_second_gemm(plan, index):
    activation, formula = list(FORMULAS.items())[index]
    x = randn(9, 800 * (1 + activation.gated), dtype=DTYPES[0], device=DEVICE)
    x[8, 0] = math.nan
    values, scales = BACKENDS[plan[1]].quantizer.operand(x, plan[0], activation)
    if scales is not None and scales.ndim == 2:
        got = decode(MXTensor(values, scales))
    else:
        got = values.double() * (1 if scales is None else scales[:, None])
    want = formula(x[:8].double())
    want = operand(want.to(x.dtype) if plan[0] == "weight-only" else want, plan[0])
    assert worst_row_error(got[:8], want) <= tolerance(800)
    assert got[8].isnan().any()


def layer(plan, experts, hidden, intermediate):
    """Quantized by the reference, which gives the same bytes: Triton's interpreter is slow."""
    shapes = {1: (experts, 2 * intermediate, hidden), 20: (experts, hidden, intermediate)}
    stacks = [
        reference.quantize(weights(*s, seed=seed, device=DEVICE)) for seed, s in shapes.items()
    ]
    packed = [allocate(q.shape, Plan(*plan), DEVICE) for q in stacks]
    for q, weight in zip(stacks, packed, strict=True):
        stored = reference.fold(q) if plan[0] == "folded" else q
        data = stored.data.flatten(0, 1)
        write_rows(weight, 0, Rows(data, stored.scales.view(len(data), -1)))
    if ON_GPU:
        torch.cuda.synchronize()  # as `pack` does
    return packed, [decode(q) for q in stacks]


@every_epilogue
def test_the_first_gemm_applies_an_activation(plan, activation):
    backend, dtype = BACKENDS[plan[1]], DTYPES[0]
    if not backend.grouped.fuses_activation:
        pytest.skip("this backend applies it in the quantizer")
    (w13, _), (exact13, _) = layer(plan, 3, 128, 64)
    x, ids = 4 * activations(9, 128, dtype, device=DEVICE), routes(9, 3, 2, device=DEVICE)[1]
    routing, counts = backend.grouped.route(ids, 3, dtype), ids.flatten().bincount().tolist()
    up = Projection(w13, None, "first", activation)
    got = backend.grouped.gemm(backend.quantizer.operand(x, plan[0]), up, routing, dtype)
    want = grouped_matmul(operand(x, plan[0])[routing.tokens], exact13, counts)
    assert worst_row_error(got, FORMULAS[activation](want)) <= tolerance(128)


@pytest.mark.parametrize(("tokens", "experts", "top_k", "hidden", "intermediate"), LAYERS)
def test_fused_moe(plan, dtype, tokens, experts, top_k, hidden, intermediate):
    """Each step against float64 on that step's own input, then the whole against the steps.

    End to end, a last-bit difference after the first GEMM flips roundings before the second.
    """
    (w13, w2), (exact13, exact2) = layer(plan, experts, hidden, intermediate)
    x = activations(tokens, hidden, dtype, device=DEVICE)
    topk_weights, ids = routes(tokens, experts, top_k, device=DEVICE)
    y = fused_moe(x, w13, w2, topk_weights, ids, routed_scaling_factor=2.5)

    quantizer, grouped = BACKENDS[w13.backend].quantizer, BACKENDS[w13.backend].grouped
    routing = grouped.route(ids, experts, dtype)
    counts = ids.flatten().bincount(minlength=experts).tolist()
    gate_up, inner = (
        grouped.gemm(
            quantizer.operand(x, plan[0]), Projection(w13, None, "first", fused), routing, dtype
        )
        for fused in (None, SWIGLU if grouped.fuses_activation else None)
    )
    want = grouped_matmul(operand(x, plan[0])[routing.tokens], exact13, counts)
    assert worst_row_error(gate_up, want) <= tolerance(hidden)
    if grouped.fuses_activation:
        assert is_swiglu_of(inner, gate_up)
    else:  # the quantizer applies it, in float32
        inner = swiglu(gate_up.float())
    down = grouped_matmul(operand(inner, plan[0]), exact2, counts)
    want = 2.5 * (down[routing.rows] * topk_weights[..., None]).sum(1)
    assert y.dtype == dtype
    assert worst_row_error(y, want) <= tolerance(intermediate)

    # The error against unquantized activations is no more than the mode's quantization explains.
    ideal = 2.5 * mixture(x, exact13, exact2, topk_weights, ids)
    twin = 2.5 * mixture(
        x, exact13, exact2, topk_weights, ids, rounded=lambda v: operand(v, plan[0])
    )
    assert (y - ideal).norm() <= 1.1 * (twin - ideal).norm() + 2 * tolerance(hidden) * ideal.norm()
    assert torch.equal(y, fused_moe(x, w13, w2, topk_weights, ids, routed_scaling_factor=2.5))


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("option", ["plain", "biases", "alpha and biases", "weights on input"])
def test_options_reach_the_kernels(plan, tokens, option):
    (w13, w2), exact = layer(plan, 4, 96, 64)
    x = randn(tokens, 96, dtype=DTYPES[0], device=DEVICE)
    topk_weights, ids = routes(tokens, 4, 3, device=DEVICE)
    ids[0, 1] = -1 if option == "plain" else 4
    biases = randn(4, 128, seed=5, device=DEVICE), 0.1 * randn(4, 96, seed=6, device=DEVICE)
    biases = biases if "biases" in option else (None, None)
    activation, on_input = ALPHA if "alpha" in option else Activation(), "input" in option
    y = moe_forward(x, Experts(w13, w2, activation, 2.0, on_input, *biases), topk_weights, ids)

    def rounded(v):
        return operand(v.to(x.dtype), plan[0])

    want = mixture(x, *exact, topk_weights, ids, FORMULAS[activation], rounded, biases, on_input)
    # Last-bit differences flip some roundings to E4M3. Ignoring any option gives an error over 0.3.
    assert worst_row_error(y, 2 * want) <= (0.01 if plan[0] == "weight-only" else 0.08)


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("activation", [Activation(), ALPHA._replace(interleaved=True)])
def test_lora_adds_to_both_projections(plan, tokens, activation):
    (w13, w2), (exact13, exact2) = layer(plan, 4, 96, 64)
    x = randn(tokens, 96, dtype=DTYPES[0], device=DEVICE)
    topk_weights, ids = routes(tokens, 4, 3, device=DEVICE)
    ids[0, 1] = -1
    delta13, delta2, activated = exact13.roll(1, 0), exact2.roll(1, 1), []

    def gate_up(x, out):
        delta = torch.einsum("th,tknh->tkn", x.double(), delta13[ids])
        out.copy_((out + delta).masked_fill(ids[..., None] < 0, torch.nan))

    def down(inner, out):
        activated.append(inner.masked_fill(ids.view(-1, 1) < 0, 0))
        delta = torch.einsum("tki,tkhi->tkh", inner.double().unflatten(0, ids.shape), delta2[ids])
        out += (delta * topk_weights[..., None]).masked_fill(ids[..., None] < 0, 0).to(out.dtype)

    experts = Experts(w13, w2, activation, 2.0)
    y = moe_forward_with_lora(x, experts, topk_weights, ids, Adapters(gate_up, down))

    def project(rows, base, delta):
        """One row for each pair. Only the base rounds its activations."""
        parts = (operand(rows, plan[0]), base), (rows.double(), delta)
        return sum(torch.einsum("pk,pnk->pn", a, w[ids.flatten()]) for a, w in parts)

    # Each step on its own input, so that a flipped rounding cannot pass from one to the next.
    (inner,), kept = activated, ids.flatten() >= 0
    want = FORMULAS[activation](project(x.repeat_interleave(3, 0), exact13, delta13))
    assert worst_row_error(inner[kept], want[kept]) <= 0.02
    want = project(inner, exact2, delta2).view(tokens, 3, -1) * topk_weights[..., None]
    assert worst_row_error(y, 2 * want.sum(1)) <= 0.01


def dispatched(x, ids, experts):
    """The masked layout with NaN for padding, its counts, and which rows hold which tokens."""
    chosen = (ids[None] == torch.arange(experts, device=DEVICE)[:, None, None]).any(2)
    real = torch.arange(len(x), device=DEVICE) < chosen.sum(1, keepdim=True)
    masked = x.new_full((experts, *x.shape), torch.nan)
    masked[real] = x[chosen.nonzero()[:, 1]]
    return masked, chosen.sum(1).int(), real, chosen.nonzero()


@pytest.mark.parametrize("activation", [Activation(), ALPHA])
@pytest.mark.parametrize(("tokens", "experts", "top_k", "hidden", "intermediate"), MASKED_LAYERS)
def test_masked_experts_equal_the_plain_layer(
    plan, activation, tokens, experts, top_k, hidden, intermediate
):
    stacks = Experts(*layer(plan, experts, hidden, intermediate)[0], activation, 2.0)
    x = activations(tokens, hidden, DTYPES[0], device=DEVICE)
    _, ids = routes(tokens, 2 * experts, top_k, device=DEVICE)  # half are another rank's
    masked, counts, real, pairs = dispatched(x, ids.masked_fill(ids == 1, -1), experts)
    y = masked_experts(masked, stacks, counts, top_k, 2)
    ones = torch.ones((len(pairs), 1), device=DEVICE)
    want = moe_forward(x[pairs[:, 1]], stacks._replace(scale=1.0), ones, pairs[:, :1])
    assert worst_row_error(y[real], want.double()) <= tolerance(intermediate)
    assert y[~real].isnan().all()  # as `poisoned_outputs` left it
    assert masked_experts(masked, stacks, counts * 0, top_k, 2).isnan().all()


@pytest.mark.skipif(not ON_GPU, reason="CUDA graphs need a GPU")
def test_a_graph_of_masked_experts_replays_with_other_counts(plan):
    stacks, x = (
        Experts(*layer(plan, 8, 512, 256)[0]),
        activations(300, 512, DTYPES[0], device=DEVICE),
    )
    batches = [dispatched(x, routes(300, n, 4, device=DEVICE)[1], 8) for n in (256, 8, 64)]
    masked, counts = (tensor.clone() for tensor in batches[0][:2])
    masked_experts(masked, stacks, counts, 4, 4)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = masked_experts(masked, stacks, counts, 4, 4)
    for other, other_counts, real, _ in batches:
        masked.copy_(other), counts.copy_(other_counts)
        graph.replay()
        assert torch.equal(y[real], masked_experts(other, stacks, other_counts, 4, 4)[real])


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
        mixture(x, *exact, *chosen, FORMULAS[Activation(name)], lambda v: operand(v, plan[0]))
        for name in ("gelu", "silu")
    )
    assert (y - gelu).norm() < 0.5 * (y - silu).norm()
