"""Which dialect of MXFP8, if any, the checkpoint behind one of SGLang's model configs is in."""

from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.checkpoint.declaration import declared_dialect
from mxfp8_plugin.checkpoint.dialects import inline_configs
from mxfp8_plugin.checkpoint.dialects.base import Dialect, Fields, MixedFormatsError
from mxfp8_plugin.checkpoint.storage import MX_BLOCK

_CONFIG_KEYS = ("quantization_config", "compression_config")
_FORMAT_KEYS = ("quant_method", "quant_algo", "format", "mode")


def declarations(model_config: Any) -> Fields:
    """Read from the parsed config, because --json-model-override-args can add to the file."""

    def blocks(config: Any) -> dict[str, Any]:
        found: dict[str, Any] = {key: getattr(config, key, None) for key in _CONFIG_KEYS}
        return {key: v.to_dict() if hasattr(v, "to_dict") else v for key, v in found.items()}

    model, hf_config = model_config.model_path, model_config.hf_config
    config = {**blocks(hf_config), "text_config": blocks(getattr(hf_config, "text_config", None))}
    return Fields(config, f"{model}/config.json")


def dialect_of(model_config: Any) -> Dialect | None:
    return declared_dialect(declarations(model_config), local_folder(model_config))


def local_folder(model_config: Any) -> Path | None:
    """The checkpoint's folder, or its place in the hub's cache, which may not hold all of it."""
    model = model_config.model_path
    if Path(model).exists():
        return Path(model)
    try:
        cached = try_to_load_from_cache(model, "config.json", revision=model_config.revision)
    except HFValidationError:  # a URL, or another of SGLang's remote sources
        return None
    return Path(cached).parent if isinstance(cached, str) else None


def was_asked(model_config: Any) -> bool:
    return model_config.quantization is not None and not model_config.is_draft_model


def is_ours(model_config: Any) -> bool:
    """Whether mxfp8 serves this checkpoint.

    A bad config raises here if it names MXFP8 or is unreadable. Any other is SGLang's to report.
    """
    asked = was_asked(model_config)
    try:
        dialect = dialect_of(model_config)
    except files.CheckpointError as error:
        is_unreadable = isinstance(error, MixedFormatsError | files.MalformedJsonError)
        if asked or _names_mxfp8(model_config) or is_unreadable:
            raise
        return False
    return dialect is not None and (asked or dialect.block == MX_BLOCK)


def holds_mxfp8(model_config: Any) -> bool:
    """Whether the checkpoint has MXFP8 tensors, whatever method the launch asked for."""
    try:
        dialect = dialect_of(model_config)
    except files.CheckpointError as error:
        return isinstance(error, MixedFormatsError) or _names_mxfp8(model_config)
    return dialect is not None and dialect.block == MX_BLOCK


def _names_mxfp8(model_config: Any) -> bool:
    inline = inline_configs(declarations(model_config))[0]
    return any(str(inline.values.get(key)).lower().startswith("mxfp8") for key in _FORMAT_KEYS)
