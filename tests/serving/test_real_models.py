"""Published models through the real server."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from mxfp8_evals.accuracy import runs
from mxfp8_plugin.cli.main import main
from mxfp8_plugin.trainer import quantize_weights
from support import drift
from support.models import GRANITE, SMOLLM, download
from support.pushing import Trainer
from support.server import serve
from support.targets import ON_GPU, slow_on_cpu

PASSAGES = Path(__file__).with_name("passages.txt").read_text().splitlines()
# Not every build of FlashAttention has these models' head size.
ATTENTION = ["--attention-backend", "triton"] * ON_GPU


def check_eval(folder, server):
    for split, n in (("train", 1), ("test", 2)):
        row = {"question": f"What is {n} + {n}?", "answer": f"#### {2 * n}"}
        (folder / f"{split}.jsonl").write_text(json.dumps(row))
    for prompt in ("chat", "completion"):
        command = ["eval", "gsm8k", "--url", server.url, "--data", str(folder), "--prompt", prompt]
        command += ["--num-shots", "1", "--max-tokens", "8", "--save", str(folder / prompt)]
        assert main(command) == 0
        (answer,) = runs.read(folder / prompt)[1].values()
        assert 0 < answer.tokens <= 8
        assert answer.text or prompt == "completion"  # which this chat model ends at once


def check(tmp_path, name, flags, env, compute, layers):
    """Serve the model as published, then reload it converted. Returns that, and its logprobs."""
    path, converted = download(name), tmp_path / "converted"
    prompts = AutoTokenizer.from_pretrained(path)(PASSAGES).input_ids
    convert = [sys.executable, "-m", "mxfp8_plugin.cli.main", "quantize", path, converted]
    subprocess.run(convert, check=True)
    with serve(tmp_path / "online", path, "--quantization", "mxfp8", *flags, env=env) as server:
        assert f"quantized at load; compute {compute}" in server.summary
        assert f"quantized {layers} layers" in server.summary
        online = server.logprobs(prompts[0])
        assert "Paris" in server.chat("What is the capital of France?")
        replies = server.generate(prompts, top=50)
        if name == SMOLLM:
            check_eval(tmp_path, server)
        server.ask("/update_weights_from_disk", model_path=str(converted))
        assert server.logprobs(prompts[0]) == online

    kl, _ = drift.measure(path, replies, compute)
    assert kl.served < 0.04  # MXFP8 costs these models about 0.026
    assert kl.served == pytest.approx(kl.plain_torch, rel=0.3)
    return converted, prompts[0], online


def test_smollm_with_no_backend_flags(tmp_path):
    compute = "folded" if ON_GPU else "exact"
    converted, prompt, online = check(tmp_path, SMOLLM, [], {}, compute, "120 dense")
    with serve(tmp_path / "serialized", converted) as server:
        assert "checkpoint dialect mxfp8" in server.summary
        assert "quantized 120 dense layers" in server.summary
        assert "quantized as it loaded" not in server.log
        assert server.logprobs(prompt) == online


@slow_on_cpu
def test_smollm_launched_from_python_takes_a_pushed_update(tmp_path):
    path, flags = download(SMOLLM), ["--quantization", "mxfp8", *ATTENTION]
    policy = AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16)
    for layer in policy.model.layers:
        layer.mlp.down_proj.weight.data.mul_(0.9)
    policy.save_pretrained(stepped := tmp_path / "stepped")
    prompts = AutoTokenizer.from_pretrained(path)(PASSAGES).input_ids
    with serve(tmp_path, path, *flags, env={"MXFP8_COMPUTE": "folded"}, way="python") as server:
        assert "Paris" in server.chat("What is the capital of France?")
        with (trainer := Trainer(server, ranks=1)).session():
            sent = dict(quantize_weights(policy.named_parameters(), config=policy.config))
            assert (reply := trainer.bucket(sent)).ok, reply.text
        assert trainer.ended.ok
        assert not server.post("/weights_checker", action=f"compare:{path}").ok
        server.ask("/weights_checker", action=f"compare:{stepped}")
        kl, _ = drift.measure(stepped, server.generate(prompts, top=50), "folded")
    assert kl.served == pytest.approx(kl.plain_torch, rel=0.3)


@slow_on_cpu
def test_granite_moe_on_two_ranks(tmp_path):
    flags = ["--fp8-gemm-backend", "triton", "--moe-runner-backend", "cutlass"]
    flags += ["--tp", "1" if ON_GPU else "2"]
    check(tmp_path, GRANITE, flags, {"MXFP8_COMPUTE": "folded"}, "folded", "48 dense and 24 MoE")
    shutil.rmtree(tmp_path / "converted")
