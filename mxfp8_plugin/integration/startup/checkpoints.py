"""Claims MXFP8 checkpoints of every dialect for "mxfp8", and reads them for a model being built."""

import codecs
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mxfp8_kernels.host import E4M3
from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.checkpoint.declaration import declared_dialect
from mxfp8_plugin.checkpoint.manifest import Manifest, Matrix, read_tensors
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.contract.check import require
from mxfp8_plugin.integration.contract.table import Feature
from mxfp8_plugin.integration.startup.declarations import (
    declarations,
    dialect_of,
    holds_mxfp8,
    is_ours,
    local_folder,
    was_asked,
)

SHARD_SCALES = "_scale_inv"  # in sharded state, this suffix names a weight's scales

# The formats under which SGLang reads the folder's safetensors files as they are.
_PLAIN_LOAD_FORMATS = ("auto", "safetensors", "fastsafetensors")


def read_config_file(original: Callable[[Any], Any], json_file: Any) -> Any:
    """transformers refuses a config.json that an editor saved with a BOM."""
    content = Path(json_file).read_bytes()
    if not content.startswith(codecs.BOM_UTF8):
        return original(json_file)
    with tempfile.NamedTemporaryFile(suffix=".json") as clean:
        clean.write(content.removeprefix(codecs.BOM_UTF8))
        clean.flush()
        return original(clean.name)


def parse_quantization(original: Callable[[Any], Any], model_config: Any) -> Any:
    if (model_config.quantization or "mxfp8").lower() != "mxfp8":
        return original(model_config)
    if not is_ours(model_config):
        upstream = original(model_config)  # may download ModelOpt's side file, so ask again
        # `is_ours` raises for a real checkpoint of another format, so this config is stale.
        is_stale = upstream is not None and was_asked(model_config)
        if not is_ours(model_config) and not is_stale:
            model_config.mxfp8_may_be_ours = True
            return upstream
    return {"quant_method": "mxfp8"}


def weights_iterator(original: Callable[..., Any], loader: Any, source: Any, **rest: Any) -> Any:
    weights = original(loader, source, **rest)  # which downloads them
    if source.model_config is not None:
        check_not_ours(source.model_config)
    return weights


def check_not_ours(model_config: Any) -> None:
    """Once its weights are downloaded, their headers may show MXFP8 that no config declared."""
    was_left = vars(model_config).get("mxfp8_may_be_ours") and model_config.quantization != "mxfp8"
    if was_left and holds_mxfp8(model_config):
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
    if is_sharded(load_config):
        require(Feature.SHARDED_STATE)
    load_format = getattr(load_config.load_format, "value", None)
    folder = local_folder(model_config)
    is_here = folder is not None and any(folder.glob("*.safetensors"))
    dialect = dialect_of(model_config)
    if load_format == "dummy":
        # The layers should be those that a reload from this folder would fill.
        manifest = Manifest(folder or Path(), dialect)
        if is_here:
            read_tensors(manifest)
        return Manifest(manifest.folder, dialect) if manifest.errors else manifest
    is_local = Path(model_config.model_path).exists()
    # Without a dialect no decision depends on the headers, so no download is started for them.
    is_free = is_local and is_here and load_format in _PLAIN_LOAD_FORMATS
    if dialect is None and not is_free and not is_sharded(load_config):
        return Manifest(Path(model_config.model_path))
    folder = files.locate(model_config.model_path, model_config.revision, load_config.download_dir)
    manifest = Manifest(folder, declared_dialect(declarations(model_config), folder))
    if is_sharded(load_config):
        _read_shard(manifest, compat.shard_files(load_config))
    else:
        read_tensors(manifest)
        manifest.raise_errors()
    return manifest
