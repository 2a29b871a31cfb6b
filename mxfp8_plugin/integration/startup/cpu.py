"""Lets SGLang run with `--device cpu` on a plain CPU, where it otherwise fails to start.

This applies with or without mxfp8, so that a baseline can be served beside it. SGLang's own CPU
engine (SGLANG_USE_CPU_ENGINE=1) and every other device are left alone.
"""

import os
from collections.abc import Callable
from typing import Any

import torch

from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.contract import patches
from mxfp8_plugin.integration.contract.check import why_off
from mxfp8_plugin.integration.contract.table import Feature, Phase
from mxfp8_plugin.integration.startup import cpu_invariance

# Left to itself, every rank would take most of the machine's memory for its KV cache.
_KV_TOKENS = 8192


ROTARY_IS_CPU = True  # otherwise SGLang's rotary embedding imports vLLM's kernel


def install() -> None:
    if why_off(Feature.CPU) is None:
        compat.get("resolution_hook")("handle_cpu_backends")(_choose_defaults)


def is_plain_cpu(flags: compat.Flags) -> bool:
    return flags.device == "cpu" and not compat.get("cpu_engine_enabled")()


def _choose_defaults(server_args: Any, previous: Callable[[Any], None]) -> None:
    if is_plain_cpu(flags := compat.Flags(server_args)):
        defaults = {"attention_backend": "torch_native", "max_total_tokens": _KV_TOKENS}
        # torch_native attends to each request separately, so it is batch-invariant.
        if "torch_native" not in (choices := compat.get("deterministic_attention")):
            choices.append("torch_native")
        unset = {name: value for name, value in defaults.items() if getattr(flags, name) is None}
        compat.get("declare_resolution")(server_args, "mxfp8 plugin on the CPU", **unset)
    previous(server_args)


def configure_worker(original: Callable[..., Any], server_args: Any, **kwargs: Any) -> Any:
    if is_plain_cpu(flags := compat.Flags(server_args)):
        if flags.enable_deterministic_inference:
            patches.apply(Phase.CPU_DETERMINISTIC)
        _patch_worker((flags.dp_size or 1) * flags.tp_size * flags.pp_size)
    return original(server_args=server_args, **kwargs)


def _patch_worker(ranks: int) -> None:
    patches.apply(Phase.CPU_WORKER)
    # torch_native reads keys from the cache, where latent attention keeps only the absorbed form.
    absorbed = compat.get("latent_methods").MLA
    compat.get("latent_handlers").register("torch_native", lambda *_: absorbed)
    if not torch.cuda.is_available():
        torch.cuda.synchronize = lambda device=None: None  # called when memory is released
        torch.cuda.set_device = lambda device: None  # called by Ray's scheduler actor
    os.environ.setdefault("SGLANG_NCCL_SO_PATH", "none")  # NCCL rejects a CPU device
    if ranks > 1:
        # SGLang asserts one NUMA node per rank unless it is given each rank's cores.
        cores = sorted(os.sched_getaffinity(0))
        shares = [cores[rank::ranks] or cores for rank in range(ranks)]
        binding = "|".join(",".join(map(str, share)) for share in shares)
        os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", binding)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, len(cores) // ranks))


def dispatcher_device(original: Any, *args: Any) -> str:
    return "cpu"  # SGLang's own answer requires an accelerator


def skip_padding(original: Any, model_config: Any, *args: Any) -> Any:
    """SGLang would pad heads and sizes, which only its CPU engine's loaders know how to fill."""
    return model_config


def make_batch_invariant(original: Any, runner: Any) -> None:
    cpu_invariance.enable()


def sample_with_seed(original: Any, *args: torch.Tensor) -> torch.Tensor:
    return cpu_invariance.sample_with_seed(*args)
