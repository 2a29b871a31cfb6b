"""The kernels of the weight-only, formats and groups suites.

The GEMM suites here use weights that are small multiples of a power of two. Every format holds
those exactly, so all formats can be checked against one result.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from mxfp8_evals.bench.baselines import (
    DENSE,
    GROUPED,
    QUANTIZERS,
    Bind,
    Contender,
    dequantize_groups,
    on_input,
)
from mxfp8_kernels import (
    PackedTensor,
    linear,
    pack,
    pack_weight_only,
    per_token_group_quant,
    quantize,
)
from mxfp8_kernels.backends.registry import BACKENDS
from mxfp8_kernels.core.operands import Operand, Projection, Routing
from mxfp8_kernels.formats import BLOCK, E4M3

_EXPONENT = -6
_MAGNITUDES = (0, 1, 2, 3, 4, 6)
_E2M1_CODES = (0, 2, 4, 5, 6, 0, 7)  # by magnitude


def common_weights(*shape: int, where: torch.device) -> Tensor:
    signed = [sign * size * 2.0**_EXPONENT for sign in (1, -1) for size in _MAGNITUDES]
    values = torch.tensor(signed, dtype=torch.bfloat16, device=where)
    return values[torch.randint(len(signed), shape, dtype=torch.int32, device=where)]


def _scales(w: Tensor, group: int, dtype: torch.dtype) -> Tensor:
    value = 127 + _EXPONENT if dtype == torch.uint8 else 2.0**_EXPONENT
    return w.new_full((*w.shape[:-1], w.shape[-1] // group), value, dtype=dtype)


def _fp8(dtype: torch.dtype, w: Tensor) -> PackedTensor:
    return pack_weight_only((w * 2.0**-_EXPONENT).to(dtype), _scales(w, w.shape[-1], torch.float32))


def _in_bytes(codes: Tensor) -> Tensor:
    return codes[..., ::2] | codes[..., 1::2] << 4


def _int4(w: Tensor) -> PackedTensor:
    data = _in_bytes((w * 2.0**-_EXPONENT + 8).byte()).view(torch.int32)
    return pack_weight_only(data, _scales(w, BLOCK if w.shape[-1] % 128 else 128, w.dtype))


def _mxfp4(w: Tensor) -> PackedTensor:
    table = torch.tensor(_E2M1_CODES, dtype=torch.uint8, device=w.device)
    codes = table[(w.abs() * 2.0**-_EXPONENT).int()] | (w < 0).byte() << 3
    return pack_weight_only(_in_bytes(codes), _scales(w, BLOCK, torch.uint8))


def _mxfp8(backend: str, w: Tensor) -> PackedTensor:
    return pack(quantize(w), "weight-only", backend)


def _dense(backend: str, w: Tensor) -> Bind:
    packed = _mxfp8(backend, w)
    return lambda x: partial(linear, x, packed)


def _grouped(make: Callable[[Tensor], PackedTensor], w: Tensor) -> Bind:
    projection, experts = Projection(make(w)), len(w)
    run = BACKENDS[projection.weight.backend].grouped.gemm
    return lambda x, ends: partial(
        run, Operand(x, None), projection, Routing(experts, ends), x.dtype
    )


WEIGHT_ONLY = {
    "bf16": DENSE["bf16"],
    "mxfp8": Contender(partial(_dense, "marlin"), ours=True),
    "mxfp8 triton-a16": Contender(partial(_dense, "triton-a16"), ours=True, compiles=True),
    "Humming": DENSE["Humming"],
}

_PACKERS: dict[str, Callable[[Tensor], PackedTensor]] = {
    "16-bit": pack_weight_only,
    "MXFP8": partial(_mxfp8, "marlin"),
    "MXFP8 triton-a16": partial(_mxfp8, "triton-a16"),
    "E4M3": partial(_fp8, E4M3),
    "E5M2": partial(_fp8, torch.float8_e5m2),
    "INT4": _int4,
    "MXFP4": _mxfp4,
}
FORMATS = {
    "bf16": GROUPED["bf16"],
    **{
        name: Contender(partial(_grouped, make), ours=True, compiles=True)
        for name, make in _PACKERS.items()
    },
    "Humming": GROUPED["Humming"],
}


def _sglang_groups(column_major: bool, ue8m0: bool, x: Tensor) -> tuple[Tensor, Tensor]:
    """SGLang's group quantizer.

    Its column-major UE8M0 scales are bytes, packed four to an int32.
    """
    from mxfp8_evals.bench import upstream  # SGLang is slow to import

    form = {"column_major_scales": column_major, "scale_tma_aligned": column_major and ue8m0}
    values, scales = upstream.group_quantizer(x, 128, scale_ue8m0=ue8m0, **form)
    return values, scales


_FORMS = {
    "rows": (False, False),
    "columns": (True, False),
    "rows 2^n": (False, True),
    "columns 2^n": (True, True),
}
GROUP_QUANTIZERS = {
    "bf16 copy": QUANTIZERS["bf16 copy"],
    **{
        name: Contender(
            on_input(partial(per_token_group_quant, column_major_scales=major, ue8m0=ue8m0)),
            dequantize=dequantize_groups,
        )
        for name, (major, ue8m0) in _FORMS.items()
    },
    **{
        f"stock {name}": Contender(
            on_input(partial(_sglang_groups, *form)), module="sglang", dequantize=dequantize_groups
        )
        for name, form in _FORMS.items()
    },
}
