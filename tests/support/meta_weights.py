"""Weights that are only compiled for."""

import torch

from mxfp8_kernels import PackedTensor


def formats_on(where):
    """Four experts with K = 2,880 in each weight-only format, and a type for the activations."""
    for items, kind, groups, scales, dtype in [
        (2880, torch.float8_e4m3fn, 90, torch.uint8, torch.float16),
        (2880, torch.float8_e5m2, 1, torch.float32, torch.bfloat16),
        (1440, torch.uint8, 90, torch.uint8, torch.bfloat16),
        (360, torch.int32, 45, torch.float16, torch.float16),
        (2880, torch.bfloat16, 0, torch.bfloat16, torch.bfloat16),
    ]:
        data = torch.empty((4, 256, items), dtype=kind, device=where)
        scales = torch.empty((4, 256, groups), dtype=scales, device=where)
        yield PackedTensor(data, scales, "weight-only", "triton-a16"), dtype
