"""Biases and the clamped, interleaved SwiGLU through the real server. Its attention needs a GPU."""

import pytest
import torch
from transformers import AutoModelForCausalLM

from support.models import convert, gpt_oss_checkpoint
from support.server import serve
from support.targets import ON_GPU


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_gpt_oss_is_far_nearer_to_float32_than_with_any_option_dropped(tmp_path):
    path, prompt = gpt_oss_checkpoint(tmp_path / "model"), list(range(3, 120))
    flags = "--quantization mxfp8 --skip-tokenizer-init --attention-backend triton"
    with serve(tmp_path, path, *flags.split()) as server:
        served = torch.tensor(server.logprobs(prompt, 1)[:-1])
        assert "2 MoE" in server.log
        converted = convert(path, tmp_path / "mxfp8")
        server.ask("/weights_checker", action=f"compare:{converted}")

    @torch.no_grad()
    def distance(change):
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)
        for layer in model.model.layers:
            change(layer.mlp.experts)
        logprobs = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
        return (logprobs[range(len(served)), prompt[1:]] - served).norm()

    without = [
        distance(lambda experts: experts.gate_up_proj_bias.zero_()),
        distance(lambda experts: experts.down_proj_bias.zero_()),
        distance(lambda experts: setattr(experts, "limit", 1e9)),
    ]
    assert 2 * distance(lambda experts: None) < min(without)
