"""Claims MXFP8 checkpoints of every dialect for "mxfp8", and reads them for a model being built."""

import codecs
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError

from mxfp8_kernels.formats import E4M3
from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.checkpoint.dialects import SIDE_FILE, inline_config, read_dialect
from mxfp8_plugin.checkpoint.dialects.base import Fields, MixedFormatsError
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


def _declarations(model_config: Any) -> tuple[Fields, Path | None]:
    """From the parsed config, not the file: launchers add to it with --json-model-override-args."""

    def blocks(config: Any) -> dict[str, Any]:
        found: dict[str, Any] = {key: getattr(config, key, None) for key in _CONFIG_KEYS}
        return {key: v.to_dict() if hasattr(v, "to_dict") else v for key, v in found.items()}

    model, hf_config = model_config.model_path, model_config.hf_config
    config = {**blocks(hf_config), "text_config": blocks(getattr(hf_config, "text_config", None))}
    inline = inline_config(Fields(config, f"{model}/config.json"))
    return inline, _local_file(model_config, SIDE_FILE)


def _local_file(model_config: Any, name: str) -> Path | None:
    model = model_config.model_path
    if Path(model).exists():
        return Path(model) / name
    try:
        cached = try_to_load_from_cache(model, name, revision=model_config.revision)
    except HFValidationError:  # a URL, or another of SGLang's remote sources
        return None
    return Path(cached) if isinstance(cached, str) else None


def local_folder(model_config: Any) -> Path | None:
    config_file = _local_file(model_config, "config.json")
    return config_file and config_file.parent


def _is_ours(model_config: Any) -> bool:
    """A fault in a config is ours to report if MXFP8 is named, or nobody could read it."""
    asked = model_config.quantization is not None and not model_config.is_draft_model
    inline, side_file = _declarations(model_config)
    try:
        dialect = read_dialect(inline, side_file)
    except files.CheckpointError as error:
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
        stock = original(model_config)
        if stock is None or not _is_ours(model_config):  # it may just have fetched the side file
            return stock
    return {"quant_method": "mxfp8"}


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
    """The dialect, and the headers if SGLang is going to read them. Raises CheckpointError."""
    dialect = read_dialect(*_declarations(model_config))
    manifest = Manifest(Path(model_config.model_path), dialect)
    if is_sharded(load_config):
        manifest.folder = files.locate(
            model_config.model_path, model_config.revision, load_config.download_dir
        )
        _read_shard(manifest, compat.shard_files(load_config))
        return manifest
    load_format = getattr(load_config.load_format, "value", None)
    if dialect is None:
        # Nothing hangs on the headers, so they are checked only where that is free.
        wanted = load_format in _PLAIN_LOAD_FORMATS and any(manifest.folder.glob("*.safetensors"))
    else:
        wanted = load_format != "dummy"
    if wanted:
        manifest.folder = files.locate(
            model_config.model_path, model_config.revision, load_config.download_dir
        )
        read_tensors(manifest)
        manifest.raise_faults()
    return manifest
