"""Plain torch in place of the libraries that need a GPU. It asserts the layouts that they need."""

import torch

from support.numerics import grouped_matmul
from support.scaled import swizzled


def _values(operand, rows_per_scale, columns, by_columns):
    data, scales = operand
    *stack, rows, k = data.shape
    assert data.dtype == torch.float8_e4m3fn and data.is_contiguous()
    assert scales.shape == (*stack, -(-rows // rows_per_scale), k // 128)
    assert scales.dtype == (torch.int32 if columns == 32 else torch.float32)
    if by_columns:
        assert scales.stride()[-2:] == (1, -(-rows // 4) * 4)
        assert not stack or scales.stride(0) == scales.stride(-1) * scales.shape[-1]
    else:
        assert scales.is_contiguous()
    if columns == 32:
        parts = [(scales >> shift & 255).double() for shift in (0, 8, 16, 24)]
        scales = (torch.stack(parts, -1).flatten(-2) - 127).exp2()
    scales = scales.repeat_interleave(rows_per_scale, -2)[..., :rows, :]
    return data.double() * scales.repeat_interleave(columns, -1)


class DeepGemm:
    def get_mk_alignment_for_contiguous_layout(self):
        return 128

    def _operands(self, a, b, out, recipe):
        assert out.dtype == torch.bfloat16 and out.is_contiguous()
        return _values(a, 1, recipe[2], True), _values(b, *recipe[1:], recipe[1] == 1)

    def fp8_gemm_nt(self, a, b, out, recipe, compiled_dims):
        x, w = self._operands(a, b, out, recipe)
        out.copy_(x @ w.T)

    def m_grouped_fp8_gemm_nt_contiguous(self, a, b, out, experts, recipe):
        x, w = self._operands(a, b, out, recipe)
        assert experts.dtype == torch.int32 and len(experts) == len(x) and len(x) % 128 == 0
        for top in range(0, len(x), 128):
            if experts[top] >= 0:  # DeepGEMM reads a tile's expert from its first row only
                out[top : top + 128] = x[top : top + 128] @ w[experts[top]].T


def cutlass_grouped_gemm(library, width, x, weight, ends, gather, dtype):
    experts, n, k = weight[0].shape
    places = swizzled(torch.arange(1, experts * n * k // 32 + 1).view(experts, n, -1)).flatten()
    scales = torch.zeros(len(places) + 1).index_put((places,), weight[1].flatten().float())
    scales = scales[1 : experts * n * k // 32 + 1].view(experts, n, -1)
    x, w = (
        data.double() * (exponents.double() - 127).exp2().repeat_interleave(32, -1)
        for data, exponents in (x, (weight[0], scales))
    )
    x, counts = x if gather is None else x[gather], ends.diff(prepend=ends.new_zeros(1))
    out = torch.empty((len(x), n), dtype=dtype)
    out[: ends[-1]] = grouped_matmul(x[: ends[-1]], w, counts.tolist())
    return out
