"""`save_sharded_model` and `--load-format sharded_state`: each rank's parameters, in its own files.

SGLang would copy packed bytes, whose layout depends on the compute mode and the backend. So they
are saved as plain MXFP8, and loaded as any weight is.
"""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from mxfp8_plugin.checkpoint.files import CheckpointError
from mxfp8_plugin.checkpoint.manifest import Manifest
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.contract.check import require
from mxfp8_plugin.integration.contract.table import Feature
from mxfp8_plugin.integration.layers.method import quantized_layers
from mxfp8_plugin.integration.layers.parameters import QuantizedWeight
from mxfp8_plugin.integration.loading import finalize
from mxfp8_plugin.integration.startup import checkpoints
from mxfp8_plugin.runtime.state import is_mxfp8
from mxfp8_plugin.weights.update.dry_run import check_fits, memory_of


def _quantized(model: nn.Module) -> dict[int, QuantizedWeight]:
    """The quantized weights, keyed by the `id` of the parameter that holds their elements."""
    weights = (w for _, _, method in quantized_layers(model) for w in method.weights)
    return {id(weight.packed().data): weight for weight in weights}


def _state(model: nn.Module) -> dict[str, Tensor]:
    """Each tensor under its first name. Latent attention and LoRA give some a second one later."""
    first: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if getattr(tensor, "mxfp8_packed", None) != "scales":
            first.setdefault(id(tensor), (name, tensor))
    return dict(first.values())


def save(original: Callable[..., None], model: nn.Module, *args: Any, **kwargs: Any) -> None:
    if not is_mxfp8(model):
        original(model, *args, **kwargs)
        return
    require(Feature.SHARDED_STATE)
    quantized, state = _quantized(model), {}
    for name, tensor in _state(model).items():
        if id(tensor) in quantized:
            q = quantized[id(tensor)].live.export()
            state.update({name: q.data, name + checkpoints.SHARD_SCALES: q.scales})
        else:
            state[name] = tensor.detach()
    original(SimpleNamespace(state_dict=lambda: state), *args, **kwargs)


def load(
    original: Callable[..., Any], loader: Any, *, model_config: Any, device_config: Any
) -> Any:
    if model_config.quantization != "mxfp8":
        return original(loader, model_config=model_config, device_config=device_config)
    load_config, device = loader.load_config, torch.device(device_config.device)
    config = compat.get("quant_config")(model_config, load_config)
    with compat.get("default_dtype")(model_config.dtype), torch.no_grad():
        with device:
            model: nn.Module = compat.get("build_model")(model_config, load_config, config)
        _fill(model, checkpoints.read_checkpoint(model_config, load_config))
        compat.derive_weights(model)
        finalize.after_loading(model)
        compat.get("finish_layers")(model, device)
    return model.eval()


def _fill(model: nn.Module, shard: Manifest) -> None:
    state, quantized = model.state_dict(keep_vars=True), _quantized(model)
    stored: dict[str, Any] = {**shard.entries, **{matrix.name: matrix for matrix in shard.matrices}}
    for matrix in shard.matrices:
        stored.pop(matrix.name + checkpoints.SHARD_SCALES, None)
    _check_complete(shard, state, stored)
    for name, source in stored.items():
        target, values, label = state[name], source.read(), str(shard.entries[name])
        if id(target) in quantized:
            for index, matrix in enumerate(values if values.ndim == 3 else [values]):
                rows = range(index * len(matrix), (index + 1) * len(matrix))
                quantized[id(target)].live.receive(label, rows, matrix)
        else:
            check_fits(label, values, target.dtype)
            target.copy_(values)


def _check_complete(shard: Manifest, state: dict[str, Tensor], stored: dict[str, Any]) -> None:
    hint = "Load it with the model and the parallel sizes that it was saved with"
    for name, source in stored.items():
        if name not in state or name.endswith("_mxfp8"):
            raise CheckpointError(f"{shard.entries[name]} is no parameter of this rank. {hint}")
        if source.shape != state[name].shape:
            raise CheckpointError(
                f"{shard.entries[name]} is {list(source.shape)}, but this rank needs "
                f"{list(state[name].shape)}. {hint}"
            )
    given = {memory_of(state[name]) for name in stored}  # tied weights are saved once
    for name, tensor in state.items():
        # A server without quantization has no KV-cache scales, and packed ones are never saved.
        optional = name.endswith((".k_scale", ".v_scale", "_mxfp8")) or tensor.numel() == 0
        if memory_of(tensor) not in given and not optional:
            raise CheckpointError(f"{shard.folder} lacks {name} for this rank. {hint}")
