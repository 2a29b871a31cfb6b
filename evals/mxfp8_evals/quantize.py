"""Convert a checkpoint of floats, FP8 or any dialect of MXFP8 to MXFP8."""

import argparse
from typing import Any

from mxfp8_evals.common import text_flags
from mxfp8_plugin.checkpoint.source import Source
from mxfp8_plugin.cli import console, quantize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    quantize.add_arguments(parser)
    group = parser.add_argument_group("keeping the most harmful layers, as `eval drift` ranks them")
    text_flags.add_arguments(group, required=False)


def _most_harmful(args: argparse.Namespace, source: Source, names: list[str]) -> list[str]:
    # Imported late, because a conversion without --text needs none of the evaluations.
    from mxfp8_evals.accuracy import pretrained, simulation, suggestion, texts
    from mxfp8_plugin.checkpoint.layer_names import in_prediction_head

    device = console.chosen_device(args.device)
    windows = texts.halves(args, source.stored)[0].to(device)
    model = pretrained.model(source, device)
    layers = simulation.layers(model, (name for name in names if not in_prediction_head(name)))
    picks = suggestion.suggest(model, layers, args.compute, args.budget, windows).picks
    return [layers[index].stored_as for index in picks]


def run(args: argparse.Namespace) -> dict[str, Any]:
    if args.text is None:
        if args.budget is not None:
            raise ValueError("--budget needs --text, on which the layers are ranked")
        return quantize.run(args)
    kept: list[str] = []

    def budget(source: Source, names: list[str]) -> list[str]:
        kept.extend(_most_harmful(args, source, names))
        return kept

    return quantize.run(args, budget) | {"kept_by_budget": kept}


def render(result: dict[str, Any]) -> str:
    kept = (f"Kept for --budget: {layer}." for layer in result.get("kept_by_budget", ()))
    return "\n".join([quantize.render(result), *map(console.printable, kept)])
