"""Measure how far MXFP8 moves a model's predictions on your text, and which layers to leave out."""

import argparse
import codecs
import io
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfp8_evals.accuracy import pretrained, ranking, simulation
from mxfp8_evals.accuracy.simulation import Layer
from mxfp8_kernels.formats import COMPUTE_MODES
from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.checkpoint.dialects.base import text_config
from mxfp8_plugin.cli import console
from mxfp8_plugin.runtime.settings import read_settings

_TOKENS_AT_ONCE = 2048
_MAX_BYTES_PER_TOKEN = 64
_FEWEST_WINDOWS = 4  # two to rank on, and two for a standard error
_LAYERS_SHOWN = 10
# At this ratio of folded to exact error, folding adds about as much error to a layer as MXFP8's own
# rounding does, since independent errors add in squares.
_MAX_FOLDING_PENALTY = 1.4
_UNITS = {"%": 0.01, "mb": 1e6, "gb": 1e9, "mib": 2**20, "gib": 2**30}


class _Budget(NamedTuple):
    amount: float
    is_share: bool


class _Scores(NamedTuple):
    """Means per window of text: KL divergence, negative log-likelihood and top-1 agreement."""

    kl: Tensor
    surprise: Tensor
    agreement: Tensor


def _budget(text: str) -> _Budget:
    match = re.fullmatch(rf"(\d{{1,9}}(?:\.\d+)?) ?({'|'.join(_UNITS)})", text.lower())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is no size such as 5%, 200MB or 1.5GiB")
    return _Budget(float(match[1]) * _UNITS[match[2]], match[2] == "%")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="an unquantized checkpoint's folder or hub id")
    add("--text", type=Path, required=True, help="a UTF-8 file of text like your traffic")
    add("--tokens", type=console.positive, default=4096, help="the most to read (default: 4096)")
    add("--context", type=console.positive, default=256, help="tokens a window (default: 256)")
    add("--compute", choices=COMPUTE_MODES, default="folded", help="to rank for (default: folded)")
    add(
        "--budget",
        type=_budget,
        default="5%",
        help="memory to give back: a size such as 200MB, or a share of what MXFP8 saves "
        "(default: 5%%)",
    )
    console.add_device_flag(parser)


def _read_text(path: Path, most_bytes: int) -> str:
    with path.open("rb") as file:
        content = file.read(most_bytes).removeprefix(codecs.BOM_UTF8)
    # Incremental, because the limit may cut a character in two.
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8")(), translate=True)
    try:
        text = decoder.decode(content)
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}, line {line} is not UTF-8") from None
    if "\0" in text:
        raise ValueError(f"{path} holds NUL bytes, so it is not UTF-8 text")
    return text


def _windows(tokenizer: Any, text: str, tokens: int, context: int) -> Tensor:
    """Cuts the text into token ids [count, context]. Each row starts with BOS if texts do."""
    ids = tokenizer(text, add_special_tokens=False, split_special_tokens=True, verbose=False)
    start = [token for token in tokenizer("").input_ids[:1] if token == tokenizer.bos_token_id]
    step = context - len(start)
    count = min(len(ids.input_ids) // step, tokens // context)
    if count < _FEWEST_WINDOWS:
        raise ValueError(
            f"--text has {len(ids.input_ids)} tokens, and {_FEWEST_WINDOWS * step} are needed; "
            "give more text, or a smaller --context"
        )
    return torch.tensor([start + ids.input_ids[i * step : (i + 1) * step] for i in range(count)])


@torch.no_grad()
def _logits(model: Any, ids: Tensor) -> Tensor:
    logits: Tensor = model(ids, use_cache=False).logits[:, :-1]
    return logits


def _score(truth: Tensor, logits: Tensor, ids: Tensor) -> Tensor:
    """One window's figures, in the order of _Scores."""
    p, q = truth.float().log_softmax(-1), logits.float().log_softmax(-1)
    kl = (p.exp() * (p - q)).masked_fill_(p.isneginf(), 0).sum(-1)
    surprise, agrees = -q.gather(1, ids[1:, None])[:, 0], p.argmax(-1) == q.argmax(-1)
    return torch.stack([kl, surprise, agrees]).double().mean(1).cpu()


def _measure(
    model: Any, variants: Mapping[str, tuple[Sequence[Layer], str]], windows: Tensor
) -> dict[str, _Scores]:
    """Scores each variant (its quantized layers and mode) against the first variant."""
    rows: dict[str, list[Tensor]] = {name: [] for name in variants}
    parts = windows.split(max(1, _TOKENS_AT_ONCE // windows.shape[1]))
    for ids, name in console.steps("measuring", [(ids, name) for ids in parts for name in rows]):
        with simulation.quantized(*variants[name]):
            logits = _logits(model, ids)
        if name == next(iter(variants)):
            truth = logits
        rows[name] += map(_score, truth, logits, ids)
        if not torch.stack(rows[name]).isfinite().all():
            raise ValueError(f"the {name} model gives NaN or Inf on this text")
    return {name: _Scores(*torch.stack(own).unbind(1)) for name, own in rows.items()}


def _standard_error(by_window: Tensor) -> float:
    return by_window.std().item() / math.sqrt(len(by_window))


def _figures(scores: _Scores) -> dict[str, float]:
    return {
        "kl": scores.kl.mean().item(),
        "kl_standard_error": _standard_error(scores.kl),
        "perplexity": scores.surprise.mean().exp().item(),
        "top1_agreement": scores.agreement.mean().item(),
    }


def _picks(harms: list[float], costs: list[int], budget: int, damaged: list[int]) -> list[int]:
    """The layers to leave unquantized.

    Those that folding damages are always picked. The rest of the budget goes to the layers that
    lower the KL most.
    """
    others = [index for index in range(len(costs)) if index not in damaged]
    left = max(0, budget - sum(costs[index] for index in damaged))
    best = ranking.best_within([harms[i] for i in others], [costs[i] for i in others], left)
    return sorted([*damaged, *(others[index] for index in best)])


def run(args: argparse.Namespace) -> dict[str, Any]:
    device, ignore = console.chosen_device(args.device), read_settings().ignore
    if args.context < 2 or args.tokens < _FEWEST_WINDOWS * args.context:
        raise ValueError(f"--context must be from 2 to 1/{_FEWEST_WINDOWS} of --tokens")
    text = _read_text(args.text, args.tokens * _MAX_BYTES_PER_TOKEN)
    manifest = pretrained.unquantized(files.locate(args.model))
    config = text_config(manifest.config, str(manifest.folder / "config.json"))
    if args.context > (longest := config.number("max_position_embeddings", args.context)):
        raise ValueError(f"--context is {args.context}, but the model's is {longest}")
    names = simulation.chosen(manifest, ignore)
    windows = _windows(pretrained.tokenizer(manifest.folder), text, args.tokens, args.context)
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    model = pretrained.model(manifest.folder, dtype, device)
    layers = simulation.layers(model, names)
    seen, unseen = windows.to(device).tensor_split([len(windows) // 2])

    harms = ranking.harms(model, layers, args.compute, seen)
    costs = [simulation.extra_bytes(layer, args.compute) for layer in layers]
    budget = round(args.budget.amount * (sum(costs) if args.budget.is_share else 1))
    penalties = ranking.folding_penalties(model, layers, seen) if args.compute == "folded" else []
    damaged = [index for index, ratio in enumerate(penalties) if ratio > _MAX_FOLDING_PENALTY]
    picks = _picks(harms, costs, budget, damaged)

    variants: dict[str, tuple[Sequence[Layer], str]] = {"unquantized": ([], args.compute)}
    variants |= {mode: (layers, mode) for mode in COMPUTE_MODES}
    rest = [layer for index, layer in enumerate(layers) if index not in picks]
    scores = _measure(model, variants | {"suggested": (rest, args.compute)}, unseen)
    gain = scores[args.compute].kl - scores["suggested"].kl
    ranked = sorted(zip(harms, costs, (layer.name for layer in layers), strict=True), reverse=True)
    return {
        "model": args.model,
        "ignored": ignore.texts,
        "ranked_tokens": seen.numel(),
        "measured_tokens": unseen.numel(),
        "unquantized_perplexity": _figures(scores["unquantized"])["perplexity"],
        "modes": {mode: _figures(scores[mode]) for mode in COMPUTE_MODES},
        "compute": args.compute,
        "layers": [{"name": n, "estimated_kl": h, "extra_bytes": c} for h, c, n in ranked],
        "damaged_by_folding": {layers[index].name: penalties[index] for index in damaged},
        "saved_bytes": sum(costs),
        "budget_bytes": budget,
        "suggested": {
            "ignore": [*ignore.texts, *(layers[index].name for index in picks)],
            "extra_bytes": sum(costs[index] for index in picks),
            **_figures(scores["suggested"]),
            "kl_gain": gain.mean().item(),
            "kl_gain_standard_error": _standard_error(gain),
        },
    }


def _cells(name: str, figures: Mapping[str, float]) -> list[str]:
    kl = f"{figures['kl']:.4f} ± {figures['kl_standard_error']:.4f}"
    return [name, kl, f"{figures['perplexity']:.3f}", f"{figures['top1_agreement']:.1%}"]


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
    modes = [
        ["unquantized", "", f"{result['unquantized_perplexity']:.3f}", ""],
        *(_cells(mode, figures) for mode, figures in result["modes"].items()),
        _cells(f"{result['compute']}, as suggested", result["suggested"]),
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
