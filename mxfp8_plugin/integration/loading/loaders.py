"""Hooks into SGLang's loaders that must be in place before a worker's first mxfp8 config."""

from collections.abc import Callable
from typing import Any

import torch

from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.startup import checkpoints


def install() -> None:
    if compat.is_imported("quant_config"):  # if not, this process is no worker
        compat.wrap("quant_config", _quant_config)
        compat.wrap("load_sharded", _load_sharded)
        compat.wrap("weights_iterator", _weights_iterator)


def _quant_config(original: Callable[..., Any], model_config: Any, load_config: Any) -> Any:
    config = original(model_config, load_config)
    if config is not None and config.get_name() == "mxfp8":
        config.origin = model_config, load_config
    return config


def _weights_iterator(original: Callable[..., Any], loader: Any, source: Any, **rest: Any) -> Any:
    weights = original(loader, source, **rest)  # which downloads them
    if source.model_config is not None:
        checkpoints.check_not_ours(source.model_config)
    return weights


def _load_sharded(
    original: Callable[..., Any], loader: Any, *, model_config: Any, device_config: Any
) -> Any:
    if model_config.quantization != "mxfp8":
        return original(loader, model_config=model_config, device_config=device_config)
    from mxfp8_plugin.integration.loading import sharded_state

    return sharded_state.load(loader.load_config, model_config, torch.device(device_config.device))
