"""The contract: the SGLang functions and classes that the plugin patches, calls or reads.

The plugin serves on any SGLang that passes the core rows. A failed row of a `Feature` turns off
that feature alone. `mxfp8 doctor` prints this table with the result of each row.
"""

from enum import Enum, StrEnum, auto
from typing import NamedTuple


class Feature(StrEnum):
    CORE = "core"
    UPDATES = "weight updates"
    SHARDED_STATE = "sharded state"
    SHARED_EXPERTS = "shared-expert fusion"
    FUSION = "quantizer fusion"
    MONITORING = "/server_info and /metrics"
    LORA = "LoRA"
    DEEPEP = "DeepEP"
    CPU = "serving on a CPU"
    BOM = "config.json with a BOM"
    IF_PRESENT = "used if present"  # only some versions have the name, and the others need none


class Phase(Enum):
    """When a row's patch is applied."""

    PLUGIN_LOAD = auto()  # in every process of every launch
    CPU_WORKER = auto()  # as a scheduler starts on a CPU without SGLang's CPU engine
    CPU_DETERMINISTIC = auto()  # likewise, with --enable-deterministic-inference


class Row(NamedTuple):
    target: str  # "module:name". A module that starts with a dot is inside sglang.srt.
    # The parameter names. A patched function must have exactly these, because a new parameter may
    # change what the patch should do. One that we only call may have further optional ones.
    signature: str | None = None
    # "module:name" inside this package. A function is called as `patch(original, ...)` in place of
    # the target, and any other value replaces it.
    patch: str | None = None
    feature: Feature = Feature.CORE
    members: str = ""  # attributes of the class, its instances or the module. "a|b" is either.
    phase: Phase = Phase.PLUGIN_LOAD
    patch_if_off: str | None = None  # keeps SGLang's own code from running without the feature

    @property
    def name(self) -> str:
        return f"sglang.srt{self.target}" if self.target.startswith(".") else self.target


_LOADER = ".model_loader.loader"
_RUNNER = ".model_executor.model_runner"
_UPDATER = ".model_executor.model_runner_components.weight_updater"
_UPDATES = ".managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
_CONTROL = ".managers.tokenizer_control_mixin:TokenizerControlMixin"
_LATENT = ".models.deepseek_common.attention_backend_handler"


def _of(feature: Feature, rows: dict[str, Row]) -> dict[str, Row]:
    return {key: row._replace(feature=feature) for key, row in rows.items()}


def _update_handler(name: str, route: str) -> Row:
    routes = "updates.routes"
    return Row(
        f"{_UPDATES}.{name}", "self, recv_req", f"{routes}:{route}", patch_if_off=f"{routes}:refuse"
    )


def _memory_handler(route: str) -> Row:
    """Unlike an update, it is served even if the feature is off."""
    row = _update_handler(f"{route}_occupation", route)
    return row._replace(patch_if_off=row.patch)


def _update_sender(target: str) -> Row:
    return Row(target, "async self, obj, request", "updates.weight_version:send_update")


def _on_cpu(target: str, signature: str | None, patch: str, phase: Phase = Phase.CPU_WORKER) -> Row:
    return Row(target, signature, f"startup.cpu:{patch}", phase=phase)


_STARTUP = {
    "registry": Row(
        ".layers.quantization:", members="QUANTIZATION_METHODS CPU_QUANTIZATION_METHODS"
    ),
    "model_config": Row(
        ".configs.model_config:ModelConfig",
        members="dtype hf_config is_draft_model is_generation model_path quantization revision",
    ),
    "parse_quantization": Row(
        ".configs.model_config:ModelConfig._parse_quant_hf_config",
        "self",
        "startup.checkpoints:parse_quantization",
    ),
    # Only these flags must exist. `compat.Flags` reads any other missing flag as None.
    "flags": Row(
        ".server_args:ServerArgs",
        members="chunked_prefill_size device enable_deterministic_inference "
        "fp8_gemm_runner_backend kv_cache_dtype max_prefill_tokens moe_runner_backend",
    ),
    "resolve_flags": Row(".server_args:ServerArgs.resolve_once", "self"),  # see startup/early.py
    "add_moe_backends": Row(".arg_groups.choices:add_mxfp8_moe_runner_backend_choices"),
    "declare_resolution": Row(
        ".arg_groups.overrides:declare_resolution", "server_args, source, **fields"
    ),
    "model_config_of": Row(".arg_groups.overrides:model_config_of", "server_args"),
    "resolving_view": Row(".arg_groups.overrides:resolving_view", "server_args"),
    "resolution_hook": Row(".arg_groups.resolution_hooks:register_resolution_hook", "name"),
    "resolve_moe_backend": Row(".arg_groups.moe_hook:handle_moe_kernel_config", "server_args"),
    "server_args": Row(".runtime_context:get_server_args", ""),
    "get_exec": Row(".runtime_context:get_exec", ""),
    "get_parallel": Row(".runtime_context:get_parallel", ""),
    "dispatch_backend": Row(".layers.moe.utils:get_moe_a2a_backend", ""),
    "is_cuda": Row(".utils:is_cuda", ""),
    "cpu_engine_enabled": Row(".utils:is_cpu", ""),
}

_LOADING = {
    "runner": Row(f"{_RUNNER}:ModelRunner", members="model model_config"),
    "load_model": Row(f"{_RUNNER}:ModelRunner.load_model", "self", "loading.hooks:load_model"),
    "check_expert_shards": Row(
        f"{_RUNNER}:ModelRunner.check_quantized_moe_compatibility",
        "self",
        "loading.hooks:check_expert_shards",
    ),
    "model_class": Row(
        f"{_LOADER}:get_model_architecture", "model_config", "loading.hooks:model_class"
    ),
    "quant_config": Row(
        f"{_LOADER}:_get_quantization_config",
        "model_config, load_config",
        "loading.hooks:quant_config",
    ),
    "build_model": Row(
        f"{_LOADER}:_initialize_model",
        "model_config, load_config, quant_config",
        "loading.hooks:build_model",
    ),
    "fill_dummy_weights": Row(
        f"{_LOADER}:initialize_dummy_weights",
        "model, low, high, seed",
        "loading.hooks:fill_dummy_weights",
    ),
    "weights_iterator": Row(
        f"{_LOADER}:DefaultModelLoader._get_weights_iterator",
        "self, source, resolved_source, startup_prefetch_started, startup_prefetch_active",
        "startup.checkpoints:weights_iterator",
    ),
    "choose_weight_files": Row(
        f"{_LOADER}:filter_duplicate_safetensors_files",
        "hf_weights_files, hf_folder, index_file, allow_patterns",
        "loading.first_load:choose_weight_files",
    ),
    "load_weights_directly": Row(
        f"{_UPDATER}:_model_load_weights_direct",
        "model, named_tensors",
        "loading.hooks:load_weights_directly",
    ),
    "streamed_mark": Row(".model_loader.weight_utils:RUNAI_STREAMER_TENSOR_ATTR"),
}

_LAYERS = {
    "fp8_config": Row(
        ".layers.quantization.fp8:Fp8Config",
        members="kv_cache_quant_algo packed_modules_mapping use_mxfp8 weight_block_size",
    ),
    "kv_cache_method": Row(
        ".layers.quantization.fp8:Fp8KVCacheMethod", members="k_scale k_scale_float v_scale_float"
    ),
    "method_bases": Row(
        ".layers.quantization.base_config:", members="LinearMethodBase FusedMoEMethodBase"
    ),
    "plain_methods": Row(
        ".layers.quantization.unquant:",
        members="UnquantizedLinearMethod UnquantizedFusedMoEMethod",
    ),
    "attention": Row(".layers.radix_attention:RadixAttention", members="quant_method"),
    "embeddings": Row(
        ".layers.vocab_parallel_embedding:", members="ParallelLMHead VocabParallelEmbedding"
    ),
    "linear_layers": Row(".layers.linear:", members="ReplicatedLinear RowParallelLinear"),
    "linear": Row(
        ".layers.linear:LinearBase", members="input_size output_size params_dtype quant_method"
    ),
    "column_linear": Row(".layers.linear:ColumnParallelLinear", members="use_presharded_weights"),
    "merged_linear": Row(".layers.linear:MergedColumnParallelLinear", members="output_sizes"),
    "qkv_linear": Row(
        ".layers.linear:QKVParallelLinear",
        members="head_size v_head_size total_num_heads total_num_kv_heads",
    ),
    "experts": Row(
        ".layers.moe.fused_moe_triton:FusedMoE",
        members="hidden_size intermediate_size_per_partition moe_runner_config moe_tp_size "
        "num_experts num_fused_shared_experts num_local_experts use_presharded_weights",
    ),
    "load_expert": Row(
        ".layers.moe.fused_moe_triton:FusedMoE.weight_loader",
        "self, param, loaded_weight, weight_name, shard_id, expert_id",
    ),
    "expert_options": Row(
        ".layers.moe.moe_runner:MoeRunnerConfig",
        members="activation apply_router_weight_on_input gate_up_interleaved gemm1_alpha "
        "gemm1_beta gemm1_clamp_limit is_gated no_combine routed_scaling_factor swiglu_limit top_k",
    ),
    "combine_input": Row(".layers.moe.token_dispatcher:StandardCombineInput", "hidden_states"),
}

_WEIGHT_UPDATES = {
    "messages": Row(
        ".managers.io_struct:",
        members="AbortReq BeginWeightUpdateReqInput CheckWeightsReqOutput EndWeightUpdateReqInput "
        "EndWeightUpdateReqOutput UpdateWeightFromDiskReqOutput UpdateWeightVersionReqInput "
        "UpdateWeightsFromDistributedReqOutput UpdateWeightsFromIPCReqOutput "
        "UpdateWeightsFromTensorReqOutput",
    ),
    "update_flags": Row(
        ".server_args:ServerArgs",
        members="attention_backend enable_dp_attention_local_control_broadcast pp_size",
    ),
    "update_manager": Row(
        _UPDATES, members="flush_cache memory_saver_adapter offload_tags tp_cpu_group tp_worker"
    ),
    "update_runner": Row(f"{_RUNNER}:ModelRunner", members="device kv_cache_dtype weight_updater"),
    "updater": Row(
        f"{_UPDATER}:WeightUpdater", members="_model_update_group custom_weight_loaders"
    ),
    "from_disk": _update_handler("update_weights_from_disk", "from_disk"),
    "from_tensor": _update_handler("update_weights_from_tensor", "from_tensor"),
    "from_distributed": _update_handler("update_weights_from_distributed", "from_distributed"),
    "from_ipc": _update_handler("update_weights_from_ipc", "from_ipc"),
    "begin_update": _update_handler("begin_weight_update", "begin_update"),
    "end_update": _update_handler("end_weight_update", "end_update"),
    "check_weights": _update_handler("check_weights", "check_weights"),
    "release_memory": _memory_handler("release_memory"),
    "resume_memory": _memory_handler("resume_memory"),
    "image_features": Row(".managers.mm_schedule", members="embedding_cache"),
    "updated_runners": Row(f"{_UPDATES}._select_runners", "self"),
    "receive_weights": Row(
        f"{_UPDATER}:WeightUpdater.receive_weights_from_distributed",
        "self, names, dtypes, shapes, group_name, load_format",
        "updates.routes:receive_weights",
    ),
    "scheduler": Row(
        ".managers.scheduler:Scheduler",
        members="abort_request request_retirer|retire_unadmitted_request tp_worker",
    ),
    "queue_request": Row(
        ".managers.scheduler:Scheduler._add_request_to_queue",
        "self, req, is_retracted",
        "updates.admission:queue_request",
    ),
    "continue_generation": Row(
        ".managers.scheduler:Scheduler.continue_generation",
        "self, recv_req",
        "updates.admission:continue_generation",
    ),
    "prepare_abort": Row(".disaggregation.utils:prepare_abort", "req, error_message, status_code"),
    "session_call": Row(
        f"{_CONTROL}._weight_update_session_call",
        "async self, communicator, obj",
        "updates.weight_version:session_call",
    ),
    "set_weight_version": Row(
        f"{_CONTROL}.update_weight_version", "async self, obj", "updates.weight_version:set_version"
    ),
    "send_disk_update": _update_sender(
        ".managers.tokenizer_manager:TokenizerManager.update_weights_from_disk"
    ),
    "send_tensors": _update_sender(f"{_CONTROL}.update_weights_from_tensor"),
    "send_broadcast": _update_sender(f"{_CONTROL}.update_weights_from_distributed"),
    "send_ipc_update": _update_sender(f"{_CONTROL}.update_weights_from_ipc"),
}

_SHARDED_STATE = {
    "load_sharded": Row(
        f"{_LOADER}:ShardedStateLoader.load_model",
        "self, model_config, device_config",
        "loading.sharded_state:load",
    ),
    "save_sharded": Row(
        f"{_LOADER}:ShardedStateLoader.save_model",
        "model, path, pattern, max_size",
        "loading.sharded_state:save",
        patch_if_off="loading.sharded_state:save",
    ),
    "shard_pattern": Row(f"{_LOADER}:ShardedStateLoader.DEFAULT_PATTERN"),
    "default_dtype": Row(f"{_LOADER}:set_default_torch_dtype", "dtype"),
    "post_load_weights": Row(f"{_LOADER}:post_load_weights", "model"),
    "finish_layers": Row(
        f"{_LOADER}:DefaultModelLoader.postprocess_weights", "model, target_device"
    ),
    "refresh_gemma_norm": Row(".layers.layernorm:GemmaRMSNorm.refresh_gemma_weight", "self"),
}

_SHARED_EXPERTS = {
    "plan_shared_experts": Row(
        f"{_LOADER}:resolve_shared_experts_config",
        "model_class, hf_config, quant_config",
        "loading.shared_experts:plan_shared_experts",
    ),
    "shared_experts": Row(
        ".layers.moe.utils:SharedExpertsConfig", members="num_fused_shared_experts"
    ),
}

_FUSION = {
    "rms_norm": Row(
        ".layers.layernorm:RMSNorm",
        members="cast_x_before_out_mul fp32_residual has_weight override_orig_dtype "
        "variance_epsilon variance_size_override",
    ),
    "gemma_norm": Row(".layers.layernorm:GemmaRMSNorm", members="variance_epsilon"),
    "gemma3_norm": Row(".layers.layernorm:Gemma3RMSNorm", members="eps"),
    "rotary_embedding": Row(
        ".layers.rotary_embedding:RotaryEmbedding", members="cos_sin_cache is_neox_style"
    ),
    "kv_pool": Row(".model_executor.forward_context:get_token_to_kv_pool", ""),
    "plain_kv_pool": Row(".mem_cache.memory_pool:MHATokenToKVPool", members="get_kv_buffer"),
    "top_k": Row(".layers.moe.topk:TopK", members="topk_config"),
    "top_k_settings": Row(
        ".layers.moe.topk:TopKConfig",
        members="apply_routed_scaling_factor_on_output correction_bias custom_routing_function "
        "fused_shared_experts_scaling_factor num_expert_group num_shared_topk_slots renormalize "
        "routed_scaling_factor scoring_func shared_experts top_k topk_group use_grouped_topk",
    ),
    "silu_and_mul": Row(".layers.activation:SiluAndMul"),
    "gelu_and_mul": Row(".layers.activation:GeluAndMul", members="approximate"),
    "forward_batch": Row(".model_executor.forward_batch_info:ForwardBatch"),
    "forward_mode": Row(".model_executor.forward_batch_info:ForwardMode", members="DECODE EXTEND"),
}

_CONTROLLER = ".managers.data_parallel_controller:DataParallelController"
_MONITORING = {
    "scheduler_info": Row(
        ".managers.scheduler:Scheduler.get_init_info",
        "self",
        "monitoring.server_info:scheduler_info",
    ),
    "controller": Row(_CONTROLLER, members="_scheduler_init_infos"),
    "controller_info": Row(
        f"{_CONTROLLER}.get_init_info", "self", "monitoring.server_info:controller_info"
    ),
}

_CPU = {
    "resolve_cpu_backends": Row(".arg_groups.platform_hook:handle_cpu_backends", "server_args"),
    "deterministic_attention": Row(".arg_groups.choices:DETERMINISTIC_ATTENTION_BACKEND_CHOICES"),
    "configure_worker": Row(
        ".distributed.bootstrap:init_parallel_runtime",
        "server_args, device, dist_port",
        "startup.cpu:configure_worker",
    ),
    "latent_handlers": Row(f"{_LATENT}:AttentionBackendRegistry", members="register"),
    "latent_methods": Row(f"{_LATENT}:AttnForwardMethod", members="MLA"),
    "rotary_is_cpu": _on_cpu(".layers.rotary_embedding.base:_is_cpu", None, "ROTARY_IS_CPU"),
    "dispatcher_device": _on_cpu(
        ".layers.moe.token_dispatcher.standard:get_device", "device_id", "dispatcher_device"
    ),
    "pad_for_cpu": _on_cpu(
        f"{_RUNNER}:adjust_config_with_unaligned_cpu_tp",
        "model_config, load_config, tp_size",
        "skip_padding",
    ),
    "make_batch_invariant": _on_cpu(
        f"{_RUNNER}:ModelRunner.maybe_enable_batch_invariant_mode",
        "self",
        "make_batch_invariant",
        Phase.CPU_DETERMINISTIC,
    ),
    "sample_with_seed": _on_cpu(
        ".layers.sampler:multinomial_with_seed",
        "logprobs, seed, positions",
        "sample_with_seed",
        Phase.CPU_DETERMINISTIC,
    ),
}

_LORA = {
    "wrap_for_lora": Row(
        ".lora.layers:BaseLayerWithLoRA.__init__",
        "self, base_layer, lora_backend",
        "layers.lora:wrap_for_lora",
    ),
    "wrap_experts": Row(
        ".lora.layers:FusedMoEWithLoRA.__init__",
        patch="layers.expert_lora:wrap_experts",
    ),
    "wrapped_experts": Row(
        ".lora.layers:FusedMoEWithLoRA",
        members="_uses_interleaved_gate_up get_moe_quant_info runner_backend",
    ),
    "lora_hooks": Row(".lora.lora_moe_runners:LoRAHooks", members="after_down after_gate_up"),
    "runner_core": Row(
        ".layers.moe.moe_runner.base:DispatchMoeRunnerCore.run_from_dispatch",
        "self, dispatch_output, quant_info, runner_config, hooks",
    ),
    "register_runner_core": Row(
        ".layers.moe.moe_runner.runner:register_moe_runner_core", "backend_name, factory"
    ),
    "resolve_runner_backend": Row(".layers.moe.utils:resolve_moe_runner_backend", "backend"),
}

_DISPATCHER = ".layers.moe.token_dispatcher.deepep"
_RECEIVED = "hidden_states hidden_states_scale topk_ids topk_weights"
_COMBINED = "hidden_states, topk_ids, topk_weights"
_DEEPEP = {
    "deepep_config": Row(f"{_DISPATCHER}:DeepEPDispatcher.set_quant_config", "self, quant_config"),
    "normal_dispatch": Row(f"{_DISPATCHER}:DeepEPNormalDispatchOutput", members=_RECEIVED),
    "low_latency_dispatch": Row(
        f"{_DISPATCHER}:DeepEPLLDispatchOutput", members=f"{_RECEIVED} expected_m masked_m"
    ),
    "normal_combine_input": Row(f"{_DISPATCHER}:DeepEPNormalCombineInput", _COMBINED),
    "low_latency_combine_input": Row(f"{_DISPATCHER}:DeepEPLLCombineInput", _COMBINED),
}

TABLE: dict[str, Row] = {
    **_STARTUP,
    **_LOADING,
    **_LAYERS,
    **_of(Feature.UPDATES, _WEIGHT_UPDATES),
    **_of(Feature.SHARDED_STATE, _SHARDED_STATE),
    **_of(Feature.SHARED_EXPERTS, _SHARED_EXPERTS),
    **_of(Feature.FUSION, _FUSION),
    **_of(Feature.MONITORING, _MONITORING),
    **_of(Feature.CPU, _CPU),
    **_of(Feature.LORA, _LORA),
    **_of(Feature.DEEPEP, _DEEPEP),
    "read_config_file": Row(
        "transformers.configuration_utils:PreTrainedConfig._dict_from_json_file",
        "json_file",
        "startup.checkpoints:read_config_file",
        Feature.BOM,
    ),
    "shard_rank": Row(f"{_LOADER}:_checkpoint_shard_rank", "", feature=Feature.IF_PRESENT),
}
