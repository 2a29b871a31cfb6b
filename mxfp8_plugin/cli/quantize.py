"""Convert a checkpoint of floats, FP8 or any dialect of MXFP8 to MXFP8."""

import argparse
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from mxfp8_kernels.host import ROUNDINGS
from mxfp8_plugin.checkpoint.conversion import Conversion
from mxfp8_plugin.checkpoint.layer_names import experts_of, layer_number
from mxfp8_plugin.checkpoint.manifest import by_served_layer
from mxfp8_plugin.checkpoint.output_dialects import OUTPUT_DIALECTS
from mxfp8_plugin.checkpoint.patterns import ignore_patterns
from mxfp8_plugin.checkpoint.skeleton import without_quantization
from mxfp8_plugin.checkpoint.source import Source
from mxfp8_plugin.cli import console, converter, model_card
from mxfp8_plugin.policy.rules import Reason
from mxfp8_plugin.policy.stored import decide_layers

# Takes the layers that would be quantized, and returns those to keep instead.
Budget = Callable[[Source, list[str]], Collection[str]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    converter.add_arguments(parser)
    add = parser.add_argument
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


def _decide(source: Source, args: argparse.Namespace) -> dict[str, str | None]:
    """For each served layer, the reason why it is left unquantized, or None."""
    ignore = ignore_patterns(args.ignore)
    decisions, reasons = decide_layers(source.plain, ignore, "--ignore"), dict[str, str | None]()
    numbers = [layer_number(layer) or 0 for layer in decisions if decisions[layer].quantized]
    layers = source.plain.facts.depth or max(numbers, default=0) + 1
    in_floats = source.layers_in_floats() if source.is_quantized else ()
    for layer, decision in decisions.items():
        number = layer_number(layer) or 0
        reasons[layer] = None
        if not decision.quantized:
            reasons[layer] = str(decision.reason)
        elif layer in in_floats:  # the source's maker chose to keep it
            reasons[layer] = str(Reason.STORED)
        elif number < args.keep_first:
            reasons[layer] = "--keep-first"
        elif args.keep_last and number >= layers - args.keep_last:
            reasons[layer] = "--keep-last"
        elif args.experts_only and experts_of(layer) is None:
            reasons[layer] = "--experts-only"
    return reasons


def _quantized(source: Source, reasons: dict[str, str | None]) -> list[str]:
    if not (layers := [layer for layer, reason in reasons.items() if reason is None]):
        found = ", ".join(sorted(set(map(str, reasons.values())))) or "it holds no matrices"
        raise ValueError(f"nothing in {source.stored.folder} is left to quantize ({found})")
    return layers


def run(args: argparse.Namespace, budget: Budget | None = None) -> dict[str, Any]:
    job = converter.Converter(args)
    source, reasons = job.source, _decide(job.source, args)
    if source.is_quantized and args.rounding != "rceil":
        raise ValueError(f"--rounding {args.rounding} would clip values that are rounded already")
    if budget is not None:
        reasons |= dict.fromkeys(budget(source, _quantized(source, reasons)), "--budget")
    layers, matrices = _quantized(source, reasons), by_served_layer(source.plain.matrices)
    kept = {layer: reason for layer, reason in reasons.items() if reason is not None}
    chosen = {matrix.name for layer in layers for matrix in matrices[layer]}
    conversion = Conversion(source, chosen, args.dialect)
    (quantization, side_files), engines = conversion.configs(), conversion.engines()
    config = {**without_quantization(source.stored.config), "quantization_config": quantization}
    facts = job.origin() | {
        "format": f"E4M3 with an E8M0 scale for each 32 weights, in the {args.dialect} dialect",
        "loads in": ", ".join(engine for engine, why_not in engines.items() if why_not is None),
    }
    section = model_card.quantized_section(facts, kept, layers, args.destination.absolute().name)
    # config.json is written last, so that a killed run leaves nothing that can be loaded.
    result = job.write(
        conversion.outputs, {**side_files, "config.json": config}, section, args.rounding
    )
    result["notes"] += conversion.notes()
    return result | {
        "dialect": args.dialect,
        "quantized": len(chosen),
        "kept": dict(Counter(reason for layer, reason in kept.items() for _ in matrices[layer])),
        "loads_in": [engine for engine, why_not in engines.items() if why_not is None],
        "does_not_load_in": {engine: why_not for engine, why_not in engines.items() if why_not},
    }


def render(result: dict[str, Any]) -> str:
    kept = ", ".join(f"{count} ({reason})" for reason, count in result["kept"].items()) or "none"
    lines = [
        f"Wrote {result['destination']} in the {result['dialect']} dialect: "
        f"{converter.sizes(result)}.",
        f"Matrices quantized: {result['quantized']}. Not quantized: {kept}.",
        *converter.report_lines(result),
        f"It loads in: {', '.join(result['loads_in'])}.",
        *(
            f"It does not load in {name}: {why}."
            for name, why in result["does_not_load_in"].items()
        ),
    ]
    return "\n".join(map(console.printable, lines))
