"""Describes an activation to the epilogues of Hopper's kernels, as csrc/gate.cuh's `Gate`."""

import math
from functools import cache

from mxfp8_kernels.core.operands import SWIGLU, Activation
from mxfp8_kernels.cuda import abi

_UNGATED, _SWIGLU, _GENERAL = range(3)
_GELU = math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi)


@cache
def packed_gate(activation: Activation | None) -> bytes:
    if activation is None:
        return abi.GATE.pack(_UNGATED, *[0.0] * 6)
    if not activation.fits_epilogue:
        raise ValueError(f"a GEMM's epilogue cannot apply {activation}")
    return abi.GATE.pack(
        _SWIGLU if activation == SWIGLU else _GENERAL,
        *((activation.alpha / 2, 0.0) if activation.function == "silu" else _GELU),
        activation.gate_limit, activation.result_limit, activation.up_limit, activation.up_offset,
    )  # fmt: skip
