"""The launch structs: C must agree with abi.py, and Python must fill each field with its value."""

from collections import defaultdict
from types import SimpleNamespace
from unittest.mock import ANY

import pytest
import torch
from torch._subclasses import FakeTensor, FakeTensorMode

from mxfp8_kernels.core import device
from mxfp8_kernels.core.operands import (
    Activation,
    Experts,
    Norm,
    Operand,
    Projection,
    Router,
    Routing,
    TopK,
)
from mxfp8_kernels.cuda import abi, jit, toolchain
from mxfp8_kernels.cuda.cutlass import blockwise
from mxfp8_kernels.cuda.hopper import (
    dense,
    gemv,
    gemv_library,
    grouped,
    grouped_library,
    library,
    router,
    routing,
    rows,
)
from mxfp8_kernels.formats import MAX_FAST_ACCUMULATION

BF16 = torch.bfloat16
STREAM, SM_COUNT = 77, 132
CLAMPED = Activation(alpha=3.0, gate_limit=4.0, result_limit=5.0, up_limit=6.0, up_offset=7.0)
CLAMPED_GATE = abi.GATE.pack(2, 1.5, 0.0, 4.0, 5.0, 6.0, 7.0)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ("int pairs, top_k,", "int top_k, pairs,", "abi.py in the offset of top_k"),
        ("int pairs, top_k,", "unsigned pairs; int top_k,", "abi.py in the type of pairs"),
        ("id_bytes, device;", "id_bytes, device, a, b;", "abi.py in its size"),
        ("id_bytes, device;", "id_bytes, device, in_padding;", "check_field_count"),
    ],
)
def test_a_changed_field_does_not_compile(before, after, message):
    source = (library.SOURCES / "route.cu").read_text()
    assert source.count(before) == 1
    files = {
        "route.cu": source.replace(before, after),
        "common.cuh": (jit.SHARED_SOURCES / "common.cuh").read_text(),
    }
    with pytest.raises(toolchain.BuildError, match=message):
        jit.build("x", files | abi.ROUTE.checks())


@pytest.mark.parametrize(
    ("call", "build"),
    [
        *((call, library.library_file) for call in (abi.DENSE, abi.ROWS, abi.ROUTE)),
        *((call, gemv_library.library_file) for call in (abi.GEMV, abi.EXPERTS, abi.ROUTER)),
        (abi.GROUPED, grouped_library.library_file),
        (abi.COLLECTIVE, lambda dtype: blockwise.library_file(90, dtype)),
    ],
    ids=["dense", "rows", "route", "gemv", "experts", "router", "grouped", "collective"],
)
def test_the_checks_are_in_each_build_and_in_its_cache_key(call, build, monkeypatch):
    sources = {}
    monkeypatch.setattr(jit, "_compile", lambda nvcc, target, files, *rest: sources.update(files))
    first = build(BF16)
    (name,) = call.checks()
    assert name in sources and any(f'#include "{name}"' in text for text in sources.values())
    assert build(BF16) == first
    monkeypatch.setitem(call.fields, "device", "unsigned")
    assert build(BF16) != first


def tensor(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="cuda:0")


@pytest.fixture
def check_launch(monkeypatch):
    """Runs launchers on fake GPU tensors, and compares the last struct with the expected fields."""
    launches, addresses = [], defaultdict(lambda: 256 * (1 + len(addresses)))
    functions = library.Library(*[launches.append] * 3)
    few = gemv_library.Library(*[launches.append] * 3)
    for module in (dense, gemv, grouped, router, routing, rows):
        loaded = {grouped: launches.append, gemv: few, router: few}.get(module, functions)
        monkeypatch.setattr(module, "load", lambda *_, loaded=loaded: loaded)
        monkeypatch.setattr(module, "current_stream", lambda _: STREAM)
    monkeypatch.setattr(device, "describe", lambda _: SimpleNamespace(sm_count=SM_COUNT))
    monkeypatch.setattr(FakeTensor, "data_ptr", lambda self: addresses[id(self)])

    def check(call, **expected):
        expected = {k: v.data_ptr() if torch.is_tensor(v) else v for k, v in expected.items()}
        actual = dict(zip(call.fields, call.layout.unpack(launches[-1]), strict=True))
        assert actual == expected | {"stream": STREAM, "device": 0}

    with FakeTensorMode():
        yield check


def test_the_dense_launch_fills_each_field(check_launch):
    x, bias = Operand(tensor(3, 256), tensor(3)), tensor(192)
    weight = SimpleNamespace(data=tensor(192, 256), scales=tensor(192))
    out, rest = dense.dense_gemm_split_output(x, weight, bias, BF16, range(10, 20), 64)
    check_launch(
        abi.DENSE, x=x.values, x_scales=x.scales, w=weight.data, w_scales=weight.scales, bias=bias,
        out=out, out_rest=rest, m=3, n=192, k=256, gate=bytes(32), cut=64, sm_count=SM_COUNT,
        max_accumulation=MAX_FAST_ACCUMULATION, groups=10, width=11, tokens_as_a=12, stages=13,
        split_k=14, cluster_n=15, cluster_m=16, passes=17, ctas_per_sm=18, lookahead=19,
    )  # fmt: skip


def test_the_grouped_launch_fills_each_field(check_launch):
    x, bias, ends, tokens = Operand(tensor(3, 256), tensor(3)), tensor(5, 192), tensor(5), tensor(6)
    weight = SimpleNamespace(data=tensor(5, 192, 256), scales=tensor(5, 192))
    projection = Projection(weight, bias, "first", CLAMPED)
    out = grouped.grouped_gemm(x, projection, Routing(5, ends, tokens), BF16, range(10, 18))
    check_launch(
        abi.GROUPED, x=x.values, x_scales=x.scales, w=weight.data, w_scales=weight.scales,
        bias=bias, out=out, routes=ends, gather=tokens, rows=6, experts=5, n=192, k=256, id_bytes=0,
        repeat=1, routed_earlier=0, gate=CLAMPED_GATE, sm_count=SM_COUNT,
        max_accumulation=MAX_FAST_ACCUMULATION, groups=10, slabs=11, widest=12, capacity=13,
        shared_kib=14, ctas_per_sm=15, prefetch_mib=16, cluster=17, masked_rows=0,
    )  # fmt: skip


@pytest.mark.parametrize(("place", "shape"), [("alone", (6, 192)), ("second", (5, 7, 192))])
def test_only_the_second_gemm_writes_the_masked_layout(check_launch, place, shape):
    x, ends = Operand(tensor(6, 256), tensor(6)), tensor(5)
    weight = SimpleNamespace(data=tensor(5, 192, 256), scales=tensor(5, 192))
    projection, routes = Projection(weight, None, place), Routing(5, ends, capacity=7)
    assert grouped.grouped_gemm(x, projection, routes, BF16, range(10, 18)).shape == shape


def test_the_quantizer_launch_fills_each_field(check_launch):
    x = torch.empty_strided((3, 256), (512, 1), dtype=BF16, device="cuda:0")
    norm = Norm(tensor(256), 0.5, tensor(3, 256), tensor(3, 256), 1.5)
    values, scales = rows.quantize_rows(x, norm)
    check_launch(
        abi.ROWS, x=x, residual=norm.residual, weight=norm.weight, normalized=norm.out,
        values=values, scales=scales, stride=512, rows=3, k=256, epsilon=0.5,
        offset=1.5,
    )  # fmt: skip


def test_the_routing_launch_fills_each_field(check_launch):
    ids = tensor(3, 2, dtype=torch.int64)
    result = routing.route(ids, 5, BF16)
    check_launch(
        abi.ROUTE, ids=ids, ends=result.ends, tokens=result.tokens, rows=result.rows,
        pairs=6, top_k=2, experts=5, id_bytes=8,
    )  # fmt: skip


def test_the_gemv_launch_fills_each_field(check_launch):
    x, bias = torch.empty_strided((3, 256), (512, 1), dtype=BF16, device="cuda:0"), tensor(192)
    weight = SimpleNamespace(data=tensor(192, 256), scales=tensor(192), compute="folded")
    norm = Norm(tensor(256), 0.5, tensor(3, 256), offset=1.5)
    out, total = gemv.linear(x, weight, bias, norm, CLAMPED)
    check_launch(
        abi.GEMV, x=x, residual=norm.residual, norm_weight=norm.weight, sum=total, w=weight.data,
        w_scales=weight.scales, bias=bias, out=out, stride=512, m=3, n=192, k=256,
        gate=CLAMPED_GATE, block_scaled=0, sm_count=SM_COUNT, epsilon=0.5, offset=1.5,
    )  # fmt: skip


def test_the_experts_launch_fills_each_field(check_launch):
    w13, w2 = (
        SimpleNamespace(data=tensor(*shape), scales=tensor(5), compute="weight-only")
        for shape in ((5, 256, 384), (5, 384, 128))
    )
    x, weights, ids = tensor(2, 384), tensor(2, 3), tensor(2, 3, dtype=torch.int64)
    out = gemv.experts(x, Experts(w13, w2, CLAMPED, 2.5), weights, ids)
    check_launch(
        abi.EXPERTS, x=x, w13=w13.data, w13_scales=w13.scales, w2=w2.data, w2_scales=w2.scales,
        ids=ids, weights=weights, hidden=ANY, out=out, stride=384, tokens=2, top_k=3, experts=5,
        width=384, inner=128, id_bytes=8, block_scaled=1, sm_count=SM_COUNT, scale=2.5,
        gate=CLAMPED_GATE,
    )  # fmt: skip


def test_the_router_launch_fills_each_field(check_launch):
    x, norm = tensor(3, 320), Norm(tensor(320), 0.5, tensor(3, 320), offset=1.5)
    top_k = TopK(6, True, False, 2.5, tensor(128), 4, 2, 7, 0.25)
    gate = Router(tensor(128, 320, dtype=torch.float32), False, top_k)
    got = router.route_tokens(x, norm, gate, True)
    check_launch(
        abi.ROUTER, x=x, residual=norm.residual, norm_weight=norm.weight, sum=got.residual,
        normalized=got.normalized, values=got.operand.values, scales=got.operand.scales,
        w=gate.weight, bias=top_k.bias, logits=got.logits, weights=got.choices[0],
        ids=got.choices[1], stride=320, m=3, experts=128, k=320, per_cluster=1, cluster=8,
        float_weights=1, float_logits=0, top_k=6, sigmoid=1, renormalize=0, groups=4, top_groups=2,
        shared_experts=7, epsilon=0.5, offset=1.5, scale=2.5, shared_weight=0.25,
    )  # fmt: skip


@pytest.mark.parametrize("sm_count", [16, 114, 132])
def test_a_routers_cluster_has_two_ctas_or_more(sm_count):
    plans = [router.clusters(1, experts, 2048, sm_count) for experts in range(1, 600)]
    assert min(plan[0] for plan in plans if plan) == 2
