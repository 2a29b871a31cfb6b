"""Sorts token-expert pairs by expert on Hopper, with the kernel in csrc/route.cu."""

import torch
from torch import Tensor

from mxfp8_kernels.core.operands import Routing
from mxfp8_kernels.cuda import abi
from mxfp8_kernels.cuda.hopper.library import load
from mxfp8_kernels.cuda.loading import current_stream

MAX_EXPERTS = 1023

_pack = abi.ROUTE.pack


def route(topk_ids: Tensor, experts: int, dtype: torch.dtype, w8a16: bool = False) -> Routing:
    """Sorts the token-expert pairs stably by expert. Ids outside [0, experts) come last.

    topk_ids is contiguous int32 or int64 [T, top_k], with T > 0. Safe under CUDA graph capture.
    Every build of the library has the same routing kernel, so `dtype` and `w8a16` only select the
    build that the caller has loaded anyway.
    """
    pairs, where = topk_ids.numel(), topk_ids.device
    ends = torch.empty(experts, dtype=torch.int32, device=where)
    tokens = torch.empty(pairs, dtype=torch.int32, device=where)
    rows = torch.empty(topk_ids.shape, dtype=torch.int32, device=where)
    call = _pack(
        topk_ids.data_ptr(), ends.data_ptr(), tokens.data_ptr(), rows.data_ptr(),
        current_stream(where.index),
        pairs, topk_ids.shape[1], experts, topk_ids.element_size(), where.index,
    )  # fmt: skip
    if error := load(dtype, w8a16).route(call):
        raise RuntimeError(f"sorting {pairs} pairs among {experts} experts: {error.decode()}")
    return Routing(experts, ends, tokens, rows)
