"""Each backend's layout: against outside definitions, and when rewritten in parts."""

import random

import pytest
import torch

from mxfp8_kernels import MXTensor, quantize
from mxfp8_kernels.backends.deep_gemm import _weight_pair
from mxfp8_kernels.backends.registry import Plan
from mxfp8_kernels.core.packed import layout_for, write_rows
from mxfp8_kernels.formats import decode_scales
from mxfp8_kernels.ops.packing import allocate, encode_rows
from support.numerics import as_bytes, decode, weights, worst_row_error

CPU = torch.device("cpu")
SWIZZLED, BLOCKS = Plan("exact", "triton-mx"), Plan("folded", "deep_gemm")
PLANS = [SWIZZLED, BLOCKS, Plan("exact", "deep_gemm"), Plan("weight-only", "triton-a16")]
SHUFFLED = [Plan("exact", "flashinfer-trtllm"), Plan("exact", "flashinfer-gated")]


def write(packed, q, rows):
    part = MXTensor(q.data.flatten(0, -2)[rows], q.scales.flatten(0, -2)[rows])
    write_rows(packed, rows.start, encode_rows(part, packed))


def laid_out(q, plan):
    packed = allocate(tuple(q.shape), plan, CPU)
    write(packed, q, slice(0, q.shape[:-1].numel()))
    return packed


@pytest.mark.parametrize("plan", PLANS + SHUFFLED, ids="/".join)
@pytest.mark.parametrize("shape", [(400, 256), (3, 256, 128), (3, 130, 160)], ids=str)
def test_rewriting_in_parts_gives_a_fresh_weights_bytes_in_the_same_place(plan, shape):
    if plan.backend == "deep_gemm" and shape[-1] % 128:
        shape = (130, 384)
    if plan in SHUFFLED:
        shape = (*shape[:-2], shape[-2] // 32 * 32 + 32, shape[-1])
    old, new = (quantize(weights(*shape, seed=seed)) for seed in (1, 9))
    live, rng, rows = laid_out(old, plan), random.Random(0), new.shape[:-1].numel()
    addresses, step = (live.data.data_ptr(), live.scales.data_ptr()), layout_for(live).row_multiple
    live.scales.view(torch.uint8).fill_(0xFF)  # as released memory may come back, padding and all
    inner = range(step, rows, step)
    cuts = [0, *sorted(rng.sample(inner, min(5, len(inner)))), rows]
    for index in rng.sample(range(len(cuts) - 1), len(cuts) - 1):
        write(live, new, slice(*cuts[index : index + 2]))
    fresh = laid_out(new, plan)
    assert torch.equal(as_bytes(live.data), as_bytes(fresh.data))
    assert torch.equal(live.scales, fresh.scales)
    assert addresses == (live.data.data_ptr(), live.scales.data_ptr())
    assert worst_row_error(live.dequantize(), decode(new)) <= (1e-3 if plan == BLOCKS else 0)


@pytest.mark.parametrize("shape", [(128, 128), (130, 160), (3, 300, 1120)], ids=str)
def test_swizzled_scales_are_torchs_own(shape):
    from torch._vendor.quack.mx_utils import to_blocked

    q = quantize(weights(*shape))
    want = torch.cat([to_blocked(part) for part in q.scales.view(-1, *q.scales.shape[-2:])])
    assert torch.equal(laid_out(q, SWIZZLED).scales.flatten(), want)


@pytest.mark.parametrize("shape", [(130, 256), (3, 128, 384)], ids=str)
def test_deep_gemms_scales_are_as_it_packs_them(shape):
    from deep_gemm.utils.layout import _pack_fp32_into_ue8m0_fallback

    q = quantize(weights(*shape))
    got = _weight_pair(laid_out(q, Plan("exact", "deep_gemm")))[1]
    want = _pack_fp32_into_ue8m0_fallback(decode_scales(q.scales))
    assert torch.equal(got, want) and got.stride() == want.stride()


def test_folded_blocks_are_as_deep_gemm_quantizes_them():
    from deep_gemm.utils.math import per_block_cast_to_fp8

    q = quantize(weights(300, 384))
    packed, (data, scales) = laid_out(q, BLOCKS), per_block_cast_to_fp8(q.dequantize(), True)
    assert torch.equal(packed.scales, scales)
    assert torch.equal(as_bytes(packed.data), as_bytes(data))


@pytest.mark.parametrize("rows", [slice(0, 192), slice(192, 384)], ids=str)
def test_part_of_a_folded_block_is_refused_and_changes_nothing(rows):
    live = laid_out(quantize(weights(384, 128)), BLOCKS)
    before = live.dequantize()
    with pytest.raises(ValueError, match=f"rows {rows.start} to {rows.stop} .* deep_gemm"):
        write(live, quantize(weights(384, 128, seed=9)), rows)
    assert torch.equal(live.dequantize(), before)
