"""Its import gives a CPU server FlashInfer's fused all-reduce, and the GEMVs, in plain torch."""

import pytest
import torch.nn.functional as F
from sglang.srt import distributed
from sglang.srt.layers import flashinfer_comm_fusion
from sglang.srt.layers.layer_boundary.residual import add_norm

from support.gemv import PlainGemv

_MOST_TOKENS = 16  # FlashInfer too declines what its workspace cannot hold


def _reduce_add_normalize(input_tensor, residual, weight, eps, use_attn_tp_group, **_):
    norm = "the norm after attention" if use_attn_tp_group else "the norm after the MLP"
    fits = len(input_tensor) <= _MOST_TOKENS
    print("fused" if fits else "declined", norm, flush=True)
    if not fits:
        return None, None
    total = distributed.tensor_model_parallel_all_reduce(input_tensor.clone()) + residual
    return F.rms_norm(total, weight.shape, weight, eps), total


add_norm._is_sm90_supported = add_norm._is_flashinfer_available = True
add_norm.is_flashinfer_allreduce_unavailable = lambda: False
flashinfer_comm_fusion.flashinfer_allreduce_residual_rmsnorm = _reduce_add_normalize
PlainGemv().install(pytest.MonkeyPatch())
