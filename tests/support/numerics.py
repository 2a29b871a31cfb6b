"""Inputs, and float64 results that no product code but the checked quantizer takes part in."""

import torch

from mxfp8_kernels import reference


def randn(*shape, seed=0, dtype=torch.float32, device="cpu"):
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device).to(dtype)


def weights(*shape, seed=1, device="cpu"):
    """Blocks and rows of different sizes, so that a misplaced scale shows."""
    blocks = randn(*shape[:-1], shape[-1] // 32, 1, seed=seed + 1, device=device).exp2()
    rows = randn(*shape[:-1], 1, seed=seed + 2, device=device).exp2()
    w = randn(*shape[:-1], shape[-1] // 32, 32, seed=seed, device=device).mul_(blocks).flatten(-2)
    return w.mul_(rows * 0.3 / shape[-1] ** 0.5).bfloat16()


def activations(rows, k, dtype, seed=0, device="cpu"):
    """Tokens of different sizes."""
    x = randn(rows, k, seed=seed, device=device)
    return (x * randn(rows, 1, seed=seed + 7, device=device).exp2()).to(dtype)


def as_bytes(tensor):
    return tensor.contiguous().cpu().view(torch.uint8)


def decode(q):
    scales = torch.exp2(q.scales.double() - 127)
    return q.data.double().unflatten(-1, (scales.shape[-1], 32)).mul_(scales[..., None]).flatten(-2)


def operand(x, compute):
    """The activations that a mode multiplies, in float64."""
    if compute == "weight-only":
        return x.double()
    if compute == "exact":
        return decode(reference.quantize(x))
    rows = reference.quantize_rows(x)
    return rows.data.double() * rows.scales.double().unsqueeze(-1)


def worst_row_error(got, want):
    assert got.shape == want.shape
    assert got.isfinite().all()
    if want.numel() == 0:
        return 0.0
    error = (got.double() - want).norm(dim=-1) / want.norm(dim=-1).clamp(min=1e-30)
    return error.max().item()


def tolerance(k):
    return 5e-3 if k <= 16384 else 1e-2


def grouped_matmul(x, w, counts):
    return torch.cat([part @ w[e].T for e, part in enumerate(x.split(list(counts)))])


def halves(formula):
    return lambda x: formula(*x.chunk(2, dim=-1))


swiglu = halves(lambda gate, up: torch.nn.functional.silu(gate) * up)


def is_swiglu_of(fused, gate_up):
    """Element by element, but for three roundings to their type and the GPU's approximate tanh."""
    (gate, up), kind = gate_up.double().chunk(2, dim=-1), torch.finfo(fused.dtype)
    rounding = (1.6 * kind.eps + 2.0**-11) * (gate * up).abs()
    underflow = kind.smallest_normal * kind.eps * (1 + gate.abs() + up.abs())
    return bool(((fused - swiglu(gate_up.double())).abs() <= rounding + underflow).all())


def mixture(
    x, w13, w2, topk_weights, topk_ids, act=swiglu, rounded=torch.Tensor.double,
    biases=(None, None), on_input=False,
):  # fmt: skip
    """An MoE in float64. `rounded` is applied to each GEMM's input."""
    out = torch.zeros(x.shape, dtype=torch.float64, device=x.device)
    for expert in range(w13.shape[0]):
        token, choice = (topk_ids == expert).nonzero(as_tuple=True)
        weight = topk_weights[token, choice, None].double()
        first, second = (0 if bias is None else bias[expert].double() for bias in biases)
        inner = rounded(x[token] * weight if on_input else x[token]) @ w13[expert].double().T
        y = rounded(act(inner + first)) @ w2[expert].double().T + second
        out.index_add_(0, token, y if on_input else y * weight)
    return out


def routes(tokens, experts, top_k, seed=3, skew=1.0, device="cpu"):
    logits = randn(tokens, experts, seed=seed) + skew * randn(experts, seed=seed + 1)
    top = logits.topk(top_k, dim=-1)
    return top.values.softmax(-1).to(device), top.indices.to(device)


def with_large_columns(*shape, factor=2.0**16, device="cpu"):
    """Weights of which four columns are far above the rest, and inputs that make up for it."""
    columns = torch.ones(shape[-1], device=device)
    columns[torch.tensor([3, 40, 77, 101]) * (shape[-1] // 128)] = factor
    w = 0.02 * randn(*shape, seed=1, device=device) * columns
    return w.bfloat16(), (randn(16, shape[-1], device=device) / columns).bfloat16()
