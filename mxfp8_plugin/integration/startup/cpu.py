"""Lets SGLang run with `--device cpu` on a plain CPU, where it otherwise fails to start.

This applies with or without mxfp8, so that a baseline can be served beside it. SGLang's own CPU
engine (SGLANG_USE_CPU_ENGINE=1) and every other device are left alone.
"""

import os
from collections.abc import Callable
from typing import Any

import torch

from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.startup import cpu_invariance

# Left to itself, every rank would take most of the machine's memory for its KV cache.
_KV_TOKENS = 8192


def install() -> None:
    compat.get("resolution_hook")("handle_cpu_backends")(_choose_defaults)
    if compat.is_imported("configure_worker"):  # if not, this process is no worker
        compat.wrap("configure_worker", _configure_worker)


def _flags_if_plain_cpu(server_args: Any) -> Any:
    flags = compat.get("resolving_view")(server_args)
    return flags if flags.device == "cpu" and not compat.get("cpu_engine_enabled")() else None


def _choose_defaults(server_args: Any, previous: Callable[[Any], None]) -> None:
    if (flags := _flags_if_plain_cpu(server_args)) is not None:
        defaults = {"attention_backend": "torch_native", "max_total_tokens": _KV_TOKENS}
        # It attends to each request by itself.
        if "torch_native" not in (choices := compat.get("deterministic_attention")):
            choices.append("torch_native")
        unset = {name: value for name, value in defaults.items() if getattr(flags, name) is None}
        compat.get("declare_resolution")(server_args, "mxfp8 plugin on the CPU", **unset)
    previous(server_args)


def _configure_worker(
    original: Callable[..., Any], server_args: Any, *args: Any, **kwargs: Any
) -> Any:
    if (flags := _flags_if_plain_cpu(server_args)) is not None:
        if flags.enable_deterministic_inference:
            compat.replace("make_batch_invariant", lambda _: cpu_invariance.enable())
            compat.replace("sample_with_seed", cpu_invariance.sample_with_seed)
        _patch_worker(flags.dp_size * flags.tp_size * flags.pp_size)
    return original(server_args, *args, **kwargs)


def _patch_worker(ranks: int) -> None:
    compat.replace("rotary_is_cpu", True)  # else it imports vLLM's kernel
    compat.replace("dispatcher_device", lambda *_: "cpu")  # else it wants an accelerator
    # It pads heads and sizes, which only its own CPU engine's loaders then know how to fill.
    compat.replace("pad_for_cpu", lambda model_config, *_: model_config)
    # torch_native reads keys from the cache, where latent attention keeps only the absorbed form.
    absorbed = compat.get("latent_methods").MLA
    compat.get("latent_handlers").register("torch_native", lambda *_: absorbed)
    if not torch.cuda.is_available():
        torch.cuda.synchronize = lambda device=None: None  # called when memory is released
    os.environ.setdefault("SGLANG_NCCL_SO_PATH", "none")  # NCCL rejects a CPU device
    if ranks > 1:
        # SGLang asserts one NUMA node per rank unless it is given each rank's cores.
        cores = sorted(os.sched_getaffinity(0))
        shares = [cores[rank::ranks] or cores for rank in range(ranks)]
        binding = "|".join(",".join(map(str, share)) for share in shares)
        os.environ.setdefault("SGLANG_CPU_OMP_THREADS_BIND", binding)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, len(cores) // ranks))
