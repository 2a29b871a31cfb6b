"""Decides which fusions a model gets: its code is known, or they pass a simulation."""

import inspect
import logging
import sys
from pathlib import Path
from typing import Any

from torch import nn

from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.contract import tested
from mxfp8_plugin.integration.contract.check import why_off
from mxfp8_plugin.integration.contract.table import Feature
from mxfp8_plugin.integration.fusion import simulation
from mxfp8_plugin.integration.fusion.families import Family, Fusion, family_of, part
from mxfp8_plugin.integration.fusion.models import Fuser
from mxfp8_plugin.runtime.fused import FusionOutcome
from mxfp8_plugin.runtime.state import state_of

logger = logging.getLogger(__name__)

# With any other value, SGLang wraps or moves the layers, or reads what passes between them.
PLAIN_FLAGS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("attn_dp_size", "attn_cp_size", "dcp_size"), (1, None)),
    **dict.fromkeys(("moe_a2a_backend", "speculative_moe_a2a_backend"), ("none", None)),
    "offload_group_size": (-1, 0, None),
    **dict.fromkeys(
        (
            "cpu_offload_gb",
            "debug_tensor_dump_output_folder",
            "enable_attn_tp_input_scattered",
            "enable_deterministic_inference",
            "enable_layernorm_sp",
            "enable_lora",
            "enable_prefill_cp",
            "enable_torch_compile",
            "enable_two_batch_overlap",
            "forward_hooks",
            "moe_dense_tp_size",
            "msprobe_dump_config",
        ),
        (False, None, []),
    ),
}


def fuse(model: nn.Module) -> FusionOutcome:
    """Install the fusions that are right for this model."""
    family = family_of(model)
    if (reason := _why_unfused(model)) or family is None:
        return FusionOutcome(f"unfused {reason or 'in this model'}")
    failures = {} if _is_known(model, family) else simulation.failures(model, family)
    for why in dict.fromkeys(failures.values()):
        names = ", ".join(fusion for fusion in failures if failures[fusion] == why)
        logger.warning("mxfp8 leaves %s unfused in this model's code: %s", names, why)
    if not (passed := [fusion for fusion in Fusion if fusion not in failures]):
        return FusionOutcome("unfused in this model's code")
    fuser = Fuser(family, passed)
    fuser.fuse(model)
    exceptions = ["attention"] if family.attention is None else []
    exceptions += [fusion for fusion in Fusion if fusion in fuser.left_out]
    if _fuses_all_reduce(part(model, family.decoder)):
        routers = " and their routers" if Fusion.ROUTER in fuser.installed else ""
        exceptions.append(f"any norms that SGLang fuses with an all-reduce{routers}")
    words = f"fused, except {', '.join(exceptions)}" if exceptions else "fused"
    return FusionOutcome(words, fuser.installed)


def _fuses_all_reduce(decoder: Any) -> bool:
    """Whether SGLang may call a kernel in place of a norm's `forward`, and so go past our fusion.

    The next layer then gets an ordinary tensor, and quantizes or routes it itself.
    """
    flags = compat.worker_flags()
    boundaries = [layer.ffn_boundary for layer in decoder.layers if "ffn_boundary" in vars(layer)]
    by_flag = flags.flashinfer_allreduce_fusion_backend or flags.enable_aiter_allreduce_fusion
    return flags.tp_size > 1 and any(by_flag or part(b, "fusions") for b in boundaries)


def _why_unfused(model: nn.Module) -> str | None:
    state = state_of(model)
    if not state.settings.fuse:
        return "by MXFP8_FUSE"
    if state.plan("dense", None).compute == "exact":
        return "in this mode"
    if why_off(Feature.FUSION):
        return "on this SGLang"
    flags = compat.worker_flags()
    unusual = (flag for flag, plain in PLAIN_FLAGS.items() if getattr(flags, flag) not in plain)
    return next((f"with --{flag.replace('_', '-')}" for flag in unusual), None)


def _is_known(model: nn.Module, family: Family) -> bool:
    """Whether the model runs a tested release's code, with no new flag, patch or hook on it."""
    named, skips_attention = part(model, family.decoder).named_modules(), family.attention is None
    # Attention that is left as it is may have any code.
    modules = [m for name, m in named if not (skips_attention and ".self_attn" in name)]
    classes = set(map(type, modules))
    files = {_file_of(base) for cls in (type(model), *classes) for base in cls.__mro__[:-1]}
    if not tested.knows_model_code(files) or tested.unknown_flags(compat.get("server_args")()):
        return False
    if any(m._forward_hooks or m._forward_pre_hooks or "forward" in vars(m) for m in modules):
        return False
    return not any(_is_patched(cls, tested.model_code()) for cls in classes)


def _file_of(cls: type) -> Path:
    return Path(getattr(sys.modules.get(cls.__module__), "__file__", None) or "")


def _is_patched(cls: type, files: set[Path]) -> bool:
    """Whether a method of one of the known classes now comes from outside SGLang and torch."""
    if not cls.__module__.startswith(("sglang.", "torch.")):
        return True
    for base in cls.__mro__[:-1]:
        if _file_of(base) in files:
            methods = filter(inspect.isfunction, vars(base).values())
            modules = (method.__globals__.get("__name__", "") for method in methods)
            if not all(name.startswith(("sglang.", "torch.")) for name in modules):
                return True
    return False
