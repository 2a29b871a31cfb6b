"""SGLang's real layers in this process, as any one rank would build them."""

from contextlib import contextmanager

import torch
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, publish, reset_context
from sglang.srt.server_args import ServerArgs


def resolved_arguments(model, **flags):
    load_plugins()
    arguments = ServerArgs(model_path=str(model), device="cpu", skip_tokenizer_init=True, **flags)
    arguments.resolve_once()
    return arguments


@contextmanager
def on_rank(model, rank=0, **flags):
    """Yields the quantization config to build layers with."""
    from mxfp8_plugin.integration.config import Mxfp8Config

    arguments = resolved_arguments(model, quantization="mxfp8", **flags)
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=rank, gpu_id=rank))
    torch.set_default_dtype(torch.bfloat16)
    try:
        yield Mxfp8Config()
    finally:
        torch.set_default_dtype(torch.float32)
        reset_context()


def send(layer, name, tensor, *shard, **keywords):
    parameter = getattr(layer, name)
    parameter.weight_loader(parameter, tensor, *shard, **keywords)


def finish(layer):
    layer.quant_method.process_weights_after_loading(layer)


def live(layer, index=0):
    return layer.quant_method.weights[index].packed().dequantize()
