"""Chooses a checkpoint's dialect, by its tensor headers if its configs are stale or disagree."""

from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from pathlib import Path

from mxfp8_kernels.host import E4M3
from mxfp8_plugin.checkpoint import files, storage
from mxfp8_plugin.checkpoint.dialects import SIDE_FILE, inline_configs, read_dialect
from mxfp8_plugin.checkpoint.dialects.base import Dialect, Fields, OtherFormatError
from mxfp8_plugin.checkpoint.files import CheckpointError, Entry
from mxfp8_plugin.checkpoint.weight_files import weight_files

# The dialect's name for MXFP8 tensors that no config declares.
UNDECLARED = "undeclared"
# An exporter may copy a config with one of these methods from its source checkpoint. Under such a
# config, MXFP8 tensors mean that the config is stale.
_SOURCE_METHODS = ("fp8", "bitsandbytes", "awq", "gptq")
# Unquantized models have integer matrices of these names: masks, positions and routing tables.
_TABLES = ("bias", "mask", "ids", "index", "tid2eid")


class Stored(Enum):
    """The format that a checkpoint's tensor headers show."""

    FLOATS = auto()
    MXFP8 = auto()
    OTHER = auto()
    UNKNOWN = auto()


def declared_dialect(config: Fields, folder: Path | None, any_fp8: bool = False) -> Dialect | None:
    """The checkpoint's dialect, or None if it is unquantized.

    Raises CheckpointError for a format that the plugin does not serve.
    """
    first, *others = inline_configs(config)
    side_file = folder and folder / SIDE_FILE
    dialect, refusal = None, None
    try:
        dialect = read_dialect(first, side_file, any_fp8)
    except OtherFormatError as error:
        refusal = error
    if dialect is not None and dialect.block == storage.MX_BLOCK:
        return dialect
    stored = Stored.UNKNOWN if folder is None else stored_format(folder)
    if stored is Stored.FLOATS:
        return None if dialect is not None and dialect.plain_fp8 else dialect
    # Unless the headers rule MXFP8 out, look for it in the other configs. The headers cannot tell
    # if the scales are floats, or if the files are not downloaded yet.
    if stored is not Stored.OTHER:
        for block in (*others, Fields({}, config.file)):
            with suppress(CheckpointError):
                second = read_dialect(block, side_file)
                if second is not None and second.block == storage.MX_BLOCK:
                    return second
    if stored is Stored.MXFP8 and (
        refusal is None or first.word("quant_method") in _SOURCE_METHODS
    ):
        return replace(
            dialect or Dialect(UNDECLARED), name=UNDECLARED, block=storage.MX_BLOCK, plain_fp8=False
        )
    if refusal is not None:
        raise refusal
    return dialect


def stored_format(folder: Path) -> Stored:
    """Judge the format by the first FP8 weight that has scales, or else by all the dtypes.

    It reads as few headers as it can, because launches that do not use mxfp8 call it too.
    """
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
    """Whether this is a matrix of bytes or integers, as quantized weights are."""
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
