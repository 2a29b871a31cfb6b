"""Convert an MXFP8 or FP8 checkpoint to floats, which transformers and trainers load."""

import argparse
from typing import Any

import torch

from mxfp8_plugin.checkpoint.skeleton import without_quantization
from mxfp8_plugin.checkpoint.storage import is_kv_scale
from mxfp8_plugin.checkpoint.writer import Output
from mxfp8_plugin.cli import console, converter, model_card


def add_arguments(parser: argparse.ArgumentParser) -> None:
    converter.add_arguments(parser)
    parser.add_argument(
        "--dtype",
        type=str.lower,
        choices=("bfloat16", "float16", "float32"),
        help="of the dequantized weights (default: bfloat16, which holds MXFP8 exactly)",
    )


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    """transformers would otherwise cast the weights to the type that the source declared."""
    changed = {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    if isinstance(config.get("text_config"), dict):
        return config | changed | {"text_config": _with_dtype(config["text_config"], dtype)}
    return config | (changed or {"dtype": dtype})


def run(args: argparse.Namespace) -> dict[str, Any]:
    dtype = args.dtype or "bfloat16"
    job = converter.Converter(args, getattr(torch, dtype))
    if not (source := job.source).is_quantized:
        raise ValueError(f"{source.stored.folder} holds no quantized weight")
    outputs = [Output.plain(t) for t in source.tensors if not is_kv_scale(t.entry.name)]
    config = without_quantization(source.stored.config)
    config = _with_dtype(config, dtype) if args.dtype else config
    section = model_card.dequantized_section(job.origin() | {"format": dtype})
    result = job.write(outputs, {"config.json": config}, section)
    return result | {"dtype": dtype, "dequantized": sum(t.was_quantized for t in source.tensors)}


def render(result: dict[str, Any]) -> str:
    lines = [
        f"Wrote {result['destination']} in {result['dtype']}: {converter.sizes(result)}.",
        f"Matrices dequantized: {result['dequantized']}.",
        *converter.report_lines(result),
    ]
    return "\n".join(map(console.printable, lines))
