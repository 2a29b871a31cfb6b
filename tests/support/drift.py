"""How far a server is from transformers in float32, beside how far plain-torch MXFP8 is."""

from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM

from mxfp8_evals.accuracy.simulation import stand_in
from support.targets import DEVICE


class Drift(NamedTuple):
    """Mean KL from the float32 model."""

    served: float
    plain_torch: float


def _quantize_in_place(model, compute):
    for name, module in model.named_modules():
        if name.endswith(("_proj", ".experts")):
            module.forward = stand_in(module, compute)
    return model


@torch.no_grad()
def _logprobs(model, sequences):
    logits = [model(torch.tensor([s], device=DEVICE)).logits[0, :-1].float() for s in sequences]
    return torch.cat(logits).log_softmax(-1).cpu()


def _kl(p, q):
    """Over the listed tokens, with all others as one."""
    p, q = p.double().exp(), q.double().exp()
    p, q = (torch.cat([d, (1 - d.sum(1, keepdim=True)).clamp(min=1e-6)], 1) for d in (p, q))
    return (p * (p / q).log()).sum(1)


def measure(path, replies, compute, dtype=torch.float32):
    """Drift on the prompts and on the generated tokens, for replies that hold top logprobs."""
    sequences, tops, generated = [], [], []
    for info in replies:
        sequences.append(info["prompt"] + [entry[1] for entry in info["output_token_logprobs"]])
        prompt, output = info["input_top_logprobs"][1:], info["output_top_logprobs"]
        tops += prompt + output
        generated += [False] * len(prompt) + [True] * len(output)
    ids = torch.tensor([[entry[1] for entry in top] for top in tops])
    served = torch.tensor([[entry[0] for entry in top] for top in tops])

    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).to(DEVICE)
    truth = _logprobs(model, sequences).gather(1, ids)
    del model
    model = AutoModelForCausalLM.from_pretrained(path, dtype=dtype).to(DEVICE)
    plain = _logprobs(_quantize_in_place(model, compute), sequences).gather(1, ids)

    both, generated = (_kl(truth, served), _kl(truth, plain)), torch.tensor(generated)
    drifts = [Drift(*(kl[part].mean().item() for kl in both)) for part in (~generated, generated)]
    print(f"{path} {compute}: prompts {drifts[0]}, generated {drifts[1]}")
    return drifts
