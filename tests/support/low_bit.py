"""Weights of each format that `pack_weight_only` takes, with their values in float64."""

import torch
from gfloat import decode_float
from gfloat.formats import format_info_ocp_e2m1, format_info_ocp_e4m3, format_info_ocp_e5m2

from support.numerics import randn

_TYPES = {
    "e4m3": (torch.float8_e4m3fn, format_info_ocp_e4m3),
    "e5m2": (torch.float8_e5m2, format_info_ocp_e5m2),
    "mxfp4": (torch.uint8, format_info_ocp_e2m1),
    "int4": (torch.int32, None),
}


def code_values(elements):
    info = _TYPES[elements][1]
    if info is None:
        return torch.arange(16.0).double() - 8
    return torch.tensor([decode_float(info, code).fval for code in range(2**info.k)]).double()


def stored(elements, codes):
    """As checkpoints hold them: the lowest bits come first."""
    dtype = _TYPES[elements][0]
    if dtype in (torch.uint8, torch.int32):
        codes = codes[..., ::2] + 16 * codes[..., 1::2]
    return codes.to(torch.uint8).view(dtype)


def random_weights(elements, scales_dtype, group, *shape, seed=0):
    """Data, scales and values. `group` None is one scale per row."""
    table, group = code_values(elements), group or shape[-1]
    usable = ((table.abs() <= 8) & ((table.abs() >= 1 / 16) | (table == 0))).nonzero()[:, 0]
    codes = usable[torch.randint(len(usable), shape, generator=torch.Generator().manual_seed(seed))]
    sizes = randn(*shape[:-1], shape[-1] // group, seed=seed + 1) - 6
    if scales_dtype == torch.uint8:
        scales, factors = (sizes.round() + 127).to(torch.uint8), sizes.round().exp2()
    else:
        scales = factors = sizes.exp2().to(scales_dtype)
    return stored(elements, codes), scales, table[codes] * factors.repeat_interleave(group, -1)
