"""Teach a small chat model to add, by RL on bf16 and on MXFP8 rollouts, and plot the rewards.

python -m mxfp8_evals.rl_bench MODEL OUT_DIR [SERVER FLAGS]

Each set-up has a server and a trainer of its own, and all three share one GPU. The trainer
follows GRPO without importance weights, so nothing corrects for its gap from the server.
"""

import argparse
import base64
import json
import multiprocessing
import os
import random
import re
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxfp8_evals.accuracy import pretrained
from mxfp8_evals.accuracy.rollouts import UNFILTERED
from mxfp8_evals.common import servers
from mxfp8_evals.common.timing import GPU
from mxfp8_plugin.checkpoint import files
from mxfp8_plugin.cli import console
from mxfp8_plugin.trainer import fake_quantize

_BF16, _PLAIN, _PREPARED = "bf16 rollouts", "MXFP8, plain trainer", "MXFP8, prepared trainer"
_GROUP = 8  # rollouts for each question
_MOST_TOKENS = 24
_FLAGS = ["--skip-tokenizer-init", "--max-total-tokens", "16384", "--mem-fraction-static", "0.95"]


class Step(NamedTuple):
    reward: float
    gap: float  # the mean absolute difference between the trainer's logprobs and the server's


def _push(server: servers.Server, model: Any) -> None:
    tensors = [(name, each.detach().bfloat16()) for name, each in model.named_parameters()]
    payload = ForkingPickler.dumps(tensors)  # handles to the GPU's memory, and not its contents
    torch.cuda.synchronize()  # the server reads them on its own stream
    server.post("/begin_weight_update")
    server.post(
        "/update_weights_from_tensor", serialized_named_tensors=[base64.b64encode(payload).decode()]
    )
    server.post("/end_weight_update")


def _logprobs(model: Any, prompts: list[list[int]], answers: list[list[int]]) -> Tensor:
    """Those of every answer's tokens, in one row."""
    rows = [torch.tensor(prompt + answer) for prompt, answer in zip(prompts, answers, strict=True)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True).to(model.device)
    starts = torch.tensor([len(prompt) for prompt in prompts])[:, None]
    places = torch.arange(1, ids.shape[1])
    answered = (places >= starts) & (places < torch.tensor([len(row) for row in rows])[:, None])
    with torch.autocast(model.device.type, torch.bfloat16):
        hidden = model.base_model(ids, use_cache=False).last_hidden_state
        logits = model.get_output_embeddings()(hidden[:, :-1][answered])
    return -torch.nn.functional.cross_entropy(
        logits.float(), ids[:, 1:][answered], reduction="none"
    )


def _step(server: servers.Server, model: Any, tokenizer: Any, terms: list[list[int]]) -> Step:
    """Samples answers to these sums, and leaves the policy gradient on the model."""
    chats = [[{"role": "user", "content": f"What is {a} + {b}?"}] for a, b in terms]
    questions = tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    prompts = [question for question in questions for _ in range(_GROUP)]
    sampling = {**UNFILTERED, "max_new_tokens": _MOST_TOKENS}
    text, _ = server.post(
        "/generate", input_ids=prompts, sampling_params=sampling, return_logprob=True
    )
    sampled = [reply["meta_info"]["output_token_logprobs"] for reply in json.loads(text)]
    answers = [[entry[1] for entry in entries] for entries in sampled]
    last = [re.findall("[0-9]+", answer)[-1:] for answer in tokenizer.batch_decode(answers)]
    right = [found == [str(sum(terms[i // _GROUP]))] for i, found in enumerate(last)]
    rewards = torch.tensor(right, dtype=torch.float32).view(-1, _GROUP)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    per_token = advantages.flatten().repeat_interleave(torch.tensor(list(map(len, answers))))
    logprobs = _logprobs(model, prompts, answers)
    torch.autograd.backward(-(per_token.to(model.device) * logprobs).mean())
    served = torch.tensor([entry[0] for entries in sampled for entry in entries])
    return Step(rewards.mean().item(), (logprobs.detach().cpu() - served).abs().mean().item())


def _train(args: argparse.Namespace, setup: str, server: servers.Server) -> list[list[Step]]:
    """One run for each seed. Every set-up gets the same questions."""
    from transformers import AutoModelForCausalLM

    tokenizer, runs = pretrained.tokenizer(args.model), []
    for seed in range(args.seeds):
        model: Any = AutoModelForCausalLM.from_pretrained(
            args.model, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
        )
        model.to(GPU)
        if setup == _PREPARED:
            fake_quantize(model, compute=args.compute)
        optimizer = torch.optim.Adam(model.parameters(), lr=args.lr)
        draw, steps = partial(random.Random(seed).choices, range(10, 100), k=2), []
        for _ in range(args.steps):
            _push(server, model)
            steps.append(_step(server, model, tokenizer, [draw() for _ in range(args.questions)]))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        runs.append(steps)
        (args.out / f"{setup}.json").write_text(json.dumps(runs))
        first, last = (torch.tensor(part).mean(0) for part in (steps[:5], steps[-10:]))
        print(
            f"{setup}, seed {seed}: reward {first[0]:.2f} to {last[0]:.2f}, "
            f"gap {first[1]:.3f} to {last[1]:.3f}",
            flush=True,
        )
    return runs


def plot(results: dict[str, list[list[Step]]], path: Path) -> None:
    import matplotlib  # slow to import
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 3.8), layout="constrained")
    titles = "Share of right answers", "Mean gap from the server's logprobs"
    for column, (panel, title) in enumerate(zip(figure.subplots(1, 2), titles, strict=True)):
        for setup, runs in results.items():
            values = torch.tensor(runs)[..., column]
            steps = range(values.shape[1])
            panel.plot(steps, values.mean(0), label=setup)
            panel.fill_between(steps, values.amin(0), values.amax(0), alpha=0.2)
        panel.set(title=title, xlabel="step", ylim=(0, None))
    figure.axes[0].legend()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model", help="a folder or hub id")
    parser.add_argument("out", type=Path, help="a folder for rl.svg, and each set-up's figures")
    parser.add_argument("--compute", default="folded")
    parser.add_argument("--seeds", type=console.positive, default=3)
    parser.add_argument("--steps", type=console.positive, default=50)
    parser.add_argument("--questions", type=console.positive, default=16, help="in each step")
    parser.add_argument("--lr", type=float, default=2e-5)
    args, flags = parser.parse_known_args()
    args.out.mkdir(parents=True, exist_ok=True)
    args.model, os.environ["MXFP8_COMPUTE"] = files.locate(args.model), args.compute
    setups = _BF16, _PLAIN, _PREPARED
    # This process owns the servers, so that they end even if a trainer is killed.
    with ExitStack() as stack:

        def start(setup: str) -> servers.Server:
            quantized = ["--quantization", "mxfp8"] * (setup != _BF16)
            return stack.enter_context(servers.running(args.model, [*_FLAGS, *flags, *quantized]))

        with ThreadPoolExecutor() as threads:
            started = list(threads.map(start, setups))
        with ProcessPoolExecutor(len(setups), multiprocessing.get_context("spawn")) as pool:
            runs = pool.map(partial(_train, args), setups, started)
            results = dict(zip(setups, runs, strict=True))
    plot(results, args.out / "rl.svg")


if __name__ == "__main__":
    main()
