"""Reads SGLang's names, flags and private attributes, all of which the contract lists."""

from typing import Any

import torch

from mxfp8_plugin.integration.contract import check
from mxfp8_plugin.integration.contract.table import TABLE

# Off CUDA, these MoE blocks apply the routed scaling factor that they also give their experts.
BLOCKS_THAT_SCALE = ("DeepseekV2MoE", "Glm4MoeSparseMoeBlock", "Glm4MoeLiteSparseMoeBlock")
# The method that MiniMax-M3's MoE block calls in place of its gate.
MINIMAX_M3_LOGITS = "_compute_router_logits"


def get(key: str) -> Any:
    return check.find(TABLE[key])


class Flags:
    """A launch's flags, as far as they are resolved. One that this SGLang lacks reads as None."""

    def __init__(self, server_args: Any) -> None:
        self._view = get("resolving_view")(server_args)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._view, name, None)


def worker_flags() -> Flags:
    return Flags(get("server_args")())


def update_group(updater: Any, name: str) -> Any:
    """The process group that a trainer set up under this name, or None."""
    return updater._model_update_group.get(name)


def scheduler_infos(controller: Any) -> list[dict[str, Any]]:
    """The handshakes that the data-parallel controller got from its schedulers."""
    return list(controller._scheduler_init_infos)


def set_lora_row_order(wrapper: Any, interleaved: bool) -> None:
    """SGLang guesses gate and up's order from `gemm1_alpha`, which is wrong for MiniMax-M3."""
    wrapper._uses_interleaved_gate_up = interleaved


def retire_request(scheduler: Any, request: Any) -> None:
    """Send the reply of a request that was aborted before it was queued."""
    if hasattr(scheduler, "request_retirer"):
        scheduler.request_retirer.retire_unadmitted(request)
    else:
        scheduler.retire_unadmitted_request(request)


def scales_routed_experts(block: object) -> bool:
    """Whether this MoE block applies the routed scaling factor that it also gives its experts."""
    classes = (cls.__name__ for cls in type(block).__mro__)
    return not get("is_cuda")() and any(name in BLOCKS_THAT_SCALE for name in classes)


def derive_weights(model: Any) -> None:
    """Recompute the tensors that `load_weights` derives, after parameters were written directly."""
    for module in model.modules():
        # DeepSeek-V4's position embeddings were saved reordered, and must not be reordered again.
        if hasattr(module, "ape_converted"):
            module.ape_converted = True
    get("post_load_weights")(model)
    for module in model.modules():
        if hasattr(module, "refresh_gemma_weight"):
            module.refresh_gemma_weight()


def swaps_parameters() -> bool:
    """Whether offloading or torch.compile reads parameters as attributes, which a guard forbids."""
    flags = worker_flags()
    offloads = (flags.cpu_offload_gb or 0) > 0 or (flags.offload_group_size or 0) > 0
    return bool(offloads or flags.enable_torch_compile)


def shard_files(load_config: Any) -> str:
    """A glob for this rank's files of sharded state."""
    pattern = (load_config.model_loader_extra_config or {}).get("pattern", get("shard_pattern"))
    numbers_stages = check.problem(TABLE["shard_rank"]) is None
    rank = get("shard_rank")() if numbers_stages else get("get_parallel")().tp_rank
    return str(pattern.format(rank=rank, part="*"))


def make_compilable(model: Any) -> None:
    """Work around two bugs that --enable-torch-compile has with or without mxfp8."""
    for module in model.modules() if worker_flags().enable_torch_compile else ():
        # Inductor (torch 2.11) copies a V cache that it writes to from the wrong offset.
        if isinstance(module, get("attention")):
            module.forward = torch.compiler.disable(module.forward)
        # Qwen3-MoE's RoPE also stores the KV cache, which its plain-torch form refuses to do.
        if hasattr(module, "compatible_with_fused_kv_buffer"):
            module.compatible_with_fused_kv_buffer = False
