"""The public functions give the same bits from any thread, under autocast and when compiled."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mxfp8_kernels import (
    blockwise_grouped_gemm,
    fold,
    fused_moe,
    grouped_gemm,
    linear,
    pack,
    pack_weight_only,
    per_token_group_quant,
    quantize,
)
from support.numerics import activations, as_bytes, randn, routes, weights
from support.targets import DEVICE, INTERPRETED, ON_GPU

pytestmark = pytest.mark.skipif(INTERPRETED, reason="nothing here depends on the kernels")
ROWS = (5, 1100) if ON_GPU else (5,)  # large inputs go to torch's own matmul in some backends
COMPILER = "inductor" if ON_GPU else "aot_eager"


def in_new_thread(function):
    def call(x):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, x).result()

    return call


def under_autocast(dtype):
    return lambda function: torch.autocast(DEVICE.type, dtype)(function)


def compiled(function):
    torch.compiler.reset()
    function = torch.compile(function, backend=COMPILER)
    return lambda x: function(x.detach().requires_grad_())


@pytest.fixture(
    params=[in_new_thread, under_autocast(torch.bfloat16), under_autocast(torch.float16), compiled],
    ids=["thread", "autocast-bf16", "autocast-fp16", "compiled"],
)
def check(request):
    def check(function):
        for rows in ROWS:
            x = activations(rows, 128, torch.bfloat16, device=DEVICE)
            want = function(x)
            for got, wanted in zip(request.param(function)(x), want, strict=True):
                assert (got.dtype, got.stride()) == (wanted.dtype, wanted.stride())
                assert torch.equal(as_bytes(got), as_bytes(wanted)) and not got.requires_grad

    return check


def test_gemms(plan, check):
    shapes = [(128, 128), (4, 256, 128), (4, 128, 128)]
    dense, w13, w2 = (pack(quantize(weights(*shape, device=DEVICE)), *plan) for shape in shapes)
    bias = randn(128, device=DEVICE).requires_grad_()
    counts = torch.tensor([2, 0, 1, 2], device=DEVICE)
    choices = routes(max(ROWS), 4, 2, device=DEVICE)
    choices[0].requires_grad_()
    # One at a time, since the first call in a thread may give the next its CUDA context.
    check(lambda x: [linear(x, dense, bias)])
    check(lambda x: [fused_moe(x, w13, w2, *(choice[: len(x)] for choice in choices))])
    check(lambda x: [grouped_gemm(x, w2, counts)])


def test_quantizers_and_packing(check):
    def run(x):
        q, by_columns = quantize(x), per_token_group_quant(x, 32, column_major_scales=True)
        packed = pack(q), pack_weight_only(q.data, q.scales)
        values = [tensor.dequantize() for tensor in (q, fold(q), *packed)]
        return [q.data, q.scales, *by_columns, *values]

    check(run)


@pytest.mark.skipif(ON_GPU, reason="its kernel takes minutes to build, and has no matmul of torch")
def test_the_blockwise_gemm(check):
    w, counts = randn(2, 128, 128).to(torch.float8_e4m3fn), torch.tensor([2, 3])
    scales = randn(2, 1, 1).abs()
    check(lambda x: [blockwise_grouped_gemm(*per_token_group_quant(x), w, scales, counts)])
