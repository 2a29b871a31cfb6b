"""FlashInfer's three MXFP8 functions in plain torch, behind the installed library's signatures.

The stand-ins undo each layout with FlashInfer's own row indices, and not with the plugin's.
"""

import inspect
from collections import Counter
from types import SimpleNamespace

import flashinfer
import torch
import torch.nn.functional as F
from flashinfer.fused_moe.core import get_reorder_rows_for_gated_act_gemm_row_indices
from flashinfer.utils import get_shuffle_matrix_a_row_indices

from mxfp8_kernels import reference
from support.scaled import swizzled

_EPILOGUE_ROWS = 128


def block_scale_interleave(scales):
    """FlashInfer's own is a CUDA kernel. It takes one matrix of scales, or one for each expert."""
    return swizzled(scales if scales.ndim == 3 else scales[None]).flatten()


def _unswizzled(flat, rows, k):
    count = rows * k // 32
    places = block_scale_interleave(torch.arange(1, count + 1).view(rows, -1))
    assert flat.dtype == torch.uint8 and flat.is_contiguous() and flat.numel() == len(places)
    return flat.new_zeros(count + 1).index_put((places,), flat.flatten())[1:].view(rows, -1)


def _values(data, scales):
    assert data.dtype == torch.float8_e4m3fn and data.is_contiguous()
    return data.double() * (scales.double() - 127).exp2().repeat_interleave(32, -1)


def _weight(data, scales, shuffled, gated=False):
    w = _values(data, _unswizzled(scales, *data.shape))
    if shuffled:
        w = w[get_shuffle_matrix_a_row_indices(data, _EPILOGUE_ROWS).argsort()]
    return w[get_reorder_rows_for_gated_act_gemm_row_indices(data).argsort()] if gated else w


def _quantize(given):
    q = reference.quantize(given.input)
    scales = block_scale_interleave(q.scales) if given.is_sf_swizzled_layout else q.scales
    return q.data, scales.flatten()


def _matmul(given):
    x = _values(given.a, _unswizzled(given.a_descale, *given.a.shape))
    w = _weight(given.b.t(), given.b_descale, shuffled=given.backend == "trtllm")
    return (x @ w.T).to(given.out_dtype)


def _activate(y, given, expert):
    kind = flashinfer.fused_moe.ActivationType(given.activation_type).name
    if kind == "Relu2":
        return y.relu().square()
    up, gate = y.chunk(2, 1)  # the kernel's order, which is the reverse of a checkpoint's
    if kind == "Geglu":
        return F.gelu(gate) * up
    alpha, beta, limit = (
        default if option is None else option[expert].item()
        for option, default in (
            (given.gemm1_alpha, 1.0),
            (given.gemm1_beta, 0.0),
            (given.gemm1_clamp_limit, torch.inf),
        )
    )
    gate = gate.clamp(max=limit)
    return gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + beta)


def _experts(given):
    (ids, shares), count = given.topk_ids, given.local_num_experts
    assert (ids.dtype, given.output.dtype) == (torch.int32, torch.bfloat16)
    assert given.num_experts % 4 == 0 and given.top_k == ids.shape[1] < given.num_experts
    assert given.use_shuffled_weight and given.local_expert_offset == 0
    assert given.gemm2_weights.shape[::2] == (count, given.intermediate_size)
    gated = given.gemm1_weights.shape[1] == 2 * given.intermediate_size
    x = _values(given.hidden_states, given.hidden_states_scale)
    total = torch.zeros_like(x)
    for expert in range(count):
        w13 = _weight(given.gemm1_weights[expert], given.gemm1_weights_scale[expert], True, gated)
        w2 = _weight(given.gemm2_weights[expert], given.gemm2_weights_scale[expert], True)
        q = reference.quantize(_activate(x @ w13.T, given, expert).float())
        share = (shares * (ids == expert)).sum(1, keepdim=True)
        total += share * (_values(q.data, q.scales) @ w2.T)
    return given.output.copy_(total)


class FlashInferOnCpu:
    """`calls` counts the GEMMs. With `is_wrong` set, their results have columns out of place."""

    def __init__(self):
        self.calls, self.is_wrong, moe = Counter(), False, flashinfer.fused_moe
        self.mxfp8_quantize = _behind(flashinfer.mxfp8_quantize, _quantize)
        self.mm_mxfp8 = _behind(flashinfer.mm_mxfp8, self._counted("dense", _matmul))
        self.fused_moe = SimpleNamespace(**vars(moe))
        self.fused_moe.trtllm_fp8_block_scale_routed_moe = _behind(
            moe.trtllm_fp8_block_scale_routed_moe, self._counted("MoE", _experts)
        )

    def _counted(self, kind, gemm):
        def run(given):
            self.calls[kind] += 1
            y = gemm(given)
            return y.copy_(y.roll(1, 1)) if self.is_wrong else y

        return run


def _behind(real, stand_in):
    # `mm_mxfp8`'s decorator takes `skip_check` for itself.
    extra = {"skip_check"} if hasattr(real, "is_backend_supported") else set()

    def call(*args, **kwargs):
        bound = inspect.signature(real).bind(*args, **{k: kwargs[k] for k in kwargs.keys() - extra})
        bound.apply_defaults()
        return stand_in(SimpleNamespace(**bound.arguments))

    return call
