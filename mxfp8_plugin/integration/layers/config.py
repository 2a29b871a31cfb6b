"""The quantization config, which SGLang asks for each layer's quantization method."""

from functools import cached_property
from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization.fp8 import Fp8Config, Fp8KVCacheMethod
from sglang.srt.layers.radix_attention import RadixAttention
from torch import nn

from mxfp8_plugin.checkpoint import layer_names
from mxfp8_plugin.integration.layers.linear import Mxfp8LinearMethod, plain_method
from mxfp8_plugin.integration.layers.method import mark_left_out
from mxfp8_plugin.integration.layers.model_state import Origin, new_state
from mxfp8_plugin.integration.layers.moe import Mxfp8MoEMethod
from mxfp8_plugin.policy.rules import Decision, Layer, Reason
from mxfp8_plugin.runtime.state import ModelState


# SGLang replaces any "mxfp8" config class that is not an Fp8Config with its own.
class Mxfp8Config(Fp8Config):
    def __init__(self, **upstream_arguments: Any) -> None:
        super().__init__(**{**upstream_arguments, "use_mxfp8": True})
        # With a block size, SGLang would take our parameters for its own block-scaled ones.
        self.weight_block_size = None
        self.origin: Origin | None = None  # set by the loading hooks
        self._name_mapper: Any = None

    @cached_property
    def state(self) -> ModelState:
        """Made on demand, because it reads the checkpoint and SGLang discards most configs."""
        state = new_state(self.origin, self._rename)
        if state.fp8_kv_cache:
            self.kv_cache_quant_algo = "FP8"  # --kv-cache-dtype auto reads this
        return state

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Mxfp8Config":
        """The dialect is read later, with the state: this dict lacks ModelOpt's side file."""
        return cls(packed_modules_mapping=config.get("packed_modules_mapping"))

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]  # float32 on the CPU only

    def get_min_capability(self) -> int:
        return 0  # `ModelState.plan` refuses a GPU that is too old, with a better message

    def get_cache_scale(self, name: str) -> None:
        """Some models call this on any config. `KvScales` has already taken the scales by then."""

    def apply_weight_name_mapper(self, hf_to_sglang_mapper: Any) -> None:
        self._name_mapper = hf_to_sglang_mapper

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        if isinstance(layer, RadixAttention):
            return Fp8KVCacheMethod(self)
        if not isinstance(layer, FusedMoE | LinearBase):
            return None
        is_moe, reason = isinstance(layer, FusedMoE), decide(self, layer, prefix, False).reason
        if reason is None:
            return (Mxfp8MoEMethod if is_moe else Mxfp8LinearMethod)(self, self.state, prefix)
        mark_left_out(layer, reason)
        return None if is_moe else plain_method(self)

    def _rename(self, name: str) -> str:
        renamed = self._name_mapper.apply_list([name]) if self._name_mapper else []
        return next(iter(renamed), name)


def decide(config: Mxfp8Config, layer: Any, name: str, name_is_whole: bool = True) -> Decision:
    """Ask the policy whether SGLang's linear or MoE layer of this name is quantized."""
    shapes = []
    if hasattr(layer, "num_fused_shared_experts"):
        routed = layer.num_experts - layer.num_fused_shared_experts
        parts = layer_names.expert_parts(name, routed)
    elif layer_names.is_separate_expert(name):
        return Decision(Reason.OWN_EXPERTS)
    else:
        parts = layer_names.linear_parts(name, config.packed_modules_mapping)
        shapes = [(layer.output_size, layer.input_size)]
    return config.state.coverage.decide(Layer(name, parts, shapes, name_is_whole=name_is_whole))
