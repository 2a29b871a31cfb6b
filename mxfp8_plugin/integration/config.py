"""The quantization config: which method each layer gets, and on which backend."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.layers.quantization.fp8 import Fp8Config, Fp8KVCacheMethod
from torch import nn

from mxfp8_kernels import device
from mxfp8_kernels.backends.selection import GPU_BACKENDS, Plan, select
from mxfp8_plugin import ignore
from mxfp8_plugin.integration import compat
from mxfp8_plugin.settings import read_settings
from mxfp8_plugin.summary import Summary

logger = logging.getLogger(__name__)


def _model_device() -> device.Device:
    """While SGLang builds a model, its device is torch's default."""
    return device.describe(torch.empty(0).device)


# SGLang swaps any class that is not an Fp8Config for its own.
class Mxfp8Config(Fp8Config):
    def __init__(self, **stock_arguments: Any) -> None:
        # The launcher imports this module too, and has no use for SGLang's layers.
        from mxfp8_plugin.integration import model_hooks

        super().__init__(**{**stock_arguments, "use_mxfp8": True})
        # With a block size, stock code would take our parameters for its own block-scaled ones.
        self.weight_block_size = None
        self.settings = read_settings()
        self.summary = Summary()
        self._used_patterns: set[str] = set()
        model_hooks.install()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Mxfp8Config":
        raise ValueError(
            "this checkpoint is already quantized, and mxfp8 quantizes as it loads: "
            "give it the bfloat16, float16 or float32 checkpoint"
        )

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]  # the last on the CPU only

    def get_min_capability(self) -> int:
        return 0  # `plan` refuses a GPU, and says which would work

    def plan(self, kind: str, shape: tuple[int, ...] | None) -> Plan:
        where, backend = _model_device(), compat.requested_backends()[kind]
        if where.kind == "cpu" and backend in GPU_BACKENDS:
            backend = "reference"  # so that one command line serves everywhere; the log says so
        return select(where, self.settings.compute, backend, shape)

    def check_device(self, dtype: torch.dtype) -> None:
        """Refuse a device, mode or backend that cannot serve, before anything is allocated."""
        for kind in compat.requested_backends():
            self.plan(kind, None)
        if dtype == torch.float32 and _model_device().kind != "cpu":
            raise ValueError("on a GPU, mxfp8 needs --dtype bfloat16 or float16, not float32")

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        from sglang.srt.layers.linear import LinearBase
        from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
        from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod
        from sglang.srt.layers.radix_attention import RadixAttention

        from mxfp8_plugin.integration.linear import Mxfp8LinearMethod
        from mxfp8_plugin.integration.moe import Mxfp8MoEMethod

        if isinstance(layer, RadixAttention):
            return Fp8KVCacheMethod(self)
        if isinstance(layer, FusedMoE):
            parts = ignore.expert_parts(prefix, layer.num_experts - layer.num_fused_shared_experts)
            return None if self._leaves_out(prefix, parts) else Mxfp8MoEMethod(self, prefix)
        if not isinstance(layer, LinearBase):
            return None
        if prefix.endswith("kv_b_proj"):
            raise ValueError(
                f"{prefix}: mxfp8 does not support multi-head latent attention, whose loader "
                "reads this weight directly. Serve this model without --quantization mxfp8"
            )
        parts = ignore.linear_parts(prefix, self.packed_modules_mapping)
        if ignore.is_router_or_head(prefix) or self._leaves_out(prefix, parts):
            return UnquantizedLinearMethod()
        return Mxfp8LinearMethod(self, prefix)

    def _leaves_out(self, name: str, parts: Sequence[ignore.Part]) -> bool:
        stock_patterns = map(ignore.user_pattern, self.ignored_layers)  # SGLANG_FP8_IGNORED_LAYERS
        used = ignore.matching([*self.settings.ignore, *stock_patterns], name, parts)
        if used:
            self._used_patterns |= used
            self.summary.leave_out(name, "ignored")
        return bool(used)

    def report(self, model: nn.Module) -> None:
        """Log what became of the model's layers, once they are all built."""
        if compat.get("get_parallel")().tp_rank != 0:
            return
        where = _model_device()
        named = sorted(set(compat.requested_backends().values()) - {"auto"})
        note = f" (in place of {' and '.join(named)})" if named and where.kind == "cpu" else ""
        logger.info("%s", self.summary.line(self.plan("dense", None).compute, str(where), note))
        names = [name for name, _ in model.named_modules()]
        for pattern in self.settings.ignore:
            if pattern.text not in self._used_patterns and not any(map(pattern.matches, names)):
                logger.warning(
                    "MXFP8_IGNORE pattern %r matches no layer on this rank", pattern.text
                )
