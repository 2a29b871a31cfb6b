"""Convert a bfloat16, float16 or float32 checkpoint to MXFP8."""

import argparse
import json
import time
from collections import Counter
from math import prod
from pathlib import Path
from typing import Any

import torch

from mxfp8_kernels.host import ROUNDINGS
from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.checkpoint.completeness import check_whole
from mxfp8_plugin.checkpoint.conversion import Conversion
from mxfp8_plugin.checkpoint.layer_names import experts_of, layer_number
from mxfp8_plugin.checkpoint.manifest import Manifest, by_served_layer, read_manifest
from mxfp8_plugin.checkpoint.output_dialects import OUTPUT_DIALECTS
from mxfp8_plugin.checkpoint.patterns import Patterns, split_patterns
from mxfp8_plugin.checkpoint.skeleton import without_quantization
from mxfp8_plugin.checkpoint.weight_files import INDEX
from mxfp8_plugin.checkpoint.writer import Writer
from mxfp8_plugin.cli import console, other_files
from mxfp8_plugin.cli.destination import staged
from mxfp8_plugin.policy.stored import decide_layers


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
    """The reason why each unquantized matrix is left unquantized, by weight name."""
    ignore = Patterns.of_parts(split_patterns(",".join(args.ignore)))
    decisions, reasons = decide_layers(manifest, ignore, "--ignore"), {}
    numbers = [layer_number(layer) or 0 for layer in decisions if decisions[layer].quantized]
    layers = manifest.facts.depth or max(numbers, default=0) + 1
    for layer, parts in by_served_layer(manifest.matrices).items():
        number = layer_number(layer) or 0
        if not decisions[layer].quantized:
            reason = str(decisions[layer].reason)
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


def _write_json(path: Path, value: dict[str, Any]) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n")


def _write_configs(manifest: Manifest, target: Path, conversion: Conversion) -> None:
    quantization, side_files = conversion.configs()
    for name, content in side_files.items():
        _write_json(target / name, content)
    config = without_quantization(manifest.config)
    _write_json(target / "config.json", {**config, "quantization_config": quantization})


def _read_source(source: str) -> tuple[Manifest, list[str]]:
    """The source's manifest and notes. Raises ValueError unless it is whole and unquantized."""
    manifest = read_manifest(files.locate(source, wanted=files.WITH_DOCUMENTS))
    notes = check_whole(manifest)
    manifest.raise_errors()
    if quantized_already := next((m for m in manifest.matrices if m.quantized), None):
        raise ValueError(f"{quantized_already.weight} is quantized already")
    return manifest, notes


def run(args: argparse.Namespace) -> dict[str, Any]:
    began, device = time.monotonic(), console.chosen_device(args.device)
    if device.type == "xpu":  # the writer runs on CUDA or the CPU, with the same output
        device = torch.device("cpu")
    manifest, notes = _read_source(args.source)
    source, kept = manifest.folder, _kept(manifest, args)
    chosen = {matrix.name for matrix in manifest.matrices} - set(kept)
    conversion, others = (
        Conversion(manifest, chosen, args.dialect),
        other_files.sort_files(manifest),
    )
    manifest.stamps.update((path, files.stamp(path)) for path in others.copied)
    plan = conversion.files
    tensors = [(file, *t) for file, outputs in plan.items() for o in outputs for t in o.tensors()]
    before = sum(entry.nbytes for entry in manifest.entries.values())
    after = sum(prod(shape) * dtype.itemsize for _, _, dtype, shape in tensors)
    needed = after + sum(path.stat().st_size for path in others.copied)
    held = [*other_files.everything_in(source), *manifest.stamps]

    torch.set_num_threads(1)  # the writer has threads of its own
    with staged(args.destination, source, held, args.overwrite, needed) as target:
        other_files.copy(others.copied, source, target)
        for file in plan:
            (target / file).parent.mkdir(parents=True, exist_ok=True)
        try:
            with console.progress("quantizing", before) as bar:
                Writer(device, args.rounding, bar.update).write(
                    {target / file: outputs for file, outputs in plan.items()}
                )
        finally:
            manifest.check_unchanged()  # if a read failed, a changed source is the likely cause
        if len(plan) > 1 or (source / INDEX).exists():
            weight_map = {name: str(file) for file, name, _, _ in tensors}
            index = {"metadata": {"total_size": after}, "weight_map": weight_map}
            _write_json(target / INDEX, index)
        # config.json is written last, so that a killed run leaves nothing that can be loaded.
        _write_configs(manifest, target, conversion)
    if reason := conversion.why_not_in_transformers():
        notes.append(f"this output is not for transformers: {reason}")
    left_out = {str(path.relative_to(source)): why for path, why in others.left_out.items()}
    return {
        "destination": str(args.destination),
        "dialect": args.dialect,
        "device": str(device),
        "quantized": len(chosen),
        "kept": dict(Counter(kept.values())),
        "copied": [str(path.relative_to(source)) for path in others.copied],
        "left_out": left_out
        | dict.fromkeys(files.not_downloaded(args.source, source), "not downloaded"),
        "notes": notes,
        "source_bytes": before,
        "bytes": after,
        "seconds": round(time.monotonic() - began, 2),
    }


def render(result: dict[str, Any]) -> str:
    kept = ", ".join(f"{count} ({reason})" for reason, count in result["kept"].items()) or "none"
    lines = [
        f"Wrote {result['destination']} in the {result['dialect']} dialect: "
        f"{console.size(result['source_bytes'])} became {console.size(result['bytes'])} "
        f"in {result['seconds']} s on {result['device']}.",
        f"Matrices quantized: {result['quantized']}. Kept as they were: {kept}.",
        f"Other files copied: {len(result['copied'])}.",
        *(f"Left out {name}: {reason}." for name, reason in result["left_out"].items()),
        *(f"Note: {note}." for note in result["notes"]),
    ]
    return "\n".join(map(console.printable, lines))
