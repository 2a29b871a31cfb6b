"""Claims MXFP8 checkpoints of every dialect for "mxfp8", and reads them for a model being built."""

import codecs
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from mxfp8_kernels.formats import E4M3
from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.checkpoint.declaration import declared_dialect
from mxfp8_plugin.checkpoint.dialects import inline_configs
from mxfp8_plugin.checkpoint.dialects.base import Dialect, Fields, MixedFormatsError
from mxfp8_plugin.checkpoint.manifest import Manifest, Matrix, read_tensors
from mxfp8_plugin.checkpoint.storage import MX_BLOCK
from mxfp8_plugin.integration import compat

SHARD_SCALES = "_scale_inv"  # after a weight's name, in sharded state

_CONFIG_KEYS = ("quantization_config", "compression_config")
_FORMAT_KEYS = ("quant_method", "quant_algo", "format", "mode")
# The formats under which SGLang reads the folder's safetensors files as they are.
_PLAIN_LOAD_FORMATS = ("auto", "safetensors", "fastsafetensors")


def install() -> None:
    compat.wrap("parse_quantization", _parse_quantization)
    compat.wrap("read_config_file", _read_config_file, static=True)


def _read_config_file(original: Callable[[Any], Any], json_file: Any) -> Any:
    """transformers refuses a config.json that an editor saved with a BOM."""
    content = Path(json_file).read_bytes()
    if not content.startswith(codecs.BOM_UTF8):
        return original(json_file)
    with tempfile.NamedTemporaryFile(suffix=".json") as clean:
        clean.write(content.removeprefix(codecs.BOM_UTF8))
        clean.flush()
        return original(clean.name)


def _declarations(model_config: Any) -> Fields:
    """From the parsed config, not the file: launchers add to it with --json-model-override-args."""

    def blocks(config: Any) -> dict[str, Any]:
        found: dict[str, Any] = {key: getattr(config, key, None) for key in _CONFIG_KEYS}
        return {key: v.to_dict() if hasattr(v, "to_dict") else v for key, v in found.items()}

    model, hf_config = model_config.model_path, model_config.hf_config
    config = {**blocks(hf_config), "text_config": blocks(getattr(hf_config, "text_config", None))}
    return Fields(config, f"{model}/config.json")


def _dialect(model_config: Any) -> Dialect | None:
    return declared_dialect(_declarations(model_config), local_folder(model_config))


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


def _was_asked(model_config: Any) -> bool:
    return model_config.quantization is not None and not model_config.is_draft_model


def _is_ours(model_config: Any) -> bool:
    """A fault in a config is ours to report if MXFP8 is named, or nobody could read it."""
    asked = _was_asked(model_config)
    try:
        dialect = _dialect(model_config)
    except files.CheckpointError as error:
        inline = inline_configs(_declarations(model_config))[0]
        named = (str(inline.values.get(key)).lower() for key in _FORMAT_KEYS)
        says_mxfp8 = any(name.startswith("mxfp8") for name in named)
        if asked or says_mxfp8 or isinstance(error, MixedFormatsError | files.MalformedJsonError):
            raise
        return False
    return dialect is not None and (asked or dialect.block == MX_BLOCK)


def _parse_quantization(original: Callable[[Any], Any], model_config: Any) -> Any:
    if (model_config.quantization or "mxfp8").lower() != "mxfp8":
        return original(model_config)
    if not _is_ours(model_config):
        stock = original(model_config)  # which may fetch the side file
        is_stale = stock is not None and _was_asked(model_config)  # or `_is_ours` would have raised
        if not _is_ours(model_config) and not is_stale:
            model_config.mxfp8_may_be_ours = True
            return stock
    return {"quant_method": "mxfp8"}


def check_not_ours(model_config: Any) -> None:
    """Once its weights are downloaded, their headers may show MXFP8 that no config declared."""
    folder = local_folder(model_config) if vars(model_config).get("mxfp8_may_be_ours") else None
    if folder is None or model_config.quantization == "mxfp8":
        return
    with suppress(files.CheckpointError):
        dialect = _dialect(model_config)
        if dialect is not None and dialect.block == MX_BLOCK:
            raise RuntimeError(
                f"{model_config.model_path} holds MXFP8, which this server was not started for, "
                "and would misread. Start it with --quantization mxfp8"
            )


def is_sharded(load_config: Any) -> bool:
    return getattr(load_config.load_format, "value", None) == "sharded_state"


def _read_shard(manifest: Manifest, pattern: str) -> None:
    """One rank's saved parameters, which have the served model's names."""
    paths = sorted(manifest.folder.glob(pattern))
    if not paths:
        raise files.CheckpointError(f"{manifest.folder} has no sharded state named {pattern}")
    entries = manifest.entries
    for entry in (entry for path in paths for entry in files.read_header(path)):
        if entries.setdefault(entry.name, entry) is not entry:
            raise files.CheckpointError(f"{entry} is in {entries[entry.name].path.name} too")
    for name, entry in entries.items():
        scales = entries.get(name + SHARD_SCALES) if entry.dtype == E4M3 else None
        if entry.dtype == E4M3 and scales is None:
            raise files.CheckpointError(f"{entry} is FP8, but its scales are missing")
        if scales is not None or (len(entry.shape) in (2, 3) and name.endswith("weight")):
            manifest.matrices.append(Matrix(name, entry, scales))


def read_checkpoint(model_config: Any, load_config: Any) -> Manifest:
    """The dialect, and the headers if there are any to go by. Raises CheckpointError."""
    load_format = getattr(load_config.load_format, "value", None)
    folder = local_folder(model_config)
    is_here = folder is not None and any(folder.glob("*.safetensors"))
    dialect = _dialect(model_config)
    if load_format == "dummy":
        # The layers should be those that a reload from this folder would fill.
        manifest = Manifest(folder or Path(), dialect)
        if is_here:
            read_tensors(manifest)
        return Manifest(manifest.folder, dialect) if manifest.errors else manifest
    is_local = Path(model_config.model_path).exists()
    # Without a dialect nothing hangs on the headers, so they are read here only if that is free.
    is_free = is_local and is_here and load_format in _PLAIN_LOAD_FORMATS
    if dialect is None and not is_free and not is_sharded(load_config):
        return Manifest(Path(model_config.model_path))
    folder = files.locate(model_config.model_path, model_config.revision, load_config.download_dir)
    manifest = Manifest(folder, declared_dialect(_declarations(model_config), folder))
    if is_sharded(load_config):
        _read_shard(manifest, compat.shard_files(load_config))
    else:
        read_tensors(manifest)
        manifest.raise_errors()
    return manifest
