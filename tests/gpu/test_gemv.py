"""Hopper's kernels for a few tokens, against float64."""

import pytest
import torch
import torch.nn.functional as F

from mxfp8_kernels import pack, quantize, reference
from mxfp8_kernels.backends.hopper_gemv import HOPPER_GEMV as GEMV
from mxfp8_kernels.core import device
from mxfp8_kernels.host import SWIGLU, Experts, Norm, Router, TopK
from support import numerics
from support.formulas import ALPHA, EPILOGUES, FORMULAS
from support.numerics import activations, operand, randn, routes, worst_row_error
from support.targets import DEVICE, DTYPES

pytestmark = [
    pytest.mark.skipif(device.describe(DEVICE).sm != 90, reason="needs Hopper"),
    pytest.mark.usefixtures("poisoned_outputs"),
]
every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=["bf16", "fp16"])
every_mode = pytest.mark.parametrize("compute", ["folded", "weight-only"])


def packed(compute, *shape, seed=1):
    """A weight, and its values."""
    weight = pack(quantize(numerics.weights(*shape, seed=seed, device=DEVICE)), compute)
    return weight, weight.dequantize(torch.float64)


def norm_for(x, has_residual=True):
    gain = (1 + randn(x.shape[1], seed=2, device=DEVICE) / 2).to(x.dtype)
    residual = activations(*x.shape, x.dtype, 5, DEVICE) if has_residual else None
    return Norm(gain, 1e-5, residual, offset=float(len(x) in (3, 4)))


def check_norm(x, norm, residual):
    """Returns the norm's result in float64."""
    total = x.double() + (0 if norm.residual is None else norm.residual)
    assert residual is None if norm.residual is None else torch.equal(residual, total.to(x.dtype))
    return F.rms_norm(total, x.shape[1:], norm.weight.double() + norm.offset, norm.epsilon)


@every_dtype
@every_mode
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [
        *((1, 16, 128), (4, 48, 384), (3, 2128, 4096), (2, 5120, 2048), (1, 2560, 9728)),
        *((1, 19456, 2560), (1, 32, 16384), (2, 152064, 256)),
    ],
)
def test_linear(dtype, compute, m, n, k):
    (weight, values), x = packed(compute, n, k), activations(m, 2 * k, dtype, device=DEVICE)[:, :k]
    assert GEMV.takes_linear(x, weight)
    for bias in (None, randn(n + 1, dtype=dtype, device=DEVICE)[1:]):
        want = operand(x, compute) @ values.T + (0 if bias is None else bias)
        for activation in (None, *EPILOGUES):
            got, _ = GEMV.linear(x, weight, bias, None, activation)
            assert worst_row_error(got, FORMULAS[activation](want) if activation else want) < 4e-3
            assert torch.equal(got, GEMV.linear(x, weight, bias, None, activation)[0])


@every_dtype
@every_mode
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.parametrize(("m", "k"), [(1, 128), (4, 2048), (3, 640), (2, 2560), (1, 8192)])
def test_linear_after_a_norm(dtype, compute, has_residual, m, k):
    (weight, values), x = packed(compute, 2560, k), activations(m, k, dtype, device=DEVICE)
    x[0] *= 1e-3  # where epsilon matters
    norm = norm_for(x, has_residual)
    assert GEMV.takes_linear(x, weight, norm)
    got, residual = GEMV.linear(x, weight, None, norm)
    # The router's kernel has the same prologue, and shows its result.
    normalized = GEMV.router(x[:1], norm._replace(residual=None), gate(32, k, dtype), False)[0]
    want = check_norm(x, norm, residual).to(dtype)
    if not has_residual:
        assert worst_row_error(got[:1], operand(normalized, compute) @ values.T) < 4e-3
    # A last bit of the norm can change how an element is quantized.
    assert worst_row_error(got, operand(want, compute) @ values.T) < 1e-2


@every_mode
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_spoils_its_row_alone(compute, bad):
    x = activations(3, 256, torch.bfloat16, device=DEVICE)
    x[1, 7] = bad
    for norm in (None, norm_for(x)):
        got, _ = GEMV.linear(x, packed(compute, 64, 256)[0], None, norm)
        assert got.isnan().sum(1).tolist() == [0, 64, 0]


@every_dtype
@every_mode
@pytest.mark.parametrize(("ids_dtype", "activation"), [(torch.int32, SWIGLU), (torch.int64, ALPHA)])
@pytest.mark.parametrize(
    ("tokens", "top_k", "width", "inner"),
    [(1, 1, 128, 128), (1, 8, 2048, 768), (2, 8, 2048, 768), (1, 9, 7168, 256), (5, 3, 384, 640)],
)
def test_experts(dtype, compute, ids_dtype, activation, tokens, top_k, width, inner):
    (w13, first), (w2, second) = (
        packed(compute, 12, 2 * inner, width),
        packed(compute, 12, width, inner),
    )
    x, layer = activations(tokens, width, dtype, device=DEVICE), Experts(w13, w2, activation, 2.5)
    weights, ids = routes(tokens, 12, top_k, device=DEVICE)
    assert GEMV.takes_experts(x, layer, weights)
    for skipped in (False, True):
        if skipped:
            ids[0, 0], ids[-1, -1], weights[0, 0] = -1, 12, torch.nan
        got = GEMV.experts(x, layer, weights, ids.to(ids_dtype))
        rounded = lambda values: operand(values.to(dtype), compute)  # noqa: E731
        want = 2.5 * numerics.mixture(x, first, second, weights, ids, FORMULAS[activation], rounded)
        assert worst_row_error(got, want) < (2e-2 if compute == "folded" else 5e-3)
        assert torch.equal(got, GEMV.experts(x, layer, weights, ids.to(ids_dtype)))


def gate(experts, k, dtype, top_k=None, float_logits=False):
    return Router(
        (randn(experts, k, seed=4, device=DEVICE) * k**-0.5).to(dtype), float_logits, top_k
    )


def biased(experts, **options):
    return TopK(8, True, bias=randn(experts, seed=6, device=DEVICE) / 8, **options)


ROUTERS = {
    "qwen3": lambda dtype: gate(128, 2048, dtype, TopK(8)),
    "unnormalized": lambda dtype: gate(80, 320, dtype, TopK(4, renormalize=False, scale=2.0)),
    "qwen3-next": lambda dtype: gate(512, 2048, dtype, TopK(10)),
    "glm": lambda _: gate(160, 4096, torch.float32, biased(160, shared_experts=1), True),
    "deepseek": lambda dtype: gate(
        256,
        7168,
        dtype,
        biased(256, groups=8, top_groups=4, shared_experts=1, shared_weight=0.4),
        True,
    ),
    "one-lane groups": lambda dtype: gate(128, 64, dtype, biased(128, groups=32, top_groups=3)),
}


@every_dtype
@pytest.mark.parametrize("name", ROUTERS)
def test_router(dtype, name):
    router, tried = ROUTERS[name](dtype), 0
    for m in (1, 2, 3, 4, 7, 13, 32, 45, 64):
        x = activations(m, router.weight.shape[1], dtype, m, DEVICE)
        if not GEMV.takes_router(x, norm := norm_for(x, m != 2), router):
            continue
        got, tried = GEMV.router(x, norm, router, True), tried + 1
        rounding = 1.01 * torch.finfo(dtype).eps
        want = check_norm(x, norm, got.residual)
        torch.testing.assert_close(got.normalized.double(), want, rtol=rounding, atol=1e-7)
        quantized = got.operand.values.double() * got.operand.scales[:, None]
        assert torch.equal(quantized, operand(got.normalized, "folded"))
        logits = got.normalized.double() @ router.weight.double().T
        assert worst_row_error(got.logits, logits) < (1e-5 if router.float_logits else rounding)
        weights, ids = reference.top_experts(got.logits, router.top_k)
        assert torch.equal(got.choices[1], ids)
        torch.testing.assert_close(got.choices[0], weights, rtol=1e-5, atol=1e-7)
    assert tried >= 4


@pytest.mark.parametrize("name", ROUTERS)
@pytest.mark.parametrize("value", [0.0, torch.nan])
def test_a_token_of_padding_gets_distinct_and_valid_experts(name, value):
    router = ROUTERS[name](torch.bfloat16)
    x = torch.full((1, router.weight.shape[1]), value, dtype=torch.bfloat16, device=DEVICE)
    ids = GEMV.router(x, norm_for(x, False), router, False).choices[1][0, : router.top_k.k]
    assert len({*ids.tolist()} & {*range(len(router.weight))}) == router.top_k.k


def test_groups_that_split_a_lane_are_left_to_the_caller():
    router = gate(160, 128, torch.bfloat16, biased(160, groups=8, top_groups=3))
    x = activations(2, 128, torch.bfloat16, device=DEVICE)
    got = GEMV.router(x, norm_for(x), router, False)
    assert got.choices is None and got.logits.isfinite().all()


@every_mode
def test_graph_replays_of_a_chain_equal_its_steps_run_one_by_one(compute):
    """In a replay each kernel overlaps the one before it, so a missing wait would show."""
    dense, router = packed(compute, 2048, 2048)[0], ROUTERS["qwen3"](torch.bfloat16)
    layer = Experts(packed(compute, 128, 256, 2048)[0], packed(compute, 128, 2048, 128)[0])
    start = activations(2, 2048, torch.bfloat16, device=DEVICE)
    first_norm = norm_for(start)

    def chain(between):
        x, norm = start, first_norm
        for _ in range(6):
            x, residual = GEMV.linear(x, dense, None, norm)
            between()
            routed = GEMV.router(x, norm._replace(residual=residual), router, False)
            between()
            x = GEMV.experts(routed.normalized, layer, *routed.choices)
            norm = norm._replace(residual=routed.residual)
            between()
        return x

    chain(torch.cuda.synchronize)
    with pytest.MonkeyPatch.context() as patch, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        # Poisoning a buffer would put another kernel between the launches.
        patch.setattr(torch, "empty", torch._C._VariableFunctions.empty)
        got = chain(lambda: None)
    for seed in range(30):
        start.copy_(activations(2, 2048, torch.bfloat16, seed, DEVICE))
        graph.replay()
        assert torch.equal(got, chain(torch.cuda.synchronize))
