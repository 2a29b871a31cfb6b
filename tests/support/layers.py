"""SGLang's real layers in this process, as any one rank would build them."""

import os
import tempfile
from contextlib import closing, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers.dp_attention import initialize_dp_attention
from sglang.srt.layers.rotary_embedding import base as rotary
from sglang.srt.layers.rotary_embedding import factory
from sglang.srt.model_loader import get_model, loader
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, publish, reset_context
from sglang.srt.server_args import ServerArgs

from mxfp8_kernels import quantize
from mxfp8_plugin.checkpoint.mapped import MappedCheckpoint
from mxfp8_plugin.checkpoint.quantized_tensor import encode
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.layers.config import Mxfp8Config
from mxfp8_plugin.integration.loading.warm_up import prepare_to_serve
from mxfp8_plugin.integration.updates import routes
from mxfp8_plugin.integration.updates.compare import compare
from mxfp8_plugin.integration.updates.transaction import Transaction, UpdateSource
from mxfp8_plugin.runtime.state import is_mxfp8


def resolved_arguments(model, **flags):
    load_plugins()
    arguments = ServerArgs(model_path=str(model), device="cpu", skip_tokenizer_init=True, **flags)
    arguments.resolve_once()
    return arguments


@contextmanager
def on_rank(model, rank=0, **flags):
    """Yields the quantization config to build layers with."""
    arguments = resolved_arguments(model, quantization="mxfp8", **flags)
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank, gpu_id=rank))
    torch.set_default_dtype(torch.bfloat16)
    try:
        yield Mxfp8Config()
    finally:
        torch.set_default_dtype(torch.float32)
        reset_context()


@contextmanager
def _as_worker(path, **flags):
    arguments = resolved_arguments(path, **flags)
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    rotary._is_cpu = True
    with tempfile.TemporaryDirectory() as scratch:
        try:
            parallel_state.init_distributed_environment(1, 0, f"file://{scratch}/meet", 0, "gloo")
            parallel_state.initialize_model_parallel()
            initialize_dp_attention(server_args=arguments)
            yield arguments
        finally:
            torch.set_default_dtype(torch.float32)
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()
            reset_context()


@contextmanager
def loaded_model(path, load_format="auto", draft=False, **flags):
    """A whole model, built and loaded as a worker would."""
    with _as_worker(path, **flags) as arguments:
        model = get_model(
            model_config=ModelConfig.from_server_args(arguments, is_draft_model=True)
            if draft
            else compat.get("model_config_of")(arguments),
            load_config=LoadConfig(load_format=load_format),
            device_config=DeviceConfig("cpu"),
        )
        if is_mxfp8(model):
            prepare_to_serve(model)
        yield model


@contextmanager
def built_model(path, **flags):
    """A whole model on the meta device, from its config alone."""
    with _as_worker(path, **flags) as arguments:
        configs = compat.get("model_config_of")(arguments), LoadConfig(load_format="dummy")
        torch.set_default_dtype(configs[0].dtype)
        # SGLang keeps RoPE's tables for later models, which need real ones.
        with torch.device("meta"), mock.patch.dict(factory._ROPE_DICT, clear=True):
            yield loader._initialize_model(*configs, loader._get_quantization_config(*configs))


def served_weights(model):
    """Every matrix as the model computes with it, and the names of those that are quantized."""
    values = {
        name: p.float() for name, p in model.named_parameters() if not name.endswith("_mxfp8")
    }
    quantized = set()
    for name, module in model.named_modules():
        for weight in getattr(getattr(module, "quant_method", None), "weights", []):
            values[f"{name}.{weight._names[0]}"] = weight.packed().dequantize()
            quantized.add(name)
    return values, quantized


def load(path, **flags):
    with loaded_model(path, **flags) as model:
        return served_weights(model)


def update(model, tensors, **options):
    transaction = Transaction(model, **options)
    if transaction.checkpoint is not None and transaction.checkpoint.manifest.config:
        transaction.whole_folder = transaction.checkpoint.manifest.folder
    with transaction.opened():
        model.load_weights(list(dict(tensors).items()))
    return transaction


def _lose_all_but_buffers(model):
    kept = {buffer.untyped_storage().data_ptr() for buffer in model.buffers()}
    plain = (v for m in model.modules() for v in vars(m).values() if type(v) is torch.Tensor)
    for storage in (tensor.untyped_storage() for tensor in (*plain, *model.parameters())):
        if storage.data_ptr() not in kept:
            storage.fill_(0xFF)


def release_and_resume(model, has_saver=True, meanwhile=_lose_all_but_buffers, tags=("weights",)):
    """Through the plugin's handlers, with a stand-in for SGLang's, which releases `tags`."""

    def release(manager, _):
        manager.offload_tags.update(tags)
        meanwhile(model)

    worker = SimpleNamespace(model_runner=SimpleNamespace(model=model))
    saver = SimpleNamespace(enabled=has_saver)
    manager = SimpleNamespace(tp_worker=worker, offload_tags=set(), memory_saver_adapter=saver)
    for _ in range(2):  # the second time there is nothing to save
        routes.release_memory(release, manager, None)
    routes.resume_memory(lambda manager, _: manager.offload_tags.clear(), manager, None)


def differences(model, folder):
    transaction = Transaction(model, UpdateSource.DISK)
    try:
        with closing(MappedCheckpoint(folder)) as checkpoint:
            compare(transaction, checkpoint)
    except ValueError as error:
        return str(error)
    return transaction.close(None)


def encoded(w):
    q = quantize(w)
    return encode(q.data, "a weight", q.scales, "its scales")


def send(layer, name, tensor, *shard, **keywords):
    parameter = getattr(layer, name)
    parameter.weight_loader(parameter, tensor, *shard, **keywords)


def finish(layer):
    layer.quant_method.process_weights_after_loading(layer)


def live(layer, index=0):
    return layer.quant_method.weights[index].packed().dequantize()
