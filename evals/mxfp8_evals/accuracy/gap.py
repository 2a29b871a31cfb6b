"""Measure how far a trainer's logprobs are from a server's, with and without fake_quantize."""

import argparse
import asyncio
import math
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing
from itertools import cycle, islice
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from mxfp8_evals.accuracy import endpoint, pretrained, rollouts
from mxfp8_evals.accuracy.client import Client
from mxfp8_evals.accuracy.rollouts import Rollout, Setup
from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.checkpoint.layer_names import in_tower, layer_number, served_as
from mxfp8_plugin.checkpoint.patterns import ignore_patterns
from mxfp8_plugin.checkpoint.source import Source
from mxfp8_plugin.cli import console
from mxfp8_plugin.trainer import FakeQuantization, fake_quantize
from mxfp8_plugin.trainer.selection import ServedModel

T = TypeVar("T")

_LOW, _HIGH = 0.8, 1.2  # PPO's usual clipping range
_MAX_CHARACTERS = 16 << 20
_SMALLEST_PLOTTED = 1e-7
_SCORERS = {
    "plain": "a plain trainer",
    "prepared": "a prepared trainer",
    "weights": "a weight-only trainer",
    "prefill": "the server's prefill",
}
_PROMPTS = (
    "A train covers 180 km in 2.5 hours. What is its mean speed? Show your steps.",
    "Write a Python function that merges two sorted lists.",
    "Why does bread rise in the oven?",
    "Tell a short story about a lighthouse keeper.",
    "A shop sells pencils at 3 for 2 dollars. What do 21 pencils cost? Explain.",
    "Compare travelling by bicycle with travelling by bus.",
    "Draft a polite message that moves a meeting to Thursday.",
    "Explain to a child why the Moon has phases.",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, positive = parser.add_argument, console.positive
    add("--model", required=True, help="the trainer's unquantized weights: a folder or hub id")
    add("--url", required=True, help="an SGLang server that holds the same weights")
    add("--api-key", help="the server's key")
    add("--prompts", type=Path, help="a UTF-8 file with a prompt on each line (default: built in)")
    add("--samples", type=positive, default=32, help="rollouts to draw (default: 32)")
    add("--max-tokens", type=positive, default=64, help="in each rollout (default: 64)")
    add("--ignore", default="", help="more layers for the trainer to leave out, as in MXFP8_IGNORE")
    add("--timeout", type=positive, default=600, help="seconds for each request (default: 600)")
    add("--plot", type=Path, help="an .svg, .png or .pdf file for the differences' distribution")
    console.add_device_flag(parser)


def _read_prompts(path: Path) -> list[str]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS + 1)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8") from None
    if len(text) > _MAX_CHARACTERS:
        raise ValueError(f"{path} is longer than {_MAX_CHARACTERS:,} characters")
    if not (prompts := [line for line in text.split("\n") if line.strip()]):
        raise ValueError(f"{path} holds no prompt")
    return prompts


def _token_ids(tokenizer: Any, prompt: str) -> list[int]:
    if not tokenizer.chat_template:
        return list(tokenizer(prompt).input_ids)
    chat = [{"role": "user", "content": prompt}]
    return list(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])


def _ask(args: argparse.Namespace, question: Callable[[Client], Awaitable[T]]) -> T:
    async def ask() -> T:
        target = endpoint.choose(args.url, args.api_key)
        async with aclosing(Client(target, args.timeout)) as client:
            return await question(client)

    return asyncio.run(ask())


def _prepare(model: Any, setup: Setup, more_to_ignore: str) -> FakeQuantization:
    # The server's patterns may name a vision tower, which is not loaded here.
    unused = ServedModel(model).unused_patterns(ignore_patterns(setup.ignore))
    ignore = [*(pattern for pattern in setup.ignore if pattern not in unused), more_to_ignore]
    sizes = {"tp_size": setup.tp_size, "ep_size": setup.ep_size}
    return fake_quantize(model, compute=setup.compute, ignore=ignore, **sizes)


@torch.no_grad()
def _score(model: Any, samples: Sequence[Rollout], scorer: str) -> Tensor:
    """The model's logprob of every sampled token."""
    scores, vocabulary = [], model.get_input_embeddings().num_embeddings
    for prompt, tokens, *_ in console.steps(f"scoring as {_SCORERS[scorer]}", samples):
        if not 0 <= min(tokens) <= max(tokens) < vocabulary:
            raise ValueError("the server sampled a token that --model lacks")
        ids = torch.tensor([prompt + tokens], device=model.device)
        logits = model(ids, use_cache=False).logits[0, len(prompt) - 1 : -1].float()
        scores.append(logits.log_softmax(-1).gather(1, ids[0, len(prompt) :, None])[:, 0].cpu())
    if not (joined := torch.cat(scores).double()).isfinite().all():
        raise ValueError(f"{_SCORERS[scorer]} gives NaN or Inf on these samples")
    return joined


def figures(differences: Tensor) -> dict[str, float]:
    """`differences` are the scorer's logprobs less the rollout's, so each is a log ratio."""
    ratios = differences.exp()
    return {
        "mean": differences.abs().mean().item(),
        "largest": differences.abs().max().item(),
        "kl": (differences.expm1() - differences).mean().item(),  # the k3 estimator
        "outside": ((ratios < _LOW) | (ratios > _HIGH)).double().mean().item(),
    }


def disagreements(served: Iterable[str], trained: Iterable[str]) -> list[str]:
    """Says which layers only one side quantizes. The sides may name a layer's parents unlike."""

    def places(names: Iterable[str]) -> Counter[tuple[int | None, str]]:
        fused = {served_as(name) for name in names if not in_tower(name)}
        return Counter((layer_number(name), name.rpartition(".")[2]) for name in fused)

    server, trainer = places(served), places(trained)
    lines = []
    for side, extra in {"server": server - trainer, "trainer": trainer - server}.items():
        for number, leaf in islice(extra, 1):
            lines.append(
                f"only the {side} quantizes {extra.total()} of the layers, such as {leaf} in "
                f"layer {number}"
            )
    return lines


def _plot(path: Path, differences: Mapping[str, Tensor], title: str) -> None:
    import matplotlib  # slow to import
    from matplotlib.figure import Figure

    style: Any = {"svg.fonttype": "none", "text.parse_math": False}
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(7, 4), layout="constrained")
        panel = figure.subplots()
        for scorer, values in differences.items():
            powers = values.abs().clamp(min=_SMALLEST_PLOTTED).log10()
            panel.ecdf(powers.numpy(), complementary=True, label=_SCORERS[scorer])
        panel.axvline(math.log10(math.log(_HIGH)), color="gray", label=f"a ratio of {_HIGH}")
        panel.set_xlabel("log10 of the absolute difference from the rollout's logprob")
        panel.set_ylabel("share of tokens that differ by more")
        panel.set_title(title)
        panel.legend()
        figure.savefig(path)


def run(args: argparse.Namespace) -> dict[str, Any]:
    device = console.chosen_device(args.device)
    if args.plot and args.plot.suffix.lower() not in (".svg", ".png", ".pdf"):
        raise ValueError(f"--plot {args.plot} must end in .svg, .png or .pdf")
    if args.plot and not args.plot.parent.is_dir():
        raise ValueError(f"--plot: {args.plot.parent} is no folder")
    texts = _read_prompts(args.prompts) if args.prompts else _PROMPTS
    if (source := Source(folder := files.locate(args.model))).is_quantized:
        raise ValueError(f"{folder} is quantized; --model takes the weights that a trainer holds")
    tokenizer = pretrained.tokenizer(folder)
    prompts = [_token_ids(tokenizer, text) for text in islice(cycle(texts), args.samples)]
    setup, model = _ask(args, rollouts.read_setup), pretrained.model(source, device)
    handle = None if setup is None else _prepare(model, setup, args.ignore)
    samples = _ask(args, lambda client: rollouts.sample(client, prompts, args.max_tokens))

    prepared, faults = {}, []
    if setup is not None and handle is not None:
        faults = disagreements(setup.layers, handle.layers)
        prepared["prepared"] = _score(model, samples, "prepared")
        handle.remove()
        if setup.compute != "weight-only":
            handle = _prepare(model, setup._replace(compute="weight-only"), args.ignore)
            prepared["weights"] = _score(model, samples, "weights")
            handle.remove()
    scores = {"plain": _score(model, samples, "plain"), **prepared}
    scores["prefill"] = torch.tensor([p for s in samples for p in s.prefilled], dtype=torch.float64)
    sampled = torch.tensor([p for s in samples for p in s.decoded], dtype=torch.float64)
    differences = {scorer: score - sampled for scorer, score in scores.items()}
    compute = None if setup is None else setup.compute
    if args.plot:
        _plot(args.plot, differences, f"Rollouts from a server in {compute or 'unquantized'} mode")
    return {
        "model": args.model,
        "compute": compute,
        "trainer_dtype": str(model.dtype).removeprefix("torch."),
        "samples": len(samples),
        "tokens": len(sampled),
        "scorers": {scorer: figures(values) for scorer, values in differences.items()},
        "faults": faults,
    }


def render(result: dict[str, Any]) -> str:
    header = ["Scored by", "Mean difference", "Largest", "KL", f"Ratios outside [{_LOW}, {_HIGH}]"]
    rows = [
        [_SCORERS[name], *(f"{f[k]:.3g}" for k in ("mean", "largest", "kl")), f"{f['outside']:.1%}"]
        for name, f in result["scorers"].items()
    ]
    title = (
        f"{result['model']} in {result['trainer_dtype']}, against {result['tokens']:,} tokens in "
        f"{result['samples']} rollouts from a server in {result['compute'] or 'unquantized'} mode"
    )
    faults = [f"The comparison is not like for like: {fault}." for fault in result["faults"]]
    parts = [console.printable(title), console.table(header, rows), *map(console.printable, faults)]
    return "\n\n".join(parts)
