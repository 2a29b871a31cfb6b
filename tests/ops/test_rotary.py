"""QK norm, RoPE and the KV store, against complex multiplication in float64."""

import pytest
import torch
import torch.nn.functional as F

from mxfp8_kernels.host import KvSlots, Rotary, rotate
from support.numerics import activations, randn
from support.targets import DEVICE, ON_GPU


def rotated(x, gain, angles):
    x, half = x.double(), angles.shape[1]
    x = x if gain is None else F.rms_norm(x, x.shape[-1:], gain, 1e-5)
    turned = torch.complex(x[..., :half], x[..., half : 2 * half]) * (1j * angles[:, None]).exp()
    return torch.cat([turned.real, turned.imag, x[..., 2 * half :]], -1).flatten(1)


@pytest.mark.parametrize(("has_norms", "offset"), [(False, 0.0), (True, 0.0), (True, 1.0)])
@pytest.mark.parametrize("stores", [False, True])
@pytest.mark.parametrize(
    ("tokens", "q", "kv", "size", "half"),
    [(3, 9, 3, 64, 32), (2, 24, 2, 128, 32), (2, 2, 1, 80, 12), *[(700, 32, 4, 128, 64)] * ON_GPU],
)
def test_rotate(dtype, tokens, q, kv, size, half, has_norms, offset, stores):
    qkv = activations(tokens, (q + 2 * kv) * size, dtype, device=DEVICE)
    qkv[0] *= 1e-3  # where epsilon matters
    angles = randn(50, half, seed=1, device=DEVICE).double() * 3
    table = torch.cat([angles.cos(), angles.sin()], 1).float()
    gains = [(1 + randn(size, seed=s, device=DEVICE) / 2).to(dtype) for s in (2, 3)]
    gains = gains if has_norms else [None, None]
    positions = torch.arange(tokens, device=DEVICE) * 7 % 50
    slots = torch.arange(tokens, 0, -1, device=DEVICE) * 2
    caches = torch.zeros((2, 2 * tokens + 2, kv, size), dtype=dtype, device=DEVICE)
    heads = qkv.clone().view(tokens, -1, size).split([q, kv, kv], 1)

    rotary = Rotary(q, kv, table, tuple(gains) if has_norms else None, 1e-5, offset)
    got = rotate(qkv, positions, rotary, KvSlots(*caches, slots) if stores else None)
    for part, before, gain in zip(got, heads, gains, strict=False):
        want = rotated(before, gain.double() + offset if has_norms else None, angles[positions])
        bound = torch.finfo(dtype).eps * want.abs() + 1e-6 * want.abs().amax(1, keepdim=True)
        assert ((part - want).abs() <= bound + 1e-7).all()
    assert got[0].is_contiguous() and torch.equal(got[2], heads[2].flatten(1))
    want = torch.zeros_like(caches)
    if stores:
        want[:, slots] = torch.stack(got[1:]).view(2, tokens, kv, size)
    assert torch.equal(caches, want)
