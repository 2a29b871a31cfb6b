"""The quantization config: which method each layer gets, and on which backend."""

import logging
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from sglang.srt.layers.quantization.fp8 import Fp8Config, Fp8KVCacheMethod
from torch import nn

from mxfp8_kernels.backends.registry import (
    Plan,
    flag_values,
    implied_compute,
    plan_for_other_formats,
    runs_other_formats,
    select,
    serving_backend,
)
from mxfp8_kernels.core import device
from mxfp8_kernels.core.packed import MXFP8, WeightFormat
from mxfp8_kernels.host import self_check
from mxfp8_kernels.tiles import selection
from mxfp8_plugin.checkpoint import layer_names
from mxfp8_plugin.checkpoint.arrangement import Arrangement
from mxfp8_plugin.checkpoint.manifest import Manifest, read_manifest
from mxfp8_plugin.checkpoint.model_facts import ModelFacts
from mxfp8_plugin.checkpoint.stream import WeightStream
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.startup import checkpoints
from mxfp8_plugin.policy.coverage import Coverage
from mxfp8_plugin.policy.rules import Decision, Layer, Policy, Reason
from mxfp8_plugin.runtime.settings import read_settings
from mxfp8_plugin.weights.update.architecture import Architecture
from mxfp8_plugin.weights.update.ledger import Ledger
from mxfp8_plugin.weights.update.writes import Needs

logger = logging.getLogger(__name__)


def _intermediate_sizes(config: Mapping[Any, Any]) -> Iterator[int]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _intermediate_sizes(value)
        elif isinstance(value, int) and "intermediate_size" in str(key):
            yield value


# SGLang swaps any class that is not an Fp8Config for its own.
class Mxfp8Config(Fp8Config):
    """Modules that need SGLang's layers are imported late: every process imports this one."""

    def __init__(self, **upstream_arguments: Any) -> None:
        from mxfp8_plugin.integration.loading import hooks

        super().__init__(**{**upstream_arguments, "use_mxfp8": True})
        # With a block size, stock code would take our parameters for its own block-scaled ones.
        self.weight_block_size = None
        self.settings = read_settings()
        selection.use_tables(self.settings.tiles)
        self.compute = self.settings.compute
        self.coverage = Coverage(Policy(ignore=self.settings.ignore, online=True))
        self.stream = WeightStream()
        self.architecture = Architecture()
        self.needs, self.ledger = Needs(), Ledger()
        self.unpadded_sizes: set[int] = set()
        self.source, self.loaded = "quantized at load", False
        self.dtype = torch.bfloat16
        self.origin: tuple[Any, Any] | None = None  # SGLang's model config and load config
        self._has_read = False
        self._where = torch.device("cpu")
        self._name_mapper: Any = None
        hooks.install()

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Mxfp8Config":
        """The dialect is read in `read_checkpoint`: this dict lacks ModelOpt's side file."""
        return cls(packed_modules_mapping=config.get("packed_modules_mapping"))

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]  # the last on the CPU only

    def get_min_capability(self) -> int:
        return 0  # `plan` refuses a GPU, and says which would work

    def get_cache_scale(self, name: str) -> None:
        """Some models ask any config this. KV-cache scales are loaded before they see them."""

    def apply_weight_name_mapper(self, hf_to_sglang_mapper: Any) -> None:
        self._name_mapper = hf_to_sglang_mapper

    def read_checkpoint(self) -> bool:
        """Once, and only on demand: SGLang makes several configs. False if there is no origin."""
        if self.origin is not None and not self._has_read:
            model_config, load_config = self.origin
            manifest = checkpoints.read_checkpoint(model_config, load_config)
            hf_config = model_config.hf_config.to_dict()
            whole = not checkpoints.is_sharded(load_config)
            folder = checkpoints.local_folder(model_config) if whole else None
            self.architecture = Architecture.of(
                hf_config, read_manifest(folder) if folder else None
            )
            self._use_checkpoint(manifest, hf_config, model_config.is_draft_model, whole)
            self._has_read = True
        return self._has_read

    def _use_checkpoint(
        self, manifest: Manifest, model_config: Mapping[str, Any], is_draft: bool, whole: bool
    ) -> None:
        def rename(name: str) -> str:
            renamed = self._name_mapper.apply_list([name]) if self._name_mapper else []
            return next(iter(renamed), name)

        dialect, facts = manifest.dialect, ModelFacts.of(model_config)
        policy = Policy(facts, self.settings.ignore, dialect, online=True, is_draft=is_draft)
        depth = self.architecture.depth if is_draft and whole else None
        self.coverage = Coverage(policy, manifest.matrices, rename, depth)
        self.stream.arrangement = Arrangement(self.architecture.config)
        self.unpadded_sizes = set(_intermediate_sizes(model_config))
        self.stream.labels = manifest.labels()
        if self.coverage.serialized:
            self.source = f"checkpoint dialect {dialect.name if dialect else 'undeclared'}"
        if dialect is not None and dialect.weight_only and self.compute == "auto":
            self.compute = "weight-only"
        if dialect is not None and dialect.fp8_kv_cache:
            self.kv_cache_quant_algo = "FP8"  # what --kv-cache-dtype auto goes by

    @cached_property
    def device(self) -> device.Device:
        """First asked while SGLang builds the model, when its device is torch's default."""
        return device.describe(torch.empty(0).device)

    def plan(
        self, kind: str, shape: tuple[int, ...] | None, weight_format: WeightFormat = MXFP8
    ) -> Plan:
        requested = compat.requested_backends()
        # A mode that either flag implies holds for all layers. A setting against it was refused.
        compute = implied_compute(*requested.values()) or self.compute
        deterministic = compat.get("get_exec")().deterministic.enable_deterministic_inference
        backend = serving_backend(self.device, requested[kind], deterministic)
        if weight_format == MXFP8:
            return select(self.device, compute, backend, shape)
        if not runs_other_formats(backend):
            *others, last = filter(runs_other_formats, flag_values("MoE"))
            raise ValueError(
                f"backend {backend} cannot run {weight_format} experts; use --moe-runner-backend "
                f"{', '.join(others)} or {last}, without deterministic inference"
            )
        return plan_for_other_formats(self.device)

    def check_device(self, dtype: torch.dtype) -> None:
        """Refuse a device, mode or backend that cannot serve, before anything is allocated."""
        for kind in compat.requested_backends():
            self.plan(kind, None)
        if dtype == torch.float32 and self.device.kind != "cpu":
            raise ValueError("on a GPU, mxfp8 needs --dtype bfloat16 or float16, not float32")
        self.dtype = dtype
        self._where = torch.empty(0).device

    def check_kernels(self, plans: list[tuple[str, Plan]]) -> None:
        """Kernels that the project has not run on this GPU serve only if they are right here."""
        for kind, plan in plans:
            if self_check.has_been_run(self.device, plan.backend):
                continue
            try:
                self_check.check(self._where, plan, kind, self.dtype)
            except self_check.WrongResult as error:
                raise ValueError(
                    f"mxfp8 will not serve {kind} layers with backend {plan.backend} in compute "
                    f"{plan.compute} on {self.device}: {error}. `mxfp8 doctor` tests the others"
                ) from None
            logger.info("mxfp8 backend %s passed its self-check for %s layers", plan.backend, kind)

    def decide(self, layer: Any, name: str, name_is_whole: bool = True) -> Decision:
        """Whether a linear or MoE layer of this name is quantized."""
        shapes = []
        if hasattr(layer, "num_fused_shared_experts"):
            routed = layer.num_experts - layer.num_fused_shared_experts
            parts = layer_names.expert_parts(name, routed)
        elif layer_names.is_separate_expert(name):
            return Decision(Reason.OWN_EXPERTS)
        else:
            parts = layer_names.linear_parts(name, self.packed_modules_mapping)
            shapes = [(layer.output_size, layer.input_size)]
        return self.coverage.decide(Layer(name, parts, shapes, name_is_whole=name_is_whole))

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        from sglang.srt.layers.linear import LinearBase
        from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
        from sglang.srt.layers.radix_attention import RadixAttention

        from mxfp8_plugin.integration.layers.linear import Mxfp8LinearMethod, plain_method
        from mxfp8_plugin.integration.layers.method import mark_left_out
        from mxfp8_plugin.integration.layers.moe import Mxfp8MoEMethod

        if isinstance(layer, RadixAttention):
            return Fp8KVCacheMethod(self)
        if not isinstance(layer, FusedMoE | LinearBase):
            return None
        is_moe, reason = isinstance(layer, FusedMoE), self.decide(layer, prefix, False).reason
        if reason is None:
            return (Mxfp8MoEMethod if is_moe else Mxfp8LinearMethod)(self, prefix)
        mark_left_out(layer, reason)
        return None if is_moe else plain_method(self)
