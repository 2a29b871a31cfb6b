"""Reads a `quantization_config` into a `Dialect`: one producer's way of declaring MXFP8.

Each module has a `read` function, which returns None for another producer's config. To add a
dialect, write such a module and list it in `_READERS` and `_SERVED`. Tensor names and scale layouts
are recognized separately, in `checkpoint/storage.py`.
"""

from pathlib import Path

from mxfp8_plugin.checkpoint.dialects import (
    auto_round,
    compressed_tensors,
    fp8,
    mlx,
    modelopt,
    plain_fp8,
    quark,
    torchao,
)
from mxfp8_plugin.checkpoint.dialects.base import Dialect, Fields, OtherFormatError
from mxfp8_plugin.checkpoint.files import CheckpointError, read_json

SIDE_FILE = "hf_quant_config.json"
_MODELSLIM_FILE = "quant_model_description.json"
_READERS = (
    modelopt.read,
    fp8.read,
    compressed_tensors.read,
    auto_round.read,
    quark.read,
    torchao.read,
    mlx.read,
)
_SERVED = "mxfp8, fp8 blocks, ModelOpt, compressed-tensors, AutoRound, Quark, torchao and MLX"


def inline_configs(config: Fields) -> list[Fields]:
    """The quantization configs inside a config.json, or one empty config if it has none."""
    candidates = (
        config.child("quantization_config"),
        config.child("text_config").child("quantization_config"),
        config.child("compression_config"),
    )
    return [fields for fields in candidates if fields.values] or [candidates[0]]


def read_dialect(inline: Fields, side_file: Path | None, any_fp8: bool = False) -> Dialect | None:
    """The declared dialect, or None. Raises CheckpointError for a format that is not served.

    With `any_fp8`, it also reads the FP8 formats that the converter takes.
    """
    fields = inline
    # ModelOpt may write only its name into config.json, and the rest into its side file.
    stub = not inline.values or (
        inline.word("quant_method") == "modelopt" and "quant_algo" not in inline
    )
    if stub and side_file is not None:
        if side_file.exists():
            fields = Fields(read_json(side_file), str(side_file))
        elif (description := side_file.with_name(_MODELSLIM_FILE)).exists():
            raise _not_served(str(description), "modelslim")
    if not fields.values:
        return None
    for read in (*_READERS, plain_fp8.read) if any_fp8 else _READERS:
        if (dialect := read(fields)) is not None:
            return dialect
    algorithm = fields.word("quant_algo") or fields.child("quantization").word("quant_algo")
    words = (fields.word("quant_method"), algorithm, fields.word("format"), fields.word("mode"))
    raise _not_served(fields.file, " ".join(filter(None, words)) or "an unnamed format")


def _not_served(file: str, name: str) -> CheckpointError:
    return OtherFormatError(
        f"{file}: the checkpoint is quantized as {name}, which mxfp8 does not serve. "
        f"It serves unquantized checkpoints, and MXFP8 in these dialects: {_SERVED}. "
        "`mxfp8 quantize` also converts FP8 with a scale for each tensor, row or block"
    )
