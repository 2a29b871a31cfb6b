"""The contenders for a whole expert layer, on plain tokens and in DeepEP's masked layout."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mxfp8_evals.bench.baselines import (
    Bind,
    Contender,
    block_fp8,
    deep_gemm_operand,
    load_deep_gemm,
    masked_layout,
    real_rows,
)
from mxfp8_kernels import PackedTensor, fused_moe, pack, quantize
from mxfp8_kernels.core.integers import ceil_div
from mxfp8_kernels.core.operands import Experts
from mxfp8_kernels.ops.moe_masked import masked_experts

_CAPACITY = 1024  # of each expert: 8 ranks, each of which may send SGLang's default of 128 tokens


def expert_stacks(w: Tensor) -> tuple[Tensor, Tensor]:
    """Splits w [experts, 3 * intermediate, hidden] into w13 (gate and up) and w2 (down)."""
    gate_up, down = w.split(2 * w.shape[1] // 3, 1)
    return gate_up.contiguous(), down.mT.contiguous()


def _packed(backend: str, w: Tensor) -> tuple[PackedTensor, PackedTensor]:
    w13, w2 = (pack(quantize(stack), "folded", backend) for stack in expert_stacks(w))
    return w13, w2


def _sglang_bf16(fused: bool, w: Tensor) -> Bind:
    """SGLang's bf16 fused MoE. `fused` matches SGLANG_OPT_FUSE_SWIGLU_INTERLEAVED."""
    from mxfp8_evals.bench.upstream import fused_experts

    w13, w2 = expert_stacks(w)
    if fused:
        w13 = torch.stack(w13.chunk(2, 1), 2).view(w13.shape)
    run = partial(fused_experts(), fuse_swiglu_interleaved=fused)
    return lambda x, *choices: partial(run, x, w13, w2, *choices)


def _sglang_block_fp8(w: Tensor) -> Bind:
    """What SGLang runs for a block FP8 checkpoint without all-to-all dispatch."""
    from mxfp8_evals.bench.upstream import fused_experts

    (w13, w13_scales), (w2, w2_scales) = map(block_fp8, expert_stacks(w))
    scales = {"w1_scale": w13_scales, "w2_scale": w2_scales, "block_shape": [128, 128]}
    run = partial(fused_experts(), use_fp8_w8a8=True, **scales)
    return lambda x, *choices: partial(run, x, w13, w2, *choices)


def _ours(backend: str, w: Tensor) -> Bind:
    stacks = _packed(backend, w)
    return lambda x, *choices: partial(fused_moe, x, *stacks, *choices)


MOE = {
    "SGLang bf16": Contender(partial(_sglang_bf16, False), module="sglang", compiles=True),
    "SGLang bf16 fused": Contender(partial(_sglang_bf16, True), module="sglang", compiles=True),
    "SGLang block FP8": Contender(_sglang_block_fp8, module="sglang", compiles=True),
    "mxfp8": Contender(partial(_ours, "auto"), ours=True),
    "mxfp8 triton": Contender(partial(_ours, "triton"), ours=True, compiles=True),
}


def _dispatched(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Rows that are sorted by expert, in the masked layout, with their counts and their mask."""
    counts = ids.flatten().bincount(minlength=experts).int()
    masked, used = masked_layout(x, counts, _CAPACITY)
    return masked, counts, used


def _plain(w: Tensor) -> Bind:
    bind = _ours("auto", w)
    return lambda x, weights, ids, top_k: bind(x, weights, ids)


def _masked(w: Tensor) -> Bind:
    experts, count = Experts(*_packed("auto", w)), len(w)

    def bind(x: Tensor, weights: Tensor, ids: Tensor, top_k: int) -> Callable[[], Any]:
        masked, counts, used = _dispatched(x, ids, count)
        mean = ceil_div(len(x), count)
        return lambda: (masked_experts(masked, experts, counts, top_k, mean), used)

    return bind


def _masked_deep_gemm(w: Tensor) -> Bind:
    """SGLang's three kernels. DeepEP would quantize the input, so that is not timed."""
    from mxfp8_evals.bench.upstream import masked_swiglu_quantizer

    gemm, count = load_deep_gemm().fp8_m_grouped_gemm_nt_masked, len(w)
    w13, w2 = map(block_fp8, expert_stacks(w))

    def bind(x: Tensor, weights: Tensor, ids: Tensor, top_k: int) -> Callable[[], Any]:
        masked, counts, used = _dispatched(x, ids, count)
        operand, mean = deep_gemm_operand(masked), ceil_div(len(x), count)

        def call() -> tuple[Tensor, Tensor]:
            gate_up, out = (x.new_empty((*used.shape, stack[0].shape[1])) for stack in (w13, w2))
            gemm(operand, w13, gate_up, counts, mean)
            gemm(masked_swiglu_quantizer(gate_up, masked_m=counts), w2, out, counts, mean)
            return out, used

        return call

    return bind


MASKED = {
    "mxfp8 plain": Contender(_plain, ours=True),
    "mxfp8 masked": Contender(_masked, ours=True, dequantize=real_rows),
    "DeepGEMM masked": Contender(
        _masked_deep_gemm, module="deep_gemm", compiles=True, dequantize=real_rows
    ),
}
