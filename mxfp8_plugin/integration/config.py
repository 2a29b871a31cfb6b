"""The quantization config: which method each layer gets, and on which backend."""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.layers.quantization.fp8 import Fp8Config, Fp8KVCacheMethod
from torch import nn

from mxfp8_kernels import device
from mxfp8_kernels.backends.selection import GPU_BACKENDS, Plan, select
from mxfp8_plugin import layer_names
from mxfp8_plugin.checkpoint.manifest import Manifest
from mxfp8_plugin.checkpoint.stream import WeightStream
from mxfp8_plugin.coverage import Coverage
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
        self.compute = self.settings.compute
        self.coverage = Coverage(self.settings.ignore)
        self.stream = WeightStream()
        self.summary = Summary()
        self._name_mapper: Any = None
        model_hooks.install()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Mxfp8Config":
        """The dialect is read in `use_checkpoint`: this dict lacks ModelOpt's side file."""
        return cls(packed_modules_mapping=config.get("packed_modules_mapping"))

    def apply_weight_name_mapper(self, hf_to_sglang_mapper: Any) -> None:
        self._name_mapper = hf_to_sglang_mapper

    def use_checkpoint(self, manifest: Manifest) -> None:
        def rename(name: str) -> str:
            return (
                next(iter(self._name_mapper.apply_list([name])), name)
                if self._name_mapper
                else name
            )

        dialect = manifest.dialect
        self.coverage = Coverage(self.settings.ignore, dialect, manifest.matrices, rename)
        self.stream.labels = {
            m.name: (str(m.weight), str(m.scales)) for m in manifest.matrices if m.quantized
        }
        if self.coverage.serialized:
            self.summary.source = f"checkpoint dialect {dialect.name if dialect else 'undeclared'}"
        if dialect is not None and dialect.weight_only and self.compute == "auto":
            self.compute = "weight-only"
        if dialect is not None and dialect.fp8_kv_cache:
            self.kv_cache_quant_algo = "FP8"  # what --kv-cache-dtype auto goes by

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]  # the last on the CPU only

    def get_min_capability(self) -> int:
        return 0  # `plan` refuses a GPU, and says which would work

    def plan(self, kind: str, shape: tuple[int, ...] | None) -> Plan:
        where, backend = _model_device(), compat.requested_backends()[kind]
        if where.kind == "cpu" and backend in GPU_BACKENDS:
            backend = "reference"  # so that one command line serves everywhere; the log says so
        return select(where, self.compute, backend, shape)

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
            parts = layer_names.expert_parts(
                prefix, layer.num_experts - layer.num_fused_shared_experts
            )
            return None if self._leaves_out(prefix, parts) else Mxfp8MoEMethod(self, prefix)
        if not isinstance(layer, LinearBase):
            return None
        if prefix.endswith("kv_b_proj"):
            raise ValueError(
                f"{prefix}: mxfp8 does not support multi-head latent attention, whose loader "
                "reads this weight directly. Serve this model without --quantization mxfp8"
            )
        parts = layer_names.linear_parts(prefix, self.packed_modules_mapping)
        if layer_names.is_router_or_head(prefix) or self._leaves_out(prefix, parts):
            return UnquantizedLinearMethod()
        return Mxfp8LinearMethod(self, prefix)

    def _leaves_out(self, name: str, parts: Sequence[layer_names.Part]) -> bool:
        reason = self.coverage.why_not(name, parts)
        if reason is not None:
            self.summary.leave_out(name, reason)
        return reason is not None

    def report(self, model: nn.Module) -> None:
        """Log what became of the model's layers, once they are all built."""
        if compat.get("get_parallel")().tp_rank != 0:
            return
        where = _model_device()
        named = sorted(set(compat.requested_backends().values()) - {"auto"})
        note = f" (in place of {' and '.join(named)})" if named and where.kind == "cpu" else ""
        logger.info("%s", self.summary.line(self.plan("dense", None).compute, str(where), note))
        unused = self.coverage.unused_patterns
        unused.difference_update(
            *(self.settings.ignore.matching(n) for n, _ in model.named_modules())
        )
        for pattern in sorted(unused):
            logger.warning("MXFP8_IGNORE pattern %r matches no layer on this rank", pattern)
