"""A server's whole distributions, beside those that a model of transformers gives."""

import torch

PROMPTS = torch.randint(3, 250, (3, 130), generator=torch.Generator().manual_seed(0)).tolist()
PROMPTS = [prompt[:length] for prompt, length in zip(PROMPTS, (130, 33, 7), strict=True)]


class Replies:
    """For every position of the prompts and of their greedy continuations."""

    def __init__(self, infos, prompts=PROMPTS):
        self.sequences, rows, decoded = [], [], []
        for info, prompt in zip(infos, prompts, strict=True):
            self.sequences.append(prompt + [entry[1] for entry in info["output_token_logprobs"]])
            rows += info["input_top_logprobs"][1:] + info["output_top_logprobs"]
            decoded += [at >= len(prompt) for at in range(len(self.sequences[-1]) - 1)]
        self.decoded = torch.tensor(decoded)  # the other rows come from the prefill
        self._ids = torch.tensor([[entry[1] for entry in row] for row in rows])
        self.logprobs = torch.tensor([[entry[0] for entry in row] for row in rows])

    @classmethod
    def of(cls, server, prompts=PROMPTS, new_tokens=8):
        return cls(server.generate(prompts, new_tokens, top=256), prompts)

    @torch.no_grad()
    def by(self, model):
        logits = [model(torch.tensor([s])).logits[0, :-1] for s in self.sequences]
        return torch.cat(logits).log_softmax(-1).gather(1, self._ids)

    def error(self, model):
        return (self.logprobs - self.by(model)).abs().max().item()

    def distance(self, model):
        return typical_distance(self.logprobs, self.by(model))


def typical_distance(got, want):
    """The median, because a token that changes its experts is far off in any arithmetic."""
    return (got - want).norm(dim=-1).median().item()
