"""Cuts a user's text into windows of tokens, and scores models on them."""

import argparse
import codecs
import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfp8_evals.accuracy import pretrained, simulation
from mxfp8_evals.accuracy.simulation import Layer
from mxfp8_plugin.checkpoint.dialects.base import text_config
from mxfp8_plugin.checkpoint.manifest import Manifest
from mxfp8_plugin.cli import console

_TOKENS_AT_ONCE = 2048
_MAX_BYTES_PER_TOKEN = 64
_FEWEST_WINDOWS = 4  # two to rank on, and two for a standard error


class Variant(NamedTuple):
    model: Any
    quantized: Sequence[Layer]
    compute: str


class Scores(NamedTuple):
    """Means per window of text: KL divergence, negative log-likelihood and top-1 agreement."""

    kl: Tensor
    surprise: Tensor
    agreement: Tensor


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


def halves(args: argparse.Namespace, manifest: Manifest) -> tuple[Tensor, Tensor]:
    """The windows of --text: those to rank layers on, and those to measure on."""
    if args.context < 2 or args.tokens < _FEWEST_WINDOWS * args.context:
        raise ValueError(f"--context must be from 2 to 1/{_FEWEST_WINDOWS} of --tokens")
    text = _read_text(args.text, args.tokens * _MAX_BYTES_PER_TOKEN)
    config = text_config(manifest.config, str(manifest.folder / "config.json"))
    if args.context > (longest := config.number("max_position_embeddings", args.context)):
        raise ValueError(f"--context is {args.context}, but the model's is {longest}")
    windows = _windows(pretrained.tokenizer(manifest.folder), text, args.tokens, args.context)
    return windows[: len(windows) // 2], windows[len(windows) // 2 :]


@torch.no_grad()
def _logits(model: Any, ids: Tensor) -> Tensor:
    logits: Tensor = model(ids, use_cache=False).logits[:, :-1]
    return logits


def _score(truth: Tensor, logits: Tensor, ids: Tensor) -> Tensor:
    """One window's figures, in the order of Scores."""
    p, q = truth.float().log_softmax(-1), logits.float().log_softmax(-1)
    kl = (p.exp() * (p - q)).masked_fill_(p.isneginf(), 0).sum(-1)
    surprise, agrees = -q.gather(1, ids[1:, None])[:, 0], p.argmax(-1) == q.argmax(-1)
    return torch.stack([kl, surprise, agrees]).double().mean(1).cpu()


def measure(variants: Mapping[str, Variant], windows: Tensor) -> dict[str, Scores]:
    """Scores each variant against the first variant."""
    rows: dict[str, list[Tensor]] = {name: [] for name in variants}
    parts = windows.split(max(1, _TOKENS_AT_ONCE // windows.shape[1]))
    for ids, name in console.steps("measuring", [(ids, name) for ids in parts for name in rows]):
        model, layers, compute = variants[name]
        with simulation.quantized(layers, compute):
            logits = _logits(model, ids)
        if name == next(iter(variants)):
            truth = logits
        rows[name] += map(_score, truth, logits, ids)
        if not torch.stack(rows[name]).isfinite().all():
            raise ValueError(f"the {name} model gives NaN or Inf on this text")
    return {name: Scores(*torch.stack(own).unbind(1)) for name, own in rows.items()}


def standard_error(by_window: Tensor) -> float:
    return by_window.std().item() / math.sqrt(len(by_window))


def figures(scores: Scores) -> dict[str, float]:
    return {
        "kl": scores.kl.mean().item(),
        "kl_standard_error": standard_error(scores.kl),
        "perplexity": scores.surprise.mean().exp().item(),
        "top1_agreement": scores.agreement.mean().item(),
    }


def cells(name: str, found: Mapping[str, float]) -> list[str]:
    kl = f"{found['kl']:.4f} ± {found['kl_standard_error']:.4f}"
    return [name, kl, f"{found['perplexity']:.3f}", f"{found['top1_agreement']:.1%}"]
