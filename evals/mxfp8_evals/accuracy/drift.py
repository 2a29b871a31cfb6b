"""Measure how far MXFP8 moves a model's predictions on your text, and which layers to leave out."""

import argparse
import shlex
from typing import Any

from mxfp8_evals.accuracy import against, pretrained, simulation, texts
from mxfp8_evals.accuracy.suggestion import suggest
from mxfp8_evals.accuracy.texts import Variant
from mxfp8_evals.common import text_flags
from mxfp8_kernels.formats import COMPUTE_MODES
from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.cli import console
from mxfp8_plugin.runtime.settings import read_settings

_LAYERS_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a checkpoint's folder or hub id")
    add("--against", metavar="ORIGINAL", help="the unquantized checkpoint, if --model is quantized")
    text_flags.add_arguments(parser, required=True)
    console.add_device_flag(parser)


def run(args: argparse.Namespace) -> dict[str, Any]:
    if args.against:
        return against.run(args)
    device, ignore = console.chosen_device(args.device), read_settings().ignore
    source = pretrained.unquantized(files.locate(args.model))
    seen, unseen = (half.to(device) for half in texts.halves(args, source.stored))
    names = simulation.chosen(source.stored, ignore)
    model = pretrained.model(source, device)
    layers = simulation.layers(model, names)
    picks, harms, costs, budget, damaged = suggest(model, layers, args.compute, args.budget, seen)

    variants = {"unquantized": Variant(model, [], args.compute)}
    variants |= {mode: Variant(model, layers, mode) for mode in COMPUTE_MODES}
    rest = [layer for index, layer in enumerate(layers) if index not in picks]
    scores = texts.measure(variants | {"suggested": Variant(model, rest, args.compute)}, unseen)
    gain = scores[args.compute].kl - scores["suggested"].kl
    ranked = sorted(zip(harms, costs, (layer.name for layer in layers), strict=True), reverse=True)
    return {
        "model": args.model,
        "ignored": ignore.texts,
        "ranked_tokens": seen.numel(),
        "measured_tokens": unseen.numel(),
        "unquantized_perplexity": texts.figures(scores["unquantized"])["perplexity"],
        "modes": {mode: texts.figures(scores[mode]) for mode in COMPUTE_MODES},
        "compute": args.compute,
        "layers": [{"name": n, "estimated_kl": h, "extra_bytes": c} for h, c, n in ranked],
        "damaged_by_folding": {layers[index].name: ratio for index, ratio in damaged.items()},
        "saved_bytes": sum(costs),
        "budget_bytes": budget,
        "suggested": {
            "ignore": [*ignore.texts, *(layers[index].name for index in picks)],
            "extra_bytes": sum(costs[index] for index in picks),
            **texts.figures(scores["suggested"]),
            "kl_gain": gain.mean().item(),
            "kl_gain_standard_error": texts.standard_error(gain),
        },
    }


def _advice(result: dict[str, Any]) -> list[str]:
    suggested, budget = result["suggested"], console.size(result["budget_bytes"])
    if not suggested["extra_bytes"]:
        return [f"No layer fits the budget of {budget}."]
    gain, error = suggested["kl_gain"], suggested["kl_gain_standard_error"]
    return [
        *(
            f"{console.printable(name)} has {ratio:.1f} times the error in folded mode that it "
            "has in exact, so the list holds it whatever the budget."
            for name, ratio in result["damaged_by_folding"].items()
        ),
        f"For {console.size(suggested['extra_bytes'])} of the {console.size(result['saved_bytes'])}"
        f" saved, this lowers the KL by {gain:.4f} ± {error:.4f}"
        f"{'' if gain > 2 * error else ', which is no clear gain'}:",
        console.printable(f"MXFP8_IGNORE={shlex.quote(','.join(suggested['ignore']))}"),
    ]


def render(result: dict[str, Any]) -> str:
    if "against" in result:
        return against.render(result)
    modes = [
        ["unquantized", "", f"{result['unquantized_perplexity']:.3f}", ""],
        *(texts.cells(mode, figures) for mode, figures in result["modes"].items()),
        texts.cells(f"{result['compute']}, as suggested", result["suggested"]),
    ]
    worst = [
        [layer["name"], f"{layer['estimated_kl']:.5f}", console.size(layer["extra_bytes"])]
        for layer in result["layers"][:_LAYERS_SHOWN]
    ]
    ignored = f", ignoring {','.join(result['ignored'])}" if result["ignored"] else ""
    paragraphs = [
        f"{console.printable(result['model'] + ignored)}: layers ranked on "
        f"{result['ranked_tokens']:,} tokens, all else measured on the next "
        f"{result['measured_tokens']:,}",
        console.table(["Mode", "KL", "Perplexity", "Top-1 agreement"], modes),
        console.table([f"Worst layers, {result['compute']}", "Estimated KL", "To ignore"], worst),
        "\n".join(_advice(result)),
    ]
    return "\n\n".join(paragraphs)
