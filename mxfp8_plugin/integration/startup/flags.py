"""Checks an mxfp8 launch's flags before any worker starts, and keeps SGLang from changing them."""

import logging
from collections.abc import Callable
from typing import Any

from mxfp8_kernels.host import flag_values, implied_compute
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.contract.check import require
from mxfp8_plugin.integration.contract.table import Feature
from mxfp8_plugin.integration.startup import cpu
from mxfp8_plugin.runtime.settings import read_settings

_BACKEND_FLAGS = {
    "fp8_gemm_runner_backend": "--fp8-gemm-backend",
    "moe_runner_backend": "--moe-runner-backend",
}

# Features that would read or write packed weights by themselves.
_REFUSED_FLAGS = (
    "enable_paged_experts",
    "kt_weight_path",
    "remote_instance_weight_loader_start_seed_via_transfer_engine",
)
# Flags that do the same unless they have this value.
_ONLY_VALUES = {"dwdp_size": 1, "offload_mode": "cpu", "weight_cache_mode": "off"}
_DISPATCH_FLAGS = ("moe_a2a_backend", "speculative_moe_a2a_backend")
_LOAD_FORMAT_FLAGS = ("load_format", "speculative_draft_load_format")
_REFUSED_LOAD_FORMATS = (
    *("bitsandbytes", "expert_pack", "flash_rl", "gguf"),  # other quantization formats
    *("ipc_cache", "layered", "presharded", "remote_instance"),  # raw copies of parameters
)


def install() -> None:
    compat.get("add_moe_backends")([value for value in flag_values("MoE") if value != "auto"])
    compat.get("resolution_hook")("handle_moe_kernel_config")(_resolve_backends)
    logging.getLogger("sglang.srt.configs.model_config").addFilter(_not_about_upstream_mxfp8)


def _not_about_upstream_mxfp8(record: logging.LogRecord) -> bool:
    """SGLang warns that its own mxfp8 kernels may be slow. They are not the ones in use."""
    return not record.getMessage().startswith("mxfp8 quantization is not fully optimized")


def _resolve_backends(server_args: Any, previous: Callable[[Any], None]) -> None:
    if compat.get("model_config_of")(server_args).quantization != "mxfp8":
        previous(server_args)
        return
    compute = read_settings().compute
    flags = compat.Flags(server_args)
    _refuse_unsupported(flags)
    if cpu.is_plain_cpu(flags):
        require(Feature.CPU)
    if flags.enable_lora or flags.lora_paths:
        require(Feature.LORA)
    deterministic = flags.enable_deterministic_inference or flags.rl_on_policy_target is not None
    # `server_args` holds what the user typed. `flags` may already name SGLang's default kernels.
    typed = {field: getattr(server_args, field) for field in _BACKEND_FLAGS}
    for field, backend in typed.items():
        choices = flag_values("MoE" if field.startswith("moe") else "dense")
        if backend not in choices:
            raise ValueError(
                f"{_BACKEND_FLAGS[field]} {backend} cannot serve mxfp8; use {', '.join(choices)}"
            )
        if (implied := implied_compute(backend)) and compute not in ("auto", implied):
            raise ValueError(
                f"{_BACKEND_FLAGS[field]} {backend} means {implied} compute, but "
                f"MXFP8_COMPUTE={compute}; drop one of them"
            )
        if deterministic and backend not in (invariant := flag_values(deterministic=True)):
            raise ValueError(
                f"{_BACKEND_FLAGS[field]} {backend} picks its kernels by the batch's size, so it "
                f"cannot honour --enable-deterministic-inference; use {' or '.join(invariant)}"
            )
    # SGLang's step turns "auto" into a FlashInfer backend and refuses "cutlass" with expert
    # parallelism, both for the sake of its own kernels. It leaves "triton" alone.
    declare = compat.get("declare_resolution")
    declare(server_args, "mxfp8 plugin", moe_runner_backend="triton")
    previous(server_args)
    if typed["moe_runner_backend"].startswith("flashinfer"):
        # Under these values SGLang's layers skip top-k or keep global expert ids, for a runner that
        # the plugin replaces. The plugin itself reads what was typed.
        del typed["moe_runner_backend"]
    declare(server_args, "mxfp8 plugin", **typed)


def _refuse_unsupported(flags: compat.Flags) -> None:
    for field in _REFUSED_FLAGS:
        if getattr(flags, field):
            raise ValueError(f"--{field.replace('_', '-')} is not supported with mxfp8; drop it")
    for field, only in _ONLY_VALUES.items():
        if (value := getattr(flags, field)) not in (only, None):
            raise ValueError(
                f"--{field.replace('_', '-')} {value} is not supported with mxfp8; use {only}"
            )
    for field in _LOAD_FORMAT_FLAGS:
        if (value := getattr(flags, field)) in _REFUSED_LOAD_FORMATS:
            raise ValueError(
                f"--{field.replace('_', '-')} {value} is not supported with mxfp8, because it "
                "writes past the layers' weight loaders; use auto or sharded_state"
            )
    for field in _DISPATCH_FLAGS:
        if (value := getattr(flags, field)) not in (None, "none", "deepep"):
            raise ValueError(
                f"--{field.replace('_', '-')} {value} is not supported with mxfp8; "
                "use deepep, or none, which --ep-size works with"
            )
