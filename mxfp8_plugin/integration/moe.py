"""The method for SGLang's fused MoE layers."""

from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from torch import Tensor, nn

from mxfp8_kernels import fused_moe, warm_up
from mxfp8_kernels.formats import ACTIVATIONS, BLOCK
from mxfp8_kernels.matmul import mixture
from mxfp8_plugin.chains import Handover
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.method import Mxfp8Method
from mxfp8_plugin.integration.parameters import Shard
from mxfp8_plugin.integration.shapes import expert_shape

# MoeRunnerConfig's fields that change the result, and the values that the kernels implement.
_SUPPORTED: dict[str, tuple[object, ...]] = {
    "activation": ACTIVATIONS,
    "is_gated": (True,),
    "apply_router_weight_on_input": (False,),
    "no_combine": (False,),
    "gemm1_alpha": (None,),
    "gemm1_beta": (None,),
    "gemm1_clamp_limit": (None,),
    "swiglu_limit": (None,),
}


# Not an Fp8MoEMethod: SGLang would reorder the weights and move the routed scaling factor.
class Mxfp8MoEMethod(Mxfp8Method, FusedMoEMethodBase):
    kind = "MoE"
    handover: Handover | None = None  # set if the norm before quantizes for this layer

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **extra: Any,
    ) -> None:
        hidden, intermediate = hidden_size, intermediate_size_per_partition
        if hidden % BLOCK or intermediate % BLOCK:
            sizes = num_experts, hidden, intermediate
            self._leave_unquantized(
                layer, UnquantizedFusedMoEMethod(), *sizes, params_dtype, **extra
            )
            return
        stock_loader = extra["weight_loader"]
        if extra.get("with_bias"):
            raise self._unsupported("with_bias=True")
        if stock_loader != layer.weight_loader:
            raise self._unsupported("use_weight_loader_fused=True")

        def load(
            param: nn.Parameter,
            loaded_weight: Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
        ) -> None:
            shard = Shard(
                f"{self.name} expert {expert_id} {shard_id}",
                expert_shape(layer, shard_id),
                lambda stand_in, x: stock_loader(stand_in, x, "weight", shard_id, expert_id),
            )
            self.weights[shard_id == "w2"].load(shard, loaded_weight)

        self._create(layer, "w13_weight", (num_experts, 2 * intermediate, hidden), load)
        self._create(layer, "w2_weight", (num_experts, hidden, intermediate), load)

    def create_moe_runner(self, layer: nn.Module, moe_runner_config: Any) -> None:
        """No runner is made, so routing arrives as plain top-k weights and local expert ids."""
        for field, supported in _SUPPORTED.items():
            if (value := getattr(moe_runner_config, field)) not in supported:
                raise self._unsupported(f"{field}={value!r}")
        self.moe_runner_config = moe_runner_config
        # SGLang's models leave this factor to the kernel on CUDA, and else apply it themselves.
        self._applies_routed_scaling = compat.get("is_cuda")()

    def apply(self, layer: nn.Module, dispatch_output: Any) -> Any:
        top_k = dispatch_output.topk_output
        out = self._mix(dispatch_output.hidden_states, top_k.topk_weights, top_k.topk_ids)
        return StandardCombineInput(hidden_states=out)

    def _mix(self, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        config = self.moe_runner_config
        factor = config.routed_scaling_factor if self._applies_routed_scaling else None
        factor = 1.0 if factor is None else factor
        arguments = x, self.weights[0].packed(), self.weights[1].packed(), weights, ids
        if self.handover is not None:
            return mixture(*arguments, config.activation, factor, self.handover.take(x))
        return fused_moe(*arguments, activation=config.activation, routed_scaling_factor=factor)

    def warm_up(self, layer: Any, dtype: torch.dtype) -> None:
        # Some models tell only their router.
        top_k = self.moe_runner_config.top_k or self.quant_config.architecture.experts_per_token
        if top_k is None:
            return
        data = self.weights[0].packed().data
        flags = compat.worker_flags()
        chunk = flags.chunked_prefill_size or 0
        most = (chunk if chunk > 0 else flags.max_prefill_tokens) * flags.attn_dp_size
        for tokens in warm_up.expert_token_counts(len(data), top_k, max(most, 2048)):
            x = torch.zeros((tokens, data.shape[2]), dtype=dtype, device=data.device)
            self._mix(x, *warm_up.even_routes(tokens, len(data), top_k, data.device))

    def _unsupported(self, option: str) -> ValueError:
        return ValueError(
            f"{self.name}: mxfp8 does not support experts with {option}. "
            "MXFP8_IGNORE=experts leaves them unquantized"
        )
