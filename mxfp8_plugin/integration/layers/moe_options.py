"""What SGLang's MoeRunnerConfig asks for, as its Triton runner reads it."""

import math
from typing import Any

from mxfp8_kernels.host import ACTIVATIONS, Activation

_SWIGLU_FIELDS = ("gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit")


class UnsupportedOption(Exception):
    def __init__(self, **options: object) -> None:
        super().__init__(" and ".join(f"{name}={value!r}" for name, value in options.items()))


def _activation(config: Any) -> Activation:
    if config.activation not in ACTIVATIONS:
        raise UnsupportedOption(activation=config.activation)
    plain = Activation(config.activation, bool(config.is_gated))
    given = {name: value for name in _SWIGLU_FIELDS if (value := getattr(config, name)) is not None}
    if not given:
        return plain
    if plain != Activation():
        raise UnsupportedOption(activation=config.activation, is_gated=config.is_gated, **given)
    limit = float(given.get("gemm1_clamp_limit", given.get("swiglu_limit", math.inf)))
    if "gemm1_alpha" in given and "swiglu_limit" not in given:
        return Activation(
            interleaved=bool(config.gate_up_interleaved),
            alpha=float(config.gemm1_alpha),
            gate_limit=limit,
            up_limit=limit,
            up_offset=float(given.get("gemm1_beta", 1.0)),
        )
    if given.keys() == {"gemm1_clamp_limit"}:
        return Activation(result_limit=limit, up_limit=limit)
    if given.keys() == {"swiglu_limit"}:
        return Activation(gate_limit=limit, up_limit=limit)
    raise UnsupportedOption(**given)


def check_upstream_cpu_runner(config: Any, applies_routed_scaling: bool) -> None:
    """Raises UnsupportedOption for what SGLang's unquantized experts ignore on a plain CPU."""
    if applies_routed_scaling and config.routed_scaling_factor not in (None, 1):
        raise UnsupportedOption(routed_scaling_factor=config.routed_scaling_factor)
    given = {name: value for name in _SWIGLU_FIELDS if (value := getattr(config, name)) is not None}
    as_gpt_oss = config.gemm1_alpha is not None and config.gate_up_interleaved
    if given and config.activation == "silu" and not as_gpt_oss:
        raise UnsupportedOption(**given)


def read_activation(config: Any, with_bias: bool, loads_whole_stacks: bool) -> Activation:
    """Raises UnsupportedOption, also for a combination on which SGLang's runners disagree."""
    if config.no_combine:
        raise UnsupportedOption(no_combine=True)
    if with_bias and config.apply_router_weight_on_input:
        raise UnsupportedOption(with_bias=True, apply_router_weight_on_input=True)
    activation = _activation(config)
    # Only whole stacks arrive interleaved, and only interleaved ones survive being split by rank.
    if activation.interleaved != loads_whole_stacks:
        raise UnsupportedOption(
            use_weight_loader_fused=loads_whole_stacks,
            gemm1_alpha=config.gemm1_alpha,
            gate_up_interleaved=config.gate_up_interleaved,
        )
    return activation
