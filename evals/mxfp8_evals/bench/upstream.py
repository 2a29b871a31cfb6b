"""SGLang's own kernels, called outside a server as the benchmark's baselines."""

from collections.abc import Callable
from functools import cache, partial

from sglang.kernels.ops.quantization.fp8_kernel import sglang_per_token_group_quant_fp8
from sglang.kernels.ops.quantization.per_token_group_quant import per_token_group_quant
from sglang.srt.layers.moe.moe_runner.triton_utils.fused_moe import fused_experts_impl
from sglang.srt.runtime_context import get_parallel, publish
from sglang.srt.server_args import ServerArgs
from torch import Tensor

group_quantizer = sglang_per_token_group_quant_fp8
masked_swiglu_quantizer = partial(
    per_token_group_quant, group_size=128, fuse_silu_and_mul=True, column_major_scales=True
)


@cache
def fused_experts() -> Callable[..., Tensor]:
    """SGLang's fused MoE, which takes x, w13, w2, and the router's weights and ids.

    As a side effect, this sets SGLang's global server arguments for the process.
    """
    publish(ServerArgs(model_path="dummy"), role="scheduler")
    get_parallel().override_permanently(tp_group=None)
    return partial(fused_experts_impl, filter_expert=False)
