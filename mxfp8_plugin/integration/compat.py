"""Every SGLang name that we patch or that is not part of its interface for quantization methods."""

import functools
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import sglang
import torch

KNOWN_VERSIONS = ("0.5.23", "1.0.1")

_UPDATER = ".model_executor.model_runner_components.weight_updater"
_LATENT = ".models.deepseek_common.attention_backend_handler"
_CONTROL = ".managers.tokenizer_control_mixin:TokenizerControlMixin"
_UPDATES = ".managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"

# A module that starts with a dot is in sglang.srt.
NAMES = {
    "parse_quantization": ".configs.model_config:ModelConfig._parse_quant_hf_config",
    "read_config_file": "transformers.configuration_utils:PreTrainedConfig._dict_from_json_file",
    "add_moe_backends": ".arg_groups.choices:add_mxfp8_moe_runner_backend_choices",
    "declare_resolution": ".arg_groups.overrides:declare_resolution",
    "model_config_of": ".arg_groups.overrides:model_config_of",
    "resolving_view": ".arg_groups.overrides:resolving_view",
    "resolution_hook": ".arg_groups.resolution_hooks:register_resolution_hook",
    "streamed_mark": ".model_loader.weight_utils:RUNAI_STREAMER_TENSOR_ATTR",
    "attention": ".layers.radix_attention:RadixAttention",
    "server_args": ".runtime_context:get_server_args",
    "load_model": ".model_executor.model_runner:ModelRunner.load_model",
    "get_exec": ".runtime_context:get_exec",
    "get_parallel": ".runtime_context:get_parallel",
    "is_cuda": ".utils:is_cuda",
    "cpu_engine_enabled": ".utils:is_cpu",
    "model_class": ".model_loader.loader:get_model_architecture",
    "build_model": ".model_loader.loader:_initialize_model",
    "quant_config": ".model_loader.loader:_get_quantization_config",
    "plan_shared_experts": ".model_loader.loader:resolve_shared_experts_config",
    "default_dtype": ".model_loader.loader:set_default_torch_dtype",
    "post_load_weights": ".model_loader.loader:post_load_weights",
    "finish_layers": ".model_loader.loader:DefaultModelLoader.postprocess_weights",
    "shard_pattern": ".model_loader.loader:ShardedStateLoader.DEFAULT_PATTERN",
    "load_sharded": ".model_loader.loader:ShardedStateLoader.load_model",
    "save_sharded": ".model_loader.loader:ShardedStateLoader.save_model",
    "wrap_for_lora": ".lora.layers:BaseLayerWithLoRA.__init__",
    "fill_dummy_weights": ".model_loader.loader:initialize_dummy_weights",
    "load_weights_directly": f"{_UPDATER}:_model_load_weights_direct",
    "receive_weights": f"{_UPDATER}:WeightUpdater.receive_weights_from_distributed",
    "from_disk": f"{_UPDATES}.update_weights_from_disk",
    "from_tensor": f"{_UPDATES}.update_weights_from_tensor",
    "from_distributed": f"{_UPDATES}.update_weights_from_distributed",
    "from_ipc": f"{_UPDATES}.update_weights_from_ipc",
    "begin_update": f"{_UPDATES}.begin_weight_update",
    "end_update": f"{_UPDATES}.end_weight_update",
    "resume_memory": f"{_UPDATES}.resume_memory_occupation",
    "check_weights": f"{_UPDATES}.check_weights",
    "updated_runners": f"{_UPDATES}._select_runners",
    "queue_request": ".managers.scheduler:Scheduler._add_request_to_queue",
    "continue_generation": ".managers.scheduler:Scheduler.continue_generation",
    "prepare_abort": ".disaggregation.utils:prepare_abort",
    "session_call": f"{_CONTROL}._weight_update_session_call",
    "set_weight_version": f"{_CONTROL}.update_weight_version",
    "send_disk_update": ".managers.tokenizer_manager:TokenizerManager.update_weights_from_disk",
    "send_tensors": f"{_CONTROL}.update_weights_from_tensor",
    "send_broadcast": f"{_CONTROL}.update_weights_from_distributed",
    "send_ipc_update": f"{_CONTROL}.update_weights_from_ipc",
    "weights_iterator": ".model_loader.loader:DefaultModelLoader._get_weights_iterator",
    "choose_weight_files": ".model_loader.loader:filter_duplicate_safetensors_files",
    "deterministic_attention": ".arg_groups.choices:DETERMINISTIC_ATTENTION_BACKEND_CHOICES",
    "make_batch_invariant": (
        ".model_executor.model_runner:ModelRunner.maybe_enable_batch_invariant_mode"
    ),
    "sample_with_seed": ".layers.sampler:multinomial_with_seed",
    "configure_worker": ".managers.scheduler:configure_scheduler_process",
    "rotary_is_cpu": ".layers.rotary_embedding.base:_is_cpu",
    "dispatcher_device": ".layers.moe.token_dispatcher.standard:get_device",
    "pad_for_cpu": ".model_executor.model_runner:adjust_config_with_unaligned_cpu_tp",
    "latent_handlers": f"{_LATENT}:AttentionBackendRegistry",
    "latent_methods": f"{_LATENT}:AttnForwardMethod",
    "refresh_gemma_norm": ".layers.layernorm:GemmaRMSNorm.refresh_gemma_weight",
    "deepseek_block": ".models.deepseek_v2:DeepseekV2MoE",
    "glm_block": ".models.glm4_moe:Glm4MoeSparseMoeBlock",
    "glm_lite_block": ".models.glm4_moe_lite:Glm4MoeLiteSparseMoeBlock",
}
if not sglang.__version__.startswith("0.5.23"):
    NAMES["shard_rank"] = ".model_loader.loader:_checkpoint_shard_rank"

# Attributes that instances get as they are made, and that we read or set, by their class.
ATTRIBUTES = {
    _UPDATES: "tp_worker tp_cpu_group offload_tags memory_saver_adapter scheduler",
    f"{_UPDATER}:WeightUpdater": "_model_update_group custom_weight_loaders",
    ".model_executor.model_runner:ModelRunner": "model model_config kv_cache_dtype weight_updater",
    ".configs.model_config:ModelConfig": (
        "hf_config is_draft_model is_generation model_path quantization"
    ),
    ".layers.linear:LinearBase": "input_size output_size params_dtype quant_method",
    ".layers.linear:ColumnParallelLinear": "use_presharded_weights",
    ".layers.linear:MergedColumnParallelLinear": "output_sizes",
    ".layers.linear:QKVParallelLinear": "head_size v_head_size total_num_heads total_num_kv_heads",
    ".layers.moe.fused_moe_triton:FusedMoE": (
        "hidden_size intermediate_size_per_partition moe_runner_config moe_tp_size num_experts "
        "num_fused_shared_experts num_local_experts use_presharded_weights"
    ),
    ".layers.layernorm:RMSNorm": (
        "cast_x_before_out_mul fp32_residual has_weight hidden_size override_orig_dtype "
        "variance_epsilon variance_size_override"
    ),
    ".layers.quantization.kv_cache:BaseKVCacheMethod": "k_scale k_scale_float v_scale_float",
    ".layers.moe.utils:SharedExpertsConfig": "num_fused_shared_experts",
    ".models.qwen3_moe:Qwen3MoeAttention": "q_norm q_size",
}

_SCALING_OFF_CUDA = ("deepseek_block", "glm_block", "glm_lite_block")


def _version() -> str:
    return str(sglang.__version__).split("+")[0].split(".post")[0]


def check_sglang() -> None:
    if _version() not in KNOWN_VERSIONS:
        raise RuntimeError(
            f"SGLang {sglang.__version__} is not a version that it knows; "
            f"install SGLang {' or '.join(KNOWN_VERSIONS)}"
        )


def _full_name(key: str) -> str:
    return f"sglang.srt{NAMES[key]}" if NAMES[key].startswith(".") else NAMES[key]


def _locate(key: str) -> tuple[Any, str]:
    module, _, path = _full_name(key).partition(":")
    *owners, name = path.split(".")
    try:
        owner = pkgutil.resolve_name(f"{module}:{'.'.join(owners)}")
        getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(
            f"the mxfp8 plugin needs {_full_name(key)}, which SGLang "
            f"{sglang.__version__} does not provide: {error}"
        ) from error
    return owner, name


def get(key: str) -> Any:
    return getattr(*_locate(key))


def is_imported(key: str) -> bool:
    return _full_name(key).partition(":")[0] in sys.modules


def replace(key: str, value: Any) -> None:
    setattr(*_locate(key), value)


def wrap(key: str, wrapper: Callable[..., Any], static: bool = False) -> None:
    """Have `wrapper(original, *args, **kwargs)` called instead. SGLang's own hooks hide errors."""
    original = get(key)

    @functools.wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    replace(key, staticmethod(wrapped) if static else wrapped)


def requested_backends() -> dict[str, str]:
    """The backend flags by kind of layer, in a worker."""
    flags = get("get_exec")()
    return {"dense": flags.kernel.fp8_gemm_runner_backend, "MoE": flags.moe.moe_runner_backend}


def update_group(updater: Any, name: str) -> Any:
    """The process group that a trainer set up under this name, or None."""
    return updater._model_update_group.get(name)


def retire_request(scheduler: Any, request: Any) -> None:
    """Send the reply of a request that was aborted before it was queued."""
    if hasattr(scheduler, "request_retirer"):
        scheduler.request_retirer.retire_unadmitted(request)
    else:
        scheduler.retire_unadmitted_request(request)


def worker_flags() -> Any:
    return get("resolving_view")(get("server_args")())


def qk_norm_may_read_whole_qkv() -> bool:
    """Qwen3 has kernels that do: behind a flag in 0.5.23, and by default later."""
    flagged = worker_flags().enable_fused_qk_norm_rope or get("cpu_engine_enabled")()
    return bool(flagged) or _version() != "0.5.23"


def scales_routed_experts(block: object) -> bool:
    """Whether this MoE block applies the routed scaling factor that it also gives its experts."""
    classes = {f"{cls.__module__}:{cls.__name__}" for cls in type(block).__mro__}
    return not get("is_cuda")() and any(_full_name(key) in classes for key in _SCALING_OFF_CUDA)


def derive_weights(model: Any) -> None:
    """What a model's own loading code would have made from parameters that were written past it."""
    get("post_load_weights")(model)
    for module in model.modules():
        if hasattr(module, "refresh_gemma_weight"):
            module.refresh_gemma_weight()


def swaps_parameters() -> bool:
    """Whether torch, on SGLang's behalf, looks up a layer's parameters as its attributes."""
    flags = worker_flags()
    offloads = flags.cpu_offload_gb > 0 or (flags.offload_group_size or 0) > 0
    return bool(offloads or flags.enable_torch_compile)


def shard_files(load_config: Any) -> str:
    """A glob for this rank's files of sharded state."""
    pattern = (load_config.model_loader_extra_config or {}).get("pattern", get("shard_pattern"))
    rank = get("get_parallel")().tp_rank if _version() == "0.5.23" else get("shard_rank")()
    return str(pattern.format(rank=rank, part="*"))


def make_compilable(model: Any) -> None:
    """Two faults that --enable-torch-compile has with or without mxfp8."""
    for module in model.modules() if worker_flags().enable_torch_compile else ():
        # Inductor (torch 2.11) copies a V cache that it writes to from the wrong offset.
        if isinstance(module, get("attention")):
            module.forward = torch.compiler.disable(module.forward)
        # Qwen3-MoE's RoPE also stores the KV cache, which its plain-torch form refuses to do.
        if hasattr(module, "compatible_with_fused_kv_buffer"):
            module.compatible_with_fused_kv_buffer = False
