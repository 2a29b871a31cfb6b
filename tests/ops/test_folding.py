"""The folding loss, and what `pack` does about a large one."""

import random

import pytest
import torch
from safetensors import safe_open

from mxfp8_kernels import fold, fused_moe, linear, pack, quantize
from mxfp8_kernels.ops import folding
from support.models import real_weights_file
from support.numerics import decode, mixture, randn, routes, weights, with_large_columns
from support.targets import DEVICE, INTERPRETED, PLANS, slow_if_interpreted

FOLDED = [plan for plan in PLANS if plan[0] == "folded"]
DTYPE = torch.float16 if INTERPRETED else torch.bfloat16


def loss(w):
    return folding.loss(folding.row_errors(quantize(w)))


def error(got, want):
    return ((got.double() - want).norm() / want.norm()).item()


@pytest.mark.parametrize("k", [128, 2176])
@pytest.mark.parametrize("size", [1.0, 2.0**90])
@pytest.mark.parametrize("factor", [1.0, 2.0**12, 2.0**16, 2.0**30])
def test_the_loss_is_the_root_mean_square_of_the_blocks_errors(factor, size, k):
    w = size * with_large_columns(6, k, factor=factor, device=DEVICE)[0]
    w[1], w[2, 32:64], w[3, 64:96] = 0, 0, 2.0**-40  # these count for nothing
    q = quantize(w)
    values, folded = (v.double().view(-1, 32) for v in (decode(q), fold(q).dequantize()))
    errors = (folded - values).norm(dim=1) / values.norm(dim=1)
    want = errors[values.abs().amax(1) > 2.0**-40].square().mean().sqrt().item()
    assert loss(w) == pytest.approx(want, rel=1e-4)


@pytest.mark.parametrize("name", ["self_attn.q_proj", "mlp.down_proj"])
def test_real_weights_are_far_from_the_bound(name):
    with safe_open(real_weights_file(), "pt") as file:
        w = file.get_tensor(f"model.layers.11.{name}.weight")[: 16 if INTERPRETED else None]
    assert loss(w.to(DEVICE)) < folding.MAX_LOSS / 100


@pytest.mark.parametrize("plan", FOLDED, ids="/".join)
def test_a_weight_that_folding_would_damage_is_as_near_as_exact(plan, caplog):
    w, x = with_large_columns(*((32, 512) if INTERPRETED else (256, 4096)), device=DEVICE)
    q, want = quantize(w), x.double() @ w.double().T
    assert error(x.double() @ fold(q).dequantize().double().T, want) > 0.15
    packed = pack(q, *plan)
    assert packed.compute == "exact" and "folding would change its blocks" in caplog.text
    assert torch.equal(packed.dequantize(), q.dequantize())
    x = x.to(DTYPE)
    assert torch.equal(linear(x, packed), linear(x, pack(q, "exact", packed.backend)))
    assert error(linear(x, packed), want) < 0.15
    assert pack(quantize(weights(32, 512, device=DEVICE)), *plan).compute == "folded"


@slow_if_interpreted
@pytest.mark.parametrize("plan", FOLDED, ids="/".join)
@pytest.mark.parametrize("damaged", [0, 1], ids=["w13", "w2"])
@pytest.mark.parametrize("tokens", [1, 16])
def test_one_such_expert_unfolds_its_own_projection_only(plan, damaged, tokens):
    stacks = [weights(4, 256, 128, device=DEVICE), weights(4, 128, 128, device=DEVICE)]
    stacks[damaged][2, :8, 32:] *= 2.0**-20
    quantized = [quantize(stack) for stack in stacks]
    packed = [pack(q, *plan) for q in quantized]
    assert [p.compute == "exact" for p in packed] == [damaged == 0, damaged == 1]
    x = with_large_columns(1, 128, factor=1.0, device=DEVICE)[1][:tokens].to(DTYPE)
    choices = routes(tokens, 4, 2, device=DEVICE)
    want = mixture(x, *map(decode, quantized), *choices)
    assert error(fused_moe(x, *packed, *choices), want) < 0.07  # activations are rounded twice


@pytest.mark.skipif(INTERPRETED, reason="the sample is judged in plain torch")
@pytest.mark.parametrize("seed", range(4))
def test_a_sample_never_vouches_for_a_matrix_past_the_bound(seed):
    rng, vouched = random.Random(seed), []
    for _ in range(60):
        w = randn(8, 256, seed=rng.getrandbits(30), device=DEVICE) * 2.0 ** rng.randint(-36, 70)
        rows, first = slice(rng.randrange(8), None), rng.randrange(256)
        w[rows, first : first + rng.choice([1, 32, 200])] *= 2.0 ** rng.randint(-24, 24)
        if w.abs().max() <= folding.safe_magnitude(w.view(8, 8, 32)[..., :4].float().norm(dim=-1)):
            vouched.append(loss(w))
    assert vouched and max(vouched) <= folding.MAX_LOSS
