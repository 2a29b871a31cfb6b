"""`mxfp8 eval drift --against`: how far a quantized checkpoint is from its original."""

import argparse
from typing import Any

from mxfp8_evals.accuracy import pretrained, simulation, texts
from mxfp8_evals.accuracy.texts import Variant
from mxfp8_kernels.formats import COMPUTE_MODES
from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.checkpoint.layer_names import in_tower, layer_number
from mxfp8_plugin.checkpoint.source import Source
from mxfp8_plugin.cli import console
from mxfp8_plugin.runtime.settings import read_settings


def _check_alike(model: Any, original: Any, args: argparse.Namespace) -> None:
    ours, theirs = ({n: list(p.shape) for n, p in m.named_parameters()} for m in (model, original))
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name) and "lm_head" not in name:  # one may tie its head
            raise ValueError(
                f"{args.against} is not the original of {args.model}: {name} is "
                f"{theirs.get(name, 'absent')} in the first, and {ours.get(name, 'absent')} here"
            )


def run(args: argparse.Namespace) -> dict[str, Any]:
    if args.budget is not None:
        raise ValueError("--budget needs the unquantized model as --model; drop it or --against")
    device, ignore = console.chosen_device(args.device), read_settings().ignore
    converted, plain = Source(files.locate(args.model)), Source(files.locate(args.against))
    if not converted.is_quantized:
        raise ValueError(f"{args.model} holds no quantized weight to compare --against another")
    if plain.is_quantized:
        raise ValueError(f"--against {args.against} is quantized; give the unquantized checkpoint")
    windows = texts.halves(args, plain.stored)[1].to(device)
    names = simulation.chosen(converted.stored, ignore)
    # The rest, such as a quantized embedding, has rounded weights but runs in 16 bits.
    names = [name for name in names if layer_number(name) is not None and not in_tower(name)]
    original, model = pretrained.model(plain, device), pretrained.model(converted, device)
    _check_alike(model, original, args)
    layers = simulation.layers(model, names)
    variants = {"unquantized": Variant(original, [], args.compute)}
    variants |= {mode: Variant(model, layers, mode) for mode in COMPUTE_MODES}
    online = Variant(original, simulation.layers(original, names), args.compute)
    scores = texts.measure(variants | {"online": online}, windows)
    excess = scores[args.compute].kl - scores["online"].kl
    return {
        "model": args.model,
        "against": args.against,
        "measured_tokens": windows.numel(),
        "unquantized_perplexity": texts.figures(scores["unquantized"])["perplexity"],
        "modes": {mode: texts.figures(scores[mode]) for mode in COMPUTE_MODES},
        "compute": args.compute,
        "online": texts.figures(scores["online"]),
        "kl_excess": excess.mean().item(),
        "kl_excess_standard_error": texts.standard_error(excess),
    }


def render(result: dict[str, Any]) -> str:
    rows = [
        ["original", "", f"{result['unquantized_perplexity']:.3f}", ""],
        *(texts.cells(mode, figures) for mode, figures in result["modes"].items()),
        texts.cells(f"{result['compute']}, from the original", result["online"]),
    ]
    excess, error = result["kl_excess"], result["kl_excess_standard_error"]
    title = (
        f"{result['model']} against {result['against']}, on {result['measured_tokens']:,} tokens"
    )
    paragraphs = [
        console.printable(title),
        console.table(["Mode", "KL", "Perplexity", "Top-1 agreement"], rows),
        f"Beside the original with the same layers quantized, its KL is {excess:+.4f} ± "
        f"{error:.4f}{'' if abs(excess) > 2 * error else ', which is no clear difference'}.",
    ]
    return "\n\n".join(paragraphs)
