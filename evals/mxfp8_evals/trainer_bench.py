"""Time a training step on a GPU with and without `fake_quantize`, for a model with random weights.

python -m mxfp8_evals.trainer_bench qwen3-4b --tokens 2048 8192
"""

import argparse
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch

from mxfp8_evals.common import models
from mxfp8_evals.common.timing import GPU
from mxfp8_kernels.ops import training
from mxfp8_plugin.cli import console
from mxfp8_plugin.trainer import fake_quantize

_SEQUENCE = 2048
_VARIANTS = ("plain", "folded", "folded, cached", "folded, 16-bit GEMMs", "weight-only", "exact")


@contextmanager
def _prepared(model: Any, variant: str) -> Iterator[None]:
    compute, _, option = variant.partition(", ")
    with ExitStack() as stack:
        if compute != "plain":
            handle = fake_quantize(model, compute=compute)
            stack.callback(handle.remove)
            if option == "cached":
                stack.enter_context(handle.cached())
            elif option:
                stack.enter_context(mock.patch.object(training, "has_folded_gemm", lambda _: False))
        yield


def _step(model: Any, optimizer: torch.optim.Optimizer, ids: torch.Tensor) -> None:
    model(ids, labels=ids, use_cache=False).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def _milliseconds(step: Callable[[], None], repeats: int) -> float:
    step()  # compiles kernels, and chooses each layer's mode
    torch.cuda.synchronize()
    began = time.perf_counter()
    for _ in range(repeats):
        step()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) * 1000 / repeats


def main() -> None:
    from transformers import AutoConfig, AutoModelForCausalLM

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"{' or '.join(models.CONFIGS)}, or a folder with a config")
    parser.add_argument("--layers", type=console.positive, help="fewer, if the model is too large")
    parser.add_argument("--tokens", type=console.positive, nargs="+", default=[8192])
    parser.add_argument("--turns", type=console.positive, default=3)
    parser.add_argument("--repeats", type=console.positive, default=2, help="steps in each turn")
    args = parser.parse_args()
    config = dict(models.read_config(args.model))
    config["num_hidden_layers"] = args.layers or config["num_hidden_layers"]
    with GPU:
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**config), dtype=torch.bfloat16
        ).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)
    for tokens in args.tokens:
        shape = max(1, tokens // _SEQUENCE), min(tokens, _SEQUENCE)
        ids = torch.randint(config["vocab_size"], shape, device=GPU)
        times: dict[str, list[float]] = {variant: [] for variant in _VARIANTS}
        peaks = {}
        for variant in _VARIANTS * args.turns:  # in turns, because a GPU slows as it warms
            torch.cuda.reset_peak_memory_stats()
            with _prepared(model, variant):
                step = partial(_step, model, optimizer, ids)
                times[variant].append(_milliseconds(step, args.repeats))
            peaks[variant] = torch.cuda.max_memory_allocated() / 1e9
        medians = {variant: statistics.median(each) for variant, each in times.items()}
        for variant, median in medians.items():
            print(
                f"{ids.numel()} tokens, {variant}: {median:.0f} ms, "
                f"{median / medians['plain']:.3f} of plain, peak {peaks[variant]:.1f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
