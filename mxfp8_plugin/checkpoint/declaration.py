"""A checkpoint's dialect when its configs are stale or doubled. The tensors' headers decide."""

from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path

from mxfp8_kernels.formats import E4M3
from mxfp8_plugin.checkpoint import files, storage
from mxfp8_plugin.checkpoint.dialects import SIDE_FILE, inline_configs, read_dialect
from mxfp8_plugin.checkpoint.dialects.base import Dialect, Fields, OtherFormatError
from mxfp8_plugin.checkpoint.files import CheckpointError, Entry
from mxfp8_plugin.checkpoint.weight_files import weight_files

UNDECLARED = "undeclared"
# What an exporter may leave from its source. No checkpoint in these formats holds MXFP8.
_SOURCE_METHODS = ("fp8", "bitsandbytes", "awq", "gptq")
# Unquantized models have integer matrices of these names: masks, positions and routing tables.
_TABLES = ("bias", "mask", "ids", "index", "tid2eid")


class Stored(Enum):
    FLOATS = auto()
    MXFP8 = auto()
    OTHER = auto()
    UNKNOWN = auto()


def declared_dialect(config: Fields, folder: Path | None) -> Dialect | None:
    """None for an unquantized checkpoint. Raises CheckpointError if its format is not served."""
    first, *others = inline_configs(config)
    side_file = folder and folder / SIDE_FILE
    dialect, refusal = None, None
    try:
        dialect = read_dialect(first, side_file)
    except OtherFormatError as error:
        refusal = error
    if dialect is not None and dialect.block == storage.MX_BLOCK:
        return dialect
    stored = Stored.UNKNOWN if folder is None else stored_format(folder)
    if stored is Stored.FLOATS:
        return dialect
    # Float scales, or files that are not here yet, leave the choice to a second declaration.
    if stored is not Stored.OTHER:
        for block in (*others, Fields({}, config.file)):
            with suppress(CheckpointError):
                second = read_dialect(block, side_file)
                if second is not None and second.block == storage.MX_BLOCK:
                    return second
    if stored is Stored.MXFP8 and (
        refusal is None or first.word("quant_method") in _SOURCE_METHODS
    ):
        return replace(dialect or Dialect(UNDECLARED), name=UNDECLARED, block=storage.MX_BLOCK)
    if refusal is not None:
        raise refusal
    return dialect


def stored_format(folder: Path) -> Stored:
    """Reads no more headers than it must, since launches without mxfp8 ask too."""
    weights: dict[str, Entry] = {}
    scales: dict[str, Entry] = {}
    found = Stored.FLOATS
    try:
        for path in weight_files(folder).paths:
            for entry in files.read_header(path):
                if owner := storage.scale_owner(entry.name, entry.dtype):
                    scales[owner] = entry
                elif entry.dtype == E4M3:
                    weights[entry.name] = entry
                if _is_packed(entry):
                    found = Stored.OTHER
            for name in sorted(weights.keys() & scales.keys()):
                return _format_of(weights[name], scales[name])
    except CheckpointError:
        return Stored.UNKNOWN
    return found


def _is_packed(entry: Entry) -> bool:
    narrow = entry.dtype.itemsize == 1 or not entry.dtype.is_floating_point
    return narrow and len(entry.shape) > 1 and not entry.name.endswith(_TABLES)


def _format_of(weight: Entry, scales: Entry) -> Stored:
    try:
        layout = storage.scale_layout(weight.shape, scales.dtype, scales.shape)
    except ValueError:
        return Stored.OTHER
    if layout.block != storage.MX_BLOCK:
        return Stored.OTHER
    return Stored.MXFP8 if scales.dtype.itemsize == 1 else Stored.UNKNOWN
