"""Loads a checkpoint with transformers, without running any code from the checkpoint.

transformers is slow to import, so each function imports it when called.
"""

from pathlib import Path
from typing import Any

import torch

from mxfp8_plugin.checkpoint.source import Source
from mxfp8_plugin.checkpoint.storage import is_kv_scale
from mxfp8_plugin.cli import console


def unquantized(folder: Path) -> Source:
    if (source := Source(folder)).is_quantized:
        raise ValueError(f"{folder} is quantized already; name its original with --against")
    return source


def tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer

    try:
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise ValueError(f"cannot load the tokenizer of {folder}: {error}") from None
    # Given no files, transformers makes one with no vocabulary.
    if not loaded("1 + 1", add_special_tokens=False).input_ids:
        raise ValueError(f"{folder} has no tokenizer")
    return loaded


def model(source: Source, device: torch.device) -> Any:
    """The model in floats: float32 on the CPU, and bf16 on a GPU."""
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    folder, weights = source.stored.folder, None
    if source.is_quantized:
        tensors = [tensor for tensor in source.tensors if not is_kv_scale(tensor.entry.name)]
        weights = {t.entry.name: t.read() for t in console.steps("dequantizing", tensors)}
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        for part in (config, config.get_text_config()):  # the weights are floats
            vars(part).pop("quantization_config", None)
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"it has no language model of the type {config.model_type}")
        model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
        if model_class.config_class is type(config.get_text_config()):  # a class without the tower
            config = config.get_text_config()
        loaded, report = model_class.from_pretrained(
            None if weights else folder,
            state_dict=weights,
            config=config,
            dtype=torch.float32 if device.type == "cpu" else torch.bfloat16,
            use_safetensors=True,
            # A config could otherwise name kernels to download.
            attn_implementation="eager",
            experts_implementation="eager",
            output_loading_info=True,
        )
    except Exception as error:  # a bad config raises many types of error
        raise ValueError(f"transformers cannot load {folder}: {error}") from None
    if report["missing_keys"]:  # transformers would fill these with random values
        raise ValueError(f"{folder} lacks {min(report['missing_keys'])}")
    return loaded.requires_grad_(False).to(device)
