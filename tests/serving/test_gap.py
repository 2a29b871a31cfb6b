"""`mxfp8 eval gap`, and with it `fake_quantize`, against the real server."""

import pytest

from support import zoo
from support.models import SMOLLM, download
from support.server import serve
from support.targets import ON_GPU
from support.tokenizer import add_tokenizer

in_float32 = pytest.mark.skipif(ON_GPU, reason="only the CPU serves float32")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="the bounds are for the GPU kernels")

FLAGS = ["--quantization", "mxfp8", "--dtype", "float32"]
WEIGHT_ONLY = {"MXFP8_COMPUTE": "weight-only"}


def check(mxfp8, server, path, *flags):
    sizes = "--samples", 4, "--max-tokens", 12
    result = mxfp8("eval", "gap", "--model", path, "--url", server.url, *sizes, *flags)
    scorers = result["scorers"]
    assert result["compute"] == "weight-only" and result["faults"] == []
    assert scorers["prepared"]["largest"] < 1e-4 and scorers["prefill"]["largest"] < 1e-4
    assert scorers["plain"]["mean"] > 3e-3


@in_float32
def test_smollm(tmp_path, mxfp8):
    path, plot = download(SMOLLM), tmp_path / "gap.svg"
    with serve(tmp_path, path, *FLAGS, env=WEIGHT_ONLY) as server:
        check(mxfp8, server, path, "--plot", plot)
    assert "a prepared trainer" in plot.read_text()


@in_float32
@pytest.mark.slow
def test_experts_on_two_ranks_with_layers_left_out(tmp_path, mxfp8):
    model = zoo.build("qwen3_moe", vocab_size=320)
    path = zoo.save(model, "qwen3_moe", tmp_path / "model", served="float32")
    add_tokenizer(path)
    env = WEIGHT_ONLY | {"MXFP8_IGNORE": "layers.0.self_attn.qkv_proj"}
    with serve(tmp_path, path, *FLAGS, "--tp", "2", env=env) as server:
        check(mxfp8, server, path)


def mean_gaps(folder, mxfp8, compute):
    """In bf16, for SmolLM2. Without a compute mode, the server is unquantized."""
    path, flags = download(SMOLLM), ["--attention-backend", "triton"]
    flags += ["--disable-prefill-cuda-graph", *["--quantization", "mxfp8"] * bool(compute)]
    with serve(folder, path, *flags, env={"MXFP8_COMPUTE": compute}) as server:
        result = mxfp8("eval", "gap", "--model", path, "--url", server.url, "--samples", 128)
    return {scorer: figures["mean"] for scorer, figures in result["scorers"].items()}


@needs_gpu
def test_weight_only_is_about_as_near_as_bf16(tmp_path, mxfp8):
    baseline = mean_gaps(tmp_path / "bf16", mxfp8, "")["plain"]
    assert mean_gaps(tmp_path, mxfp8, "weight-only")["prepared"] <= 1.25 * baseline


@needs_gpu
def test_a_weight_only_trainer_is_as_near_to_folded_as_the_server_is_to_itself(tmp_path, mxfp8):
    gaps = mean_gaps(tmp_path, mxfp8, "folded")
    assert gaps["prepared"] < gaps["plain"] and gaps["weights"] <= 1.1 * gaps["prefill"]


@needs_gpu
@pytest.mark.xfail(strict=True, reason="in bf16 the server's own prefill has 0.76 of the plain gap")
def test_a_trainer_in_folded_mode_closes_most_of_the_gap(tmp_path, mxfp8):
    gaps = mean_gaps(tmp_path, mxfp8, "folded")
    assert gaps["prepared"] <= min(0.7 * gaps["plain"], 1.1 * gaps["prefill"])
