"""Published models through the real server."""

from pathlib import Path

import pytest
from transformers import AutoTokenizer

from support import drift
from support.models import GRANITE, SMOLLM, download
from support.server import serve
from support.targets import ON_GPU

PASSAGES = Path(__file__).with_name("passages.txt").read_text().splitlines()


def prompt_drift(server, path, compute):
    prompts = AutoTokenizer.from_pretrained(path)(PASSAGES).input_ids
    return drift.measure(path, server.generate(prompts, top=50), compute)[0]


def test_smollm_with_no_backend_flags(tmp_path):
    path, compute = download(SMOLLM), "folded" if ON_GPU else "exact"
    with serve(tmp_path, path, "--quantization", "mxfp8") as server:
        assert f"compute {compute}" in server.summary
        assert "quantized 120 dense layers" in server.summary
        assert "Paris" in server.chat("What is the capital of France?")
        kl = prompt_drift(server, path, compute)
    assert kl.served < 0.04  # MXFP8 costs this model about 0.026
    assert kl.served == pytest.approx(kl.plain_torch, rel=0.3)


def test_granite_moe_on_two_ranks(tmp_path):
    path = download(GRANITE)
    flags = ["--quantization", "mxfp8", "--fp8-gemm-backend", "triton"]
    flags += ["--moe-runner-backend", "cutlass", "--tp", "1" if ON_GPU else "2"]
    with serve(tmp_path, path, *flags, env={"MXFP8_COMPUTE": "folded"}) as server:
        assert "quantized 48 dense and 24 MoE layers" in server.summary
        assert "Paris" in server.chat("What is the capital of France?")
        kl = prompt_drift(server, path, "folded")
    assert kl.served < 0.04
    assert kl.served == pytest.approx(kl.plain_torch, rel=0.3)
