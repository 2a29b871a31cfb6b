"""Convert a bfloat16, float16 or float32 checkpoint to MXFP8."""

import argparse
import json
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import torch

from mxfp8_kernels.formats import ROUNDINGS
from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.checkpoint.dialects import SIDE_FILE
from mxfp8_plugin.checkpoint.manifest import Manifest, by_served_layer, read_manifest
from mxfp8_plugin.checkpoint.output_dialects import OUTPUT_DIALECTS, OutputDialect
from mxfp8_plugin.checkpoint.selection import (
    ignored_layers,
    layer_number,
    reasons_to_keep,
    text_config,
)
from mxfp8_plugin.checkpoint.writer import Output, Writer
from mxfp8_plugin.commands import console
from mxfp8_plugin.commands.destination import staged
from mxfp8_plugin.layer_names import expert_slices, experts_of
from mxfp8_plugin.patterns import Patterns, split_patterns

# The same weights in other formats, which would pass for the quantized ones.
_OTHER_WEIGHTS = (".bin", ".pt", ".pth", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".onnx_data")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SRC", help="a checkpoint's folder or hub id")
    add("destination", metavar="DST", type=Path, help="the folder to create")
    add("--dialect", type=str.lower, choices=OUTPUT_DIALECTS, default="mxfp8")
    add("--rounding", type=str.lower, choices=ROUNDINGS, default="rceil")
    add("--ignore", action="append", default=[], metavar="PATTERNS", help="as in MXFP8_IGNORE")
    add(
        "--keep-first",
        type=console.count,
        default=0,
        metavar="N",
        help="leave the first N layers as they are",
    )
    add(
        "--keep-last",
        type=console.count,
        default=0,
        metavar="N",
        help="leave the last N layers as they are",
    )
    add("--experts-only", action="store_true", help="quantize only the routed experts")
    add("--overwrite", action="store_true", help="replace a checkpoint at DST")
    console.add_device_flag(parser)


def _kept(manifest: Manifest, args: argparse.Namespace) -> dict[str, str]:
    """By weight name, why a matrix stays as it is."""
    reasons = reasons_to_keep(manifest)
    ignore = Patterns.of_parts(split_patterns(",".join(args.ignore)))
    ignored = ignored_layers(manifest, ignore, "--ignore")
    numbers = [layer_number(m.module) or 0 for m in manifest.matrices if m.name not in reasons]
    config = text_config(manifest.config, str(manifest.folder / "config.json"))
    layers = config.number("num_hidden_layers", max(numbers, default=0) + 1)
    for layer, parts in by_served_layer(manifest.matrices).items():
        number = layer_number(layer) or 0
        if layer not in ignored:
            continue
        if ignored[layer]:
            reason = "--ignore"
        elif number < args.keep_first:
            reason = "--keep-first"
        elif args.keep_last and number >= layers - args.keep_last:
            reason = "--keep-last"
        elif args.experts_only and experts_of(layer) is None:
            reason = "--experts-only"
        else:
            continue
        reasons.update(dict.fromkeys((matrix.name for matrix in parts), reason))
    if len(reasons) == len(manifest.matrices):
        found = ", ".join(sorted(set(reasons.values()))) or "it holds no matrices"
        raise ValueError(f"nothing in {manifest.folder} is left to quantize ({found})")
    return reasons


def _outputs(entry: files.Entry, quantized: bool, dialect: OutputDialect) -> Iterator[Output]:
    slices = (
        expert_slices(entry.name, entry.shape) if quantized and dialect.splits_experts else None
    )
    if slices is None:
        scale_name = entry.name + dialect.scale_suffix if quantized else None
        yield Output(entry.name, entry.shape, entry, scale_name=scale_name)
        return
    _, n, k = entry.shape
    for name, expert, rows in slices:
        first = (expert * n + rows.start) * k
        yield Output(name, (rows.stop - rows.start, k), entry, first, name + dialect.scale_suffix)


def _copy_other_files(source: Path, target: Path, converted: set[Path]) -> None:
    def skipped(folder: str, names: list[str]) -> list[str]:
        return [
            name
            for name in names
            if name.startswith((".", "consolidated"))
            or name.endswith((*_OTHER_WEIGHTS, ".index.json"))
            or Path(folder, name) in (*converted, source / "config.json", source / SIDE_FILE)
        ]

    # Contents only: a cached download is links, and a source may be read-only.
    for folder, subfolders, names in os.walk(source):
        left_out = skipped(folder, subfolders + names)
        subfolders[:] = [name for name in subfolders if name not in left_out]
        for path in (Path(folder, name) for name in names if name not in left_out):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _write_configs(
    manifest: Manifest, target: Path, dialect: OutputDialect, kept: set[str]
) -> None:
    quantization, side_files = dialect.configs(sorted(kept | {"lm_head"}))
    for name, content in side_files.items():
        _write_json(target / name, content)
    config = {key: value for key, value in manifest.config.items() if key != "compression_config"}
    _write_json(target / "config.json", {**config, "quantization_config": quantization})


def run(args: argparse.Namespace) -> dict[str, Any]:
    began, device = time.monotonic(), console.chosen_device(args.device)
    manifest = read_manifest(files.locate(args.source))
    manifest.raise_faults()
    if quantized_already := next((m for m in manifest.matrices if m.quantized), None):
        raise ValueError(f"{quantized_already.weight} is quantized already")
    kept, dialect = _kept(manifest, args), OUTPUT_DIALECTS[args.dialect]
    chosen = {matrix.name for matrix in manifest.matrices} - set(kept)
    plan: dict[Path, list[Output]] = {}
    for entry in sorted(manifest.entries.values(), key=lambda entry: (entry.path, entry.offset)):
        outputs = plan.setdefault(entry.path.relative_to(manifest.folder), [])
        outputs += _outputs(entry, entry.name in chosen, dialect)
    tensors = [(file, *t) for file, outputs in plan.items() for o in outputs for t in o.tensors()]
    before = sum(entry.nbytes for entry in manifest.entries.values())
    after = sum(prod(shape) * dtype.itemsize for _, _, dtype, shape in tensors)

    torch.set_num_threads(1)  # the writer has threads of its own
    with staged(args.destination, manifest.folder, args.overwrite, after) as target:
        _copy_other_files(manifest.folder, target, {manifest.folder / file for file in plan})
        for file in plan:
            (target / file).parent.mkdir(parents=True, exist_ok=True)
        with console.progress("quantizing", before) as bar:
            Writer(device, args.rounding, bar.update).write(
                {target / f: o for f, o in plan.items()}
            )
        if len(plan) > 1 or (manifest.folder / files.INDEX).exists():
            weight_map = {name: str(file) for file, name, _, _ in tensors}
            index = {"metadata": {"total_size": after}, "weight_map": weight_map}
            _write_json(target / files.INDEX, index)
        # Last, so that what a killed run leaves behind cannot be loaded.
        modules = {matrix.module for matrix in manifest.matrices if matrix.name in kept}
        _write_configs(manifest, target, dialect, modules)
    return {
        "destination": str(args.destination),
        "dialect": args.dialect,
        "device": str(device),
        "quantized": len(chosen),
        "kept": dict(Counter(kept.values())),
        "source_bytes": before,
        "bytes": after,
        "seconds": round(time.monotonic() - began, 2),
    }


def render(result: dict[str, Any]) -> str:
    kept = ", ".join(f"{count} ({reason})" for reason, count in result["kept"].items()) or "none"
    return (
        f"Wrote {console.printable(result['destination'])} in the {result['dialect']} dialect: "
        f"{console.size(result['source_bytes'])} became {console.size(result['bytes'])} "
        f"in {result['seconds']} s on {result['device']}.\n"
        f"Matrices quantized: {result['quantized']}. Kept as they were: {kept}."
    )
