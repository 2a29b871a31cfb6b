"""The method for SGLang's fused MoE layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.base_config import FusedMoEMethodBase
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from torch import Tensor, nn

from mxfp8_kernels.host import BACKENDS, BLOCK, Experts, Operand, moe_forward, warm_up
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.layers import deepep
from mxfp8_plugin.integration.layers.method import Mxfp8Method
from mxfp8_plugin.integration.layers.moe_options import UnsupportedOption, read_activation
from mxfp8_plugin.integration.layers.parameters import Shard
from mxfp8_plugin.integration.layers.shapes import check_shape, expert_shape
from mxfp8_plugin.runtime.fused_moe import Precomputed

_BIASES = ("w13_weight_bias", "w2_weight_bias")


# Not an Fp8MoEMethod: SGLang would reorder the weights and move the routed scaling factor.
class Mxfp8MoEMethod(Mxfp8Method, FusedMoEMethodBase):
    kind = "MoE"
    prequantized: Precomputed[Operand] | None = None  # set if a fused norm quantizes the input
    applies_routed_scaling = True  # False if the model's MoE block applies the factor itself
    _behind_deepep = False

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
        if getattr(layer, "use_flashinfer_trtllm_moe", False):  # only a draft's flag sets this
            raise ValueError(
                f"{self.name}: SGLang would route these experts for its own FlashInfer runner. "
                "Drop --speculative-moe-runner-backend: an MXFP8 draft follows --moe-runner-backend"
            )
        upstream_loader, with_bias = extra["weight_loader"], bool(extra.get("with_bias"))
        whole_stacks = upstream_loader != layer.weight_loader
        try:
            self.activation = read_activation(layer.moe_runner_config, with_bias, whole_stacks)
            if with_bias and not whole_stacks:  # SGLang's loader of single experts takes no bias
                raise UnsupportedOption(with_bias=True, use_weight_loader_fused=False)
        except UnsupportedOption as option:
            raise ValueError(
                f"{self.name}: mxfp8 does not support experts with {option}. "
                "MXFP8_IGNORE=experts leaves them unquantized"
            ) from None
        self.weight_format = self.state.coverage.weight_format(self.name)
        load = partial(self._load, layer, upstream_loader)
        rows = (2 if self.activation.gated else 1) * intermediate
        w13, w2 = (num_experts, rows, hidden), (num_experts, hidden, intermediate)
        self._create(layer, {"w13_weight": w13, "w2_weight": w2}, load, self.activation, with_bias)
        for name, width in zip(_BIASES, (rows, hidden), strict=True) if with_bias else ():
            bias = torch.zeros((num_experts, width), dtype=torch.float32)
            layer.register_parameter(name, nn.Parameter(bias, requires_grad=False))
            vars(getattr(layer, name))["weight_loader"] = load
        # A failed build should stop start-up now, and not after the weights have loaded.
        BACKENDS[self.weights[0].packed().backend].grouped.require_kernels(params_dtype)

    def _load(
        self,
        layer: Any,
        upstream_loader: Callable[..., None],
        param: nn.Parameter,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int | None = None,
    ) -> None:
        """Without `expert_id`, the tensor is a stack of every expert's."""
        expert, shape = [expert_id], expert_shape(layer, shard_id)
        name = f"{self.name} expert {expert_id} {shard_id}"
        if expert_id is None:
            expert, name = [], f"{self.name} {shard_id}"
            shape = shape and (layer.num_local_experts, *shape)

        def load(target: nn.Parameter, tensor: Tensor) -> None:
            upstream_loader(target, tensor, "weight", shard_id, *expert)

        if param.ndim == 2:
            unpadded = self.state.unpadded_sizes
            check_shape(f"the bias of {name}", loaded_weight.shape, shape and shape[:-1], unpadded)
            load(param, loaded_weight)
        else:
            self.weights[shard_id == "w2"].load(Shard(name, shape, load), loaded_weight)

    def create_moe_runner(self, layer: nn.Module, moe_runner_config: Any) -> None:
        """No runner is made, so routing arrives as plain top-k weights and local expert ids."""
        self.moe_runner_config = moe_runner_config
        self._behind_deepep = deepep.is_on()
        if self._behind_deepep:
            try:
                deepep.check_launch(self.experts(layer), moe_runner_config.params_dtype)
            except ValueError as error:
                raise ValueError(f"{self.name}: {error}") from None

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        super().process_weights_after_loading(layer)
        if self._behind_deepep:
            deepep.ask_for_bf16(layer)

    def apply(self, layer: nn.Module, dispatch_output: Any) -> Any:
        if not dispatch_output.format.is_standard():
            return deepep.run(self.experts(layer), dispatch_output)
        top_k = dispatch_output.topk_output
        out = self._forward(
            layer, dispatch_output.hidden_states, top_k.topk_weights, top_k.topk_ids
        )
        return StandardCombineInput(hidden_states=out)

    def experts(self, layer: nn.Module) -> Experts:
        config = self.moe_runner_config
        factor = config.routed_scaling_factor if self.applies_routed_scaling else None
        return Experts(
            self.weights[0].packed(),
            self.weights[1].packed(),
            self.activation,
            1.0 if factor is None else float(factor),
            bool(config.apply_router_weight_on_input),
            layer._parameters.get(_BIASES[0]),
            layer._parameters.get(_BIASES[1]),
        )

    def _forward(self, layer: nn.Module, x: Tensor, weights: Tensor, ids: Tensor) -> Tensor:
        operand = None if self.prequantized is None else self.prequantized.take(x)
        return moe_forward(x, self.experts(layer), weights, ids, operand)

    def warm_up(self, layer: Any, dtype: torch.dtype) -> None:
        # Some models pass `top_k` to their router but not to `FusedMoE`, so fall back to the value
        # in the model's config.
        top_k = self.moe_runner_config.top_k or self.state.architecture.experts_per_token
        if top_k is None:
            return
        weight = self.weights[0].packed()
        (experts, _, hidden), where = weight.shape, weight.data.device
        flags = compat.worker_flags()
        chunk = flags.chunked_prefill_size or 0
        most = (chunk if chunk > 0 else flags.max_prefill_tokens) * (flags.attn_dp_size or 1)
        for tokens in warm_up.expert_token_counts(weight, dtype, top_k, max(most, 2048)):
            x = torch.zeros((tokens, hidden), dtype=dtype, device=where)
            self._forward(layer, x, *warm_up.even_routes(tokens, experts, top_k, where))
