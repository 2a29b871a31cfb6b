"""Published models through the real server."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from support import drift
from support.models import GRANITE, SMOLLM, download
from support.server import serve
from support.targets import ON_GPU

PASSAGES = Path(__file__).with_name("passages.txt").read_text().splitlines()


def check(tmp_path, name, flags, env, compute, layers):
    """Serve the model as published, then converted and with no --quantization flag."""
    path, converted = download(name), tmp_path / "converted"
    prompts = AutoTokenizer.from_pretrained(path)(PASSAGES).input_ids
    with serve(tmp_path / "online", path, "--quantization", "mxfp8", *flags, env=env) as server:
        assert f"quantized at load; compute {compute}" in server.summary
        assert f"quantized {layers} layers" in server.summary
        online = server.logprobs(prompts[0])
        assert "Paris" in server.chat("What is the capital of France?")
        replies = server.generate(prompts, top=50)

    subprocess.run(
        [sys.executable, "-m", "mxfp8_evals.cli", "quantize", path, converted], check=True
    )
    with serve(tmp_path / "serialized", converted, *flags, env=env) as server:
        assert "checkpoint dialect mxfp8" in server.summary
        assert f"quantized {layers} layers" in server.summary
        assert "quantized as it loaded" not in server.log
        assert server.logprobs(prompts[0]) == online
    shutil.rmtree(converted)

    kl, _ = drift.measure(path, replies, compute)
    assert kl.served < 0.04  # MXFP8 costs these models about 0.026
    assert kl.served == pytest.approx(kl.plain_torch, rel=0.3)


def test_smollm_with_no_backend_flags(tmp_path):
    check(tmp_path, SMOLLM, [], {}, "folded" if ON_GPU else "exact", "120 dense")


def test_granite_moe_on_two_ranks(tmp_path):
    flags = ["--fp8-gemm-backend", "triton", "--moe-runner-backend", "cutlass"]
    flags += ["--tp", "1" if ON_GPU else "2"]
    check(tmp_path, GRANITE, flags, {"MXFP8_COMPUTE": "folded"}, "folded", "48 dense and 24 MoE")
