"""Loads a checkpoint with transformers, without running any code from the checkpoint.

transformers is slow to import, so each function imports it when called.
"""

from pathlib import Path
from typing import Any

import torch

from mxfp8_plugin.checkpoint.completeness import check_whole
from mxfp8_plugin.checkpoint.manifest import Manifest, read_manifest


def unquantized(folder: Path) -> Manifest:
    manifest = read_manifest(folder)
    check_whole(manifest)
    manifest.raise_errors()
    if any(matrix.quantized for matrix in manifest.matrices):
        raise ValueError(f"{folder} is quantized already; give the checkpoint that it came from")
    return manifest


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


def model(folder: Path, dtype: torch.dtype, device: torch.device) -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        for part in (config, config.get_text_config()):  # the weights are known to be unquantized
            vars(part).pop("quantization_config", None)
        loaded, report = AutoModelForCausalLM.from_pretrained(
            folder,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=False,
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
