"""Each kind of activation, with its formula in plain torch."""

import pytest
import torch
import torch.nn.functional as F

from mxfp8_kernels.core.operands import Activation
from support.numerics import halves, swiglu


def with_alpha(gate, up):
    gate = gate.clamp(max=0.75)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-0.75, 0.75) + 1)


ALPHA = Activation(alpha=1.702, gate_limit=0.75, up_limit=0.75, up_offset=1.0)
FORMULAS = {
    Activation(): swiglu,
    Activation("gelu"): halves(lambda gate, up: F.gelu(gate) * up),
    Activation("gelu_tanh"): halves(lambda gate, up: F.gelu(gate, approximate="tanh") * up),
    Activation("silu", gated=False): F.silu,
    Activation("gelu", gated=False): F.gelu,
    Activation("relu2", gated=False): lambda x: x.relu().square(),
    ALPHA: halves(with_alpha),
    ALPHA._replace(interleaved=True): lambda x: with_alpha(x[:, ::2], x[:, 1::2]),
    Activation(result_limit=0.5, up_limit=0.5): halves(
        lambda gate, up: F.silu(gate).clamp(max=0.5) * up.clamp(-0.5, 0.5)
    ),
    Activation(gate_limit=0.5, up_limit=0.5): halves(
        lambda gate, up: F.silu(gate.clamp(max=0.5)) * up.clamp(-0.5, 0.5)
    ),
}
EPILOGUES = [activation for activation in FORMULAS if activation.fits_epilogue]
every_epilogue = pytest.mark.parametrize("activation", EPILOGUES, ids=range(len(EPILOGUES)))


def is_alpha_of(fused, gate_up):
    """`is_swiglu_of` for ALPHA. A row's norm would mislead: clamps shrink it, but not its error."""
    gate, kind = gate_up.double().chunk(2, dim=-1)[0], torch.finfo(fused.dtype)
    largest = 1.75 * gate.clamp(max=0.75).abs()
    bound = (1.6 * kind.eps + 2.0**-11) * largest + 3 * kind.smallest_normal * kind.eps
    return bool(((fused - FORMULAS[ALPHA](gate_up.double())).abs() <= bound).all())
