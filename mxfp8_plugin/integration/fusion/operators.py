"""Describes SGLang's norms and activations in the kernels' terms, or as None if those lack one."""

from typing import Any, NamedTuple

from mxfp8_kernels.host import LONGEST_NORMALIZED_ROW, SWIGLU, Activation
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.fusion.families import Family


class NormForm(NamedTuple):
    """An RMSNorm of whole rows in float32, which multiplies by its weight plus `offset`."""

    epsilon: float
    offset: float
    width: int


def norm_form(norm: Any) -> NormForm | None:
    if type(norm) is compat.get("gemma_norm"):
        epsilon, offset = norm.variance_epsilon, 1.0
    elif type(norm) is compat.get("gemma3_norm"):
        epsilon, offset = norm.eps, 1.0
    elif type(norm) is compat.get("rms_norm") and _is_plain(norm):
        epsilon, offset = norm.variance_epsilon, 0.0
    else:
        return None
    width = len(norm.weight)
    return NormForm(epsilon, offset, width) if width <= LONGEST_NORMALIZED_ROW else None


def _is_plain(norm: Any) -> bool:
    variant = norm.cast_x_before_out_mul or norm.fp32_residual or norm.override_orig_dtype
    return norm.has_weight and not variant and norm.variance_size_override is None


def activation_of(mlp: Any, family: Family) -> Activation | None:
    if family.clamp_switch and getattr(mlp, family.clamp_switch, False):
        limit = mlp.swiglu_limit
        return Activation(alpha=mlp.swiglu_alpha, gate_limit=limit, up_limit=limit, up_offset=1.0)
    if getattr(mlp, "swiglu_limit", None) is not None:  # DeepSeek's MLP then goes past `act_fn`
        return None
    if type(mlp.act_fn) is compat.get("gelu_and_mul") and mlp.act_fn.approximate == "tanh":
        return Activation("gelu_tanh")
    return SWIGLU if type(mlp.act_fn) is compat.get("silu_and_mul") else None
