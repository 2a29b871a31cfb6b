"""Small seeded checkpoints through the real server, with CUDA graphs if there is a GPU."""

import importlib.util
import math
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch

from support import drift
from support.models import seeded_checkpoint
from support.server import serve
from support.targets import ON_GPU, launches, slow_on_cpu

PROMPTS = torch.randint(2, 512, (16, 96), generator=torch.Generator().manual_seed(0)).tolist()
MXFP8 = ["--quantization", "mxfp8", "--skip-tokenizer-init"]
COMPILED = "--enable-torch-compile --torch-compile-max-bs 16 --cuda-graph-bs-decode 16"
BY_MODE = "unfused in this mode"


class Launch(NamedTuple):
    kind: str
    compute: str
    flags: str
    backends: str
    dtype: torch.dtype = torch.bfloat16
    quantizers: str = "fused"


if ON_GPU:
    LAUNCHES = {
        "dense-auto": Launch("dense", "folded", "", "dense auto"),
        "dense-unfused": Launch(
            "dense", "folded", "", "dense auto", quantizers="unfused by MXFP8_FUSE"
        ),
        "dense-triton": Launch("dense", "folded", "--fp8-gemm-backend triton", "dense triton"),
        "dense-compiled": Launch(
            "dense",
            "folded",
            COMPILED,
            "dense auto",
            quantizers="unfused with --enable-torch-compile",
        ),
        "moe-compiled": Launch(
            "moe",
            "folded",
            COMPILED,
            "dense auto, MoE auto",
            quantizers="unfused with --enable-torch-compile",
        ),
        "moe-auto": Launch("moe", "folded", "", "dense auto, MoE auto"),
        "moe-cutlass": Launch(
            "moe",
            "folded",
            "--fp8-gemm-backend triton --moe-runner-backend cutlass",
            "dense triton, MoE cutlass",
        ),
        "moe-fp16": Launch(
            "moe",
            "folded",
            "--moe-runner-backend triton --attention-backend triton",
            "dense auto, MoE triton",
            torch.float16,
        ),
        "moe-marlin": Launch(
            "moe",
            "weight-only",
            "--moe-runner-backend marlin",
            "dense cuda-a16, MoE cuda-a16",
        ),
        "moe-exact": Launch("moe", "exact", "", "dense triton, MoE triton", quantizers=BY_MODE),
    }
    if importlib.util.find_spec("deep_gemm"):
        LAUNCHES["moe-deep_gemm"] = Launch(
            "moe",
            "folded",
            "--fp8-gemm-backend deep_gemm --moe-runner-backend deep_gemm",
            "dense deep_gemm, MoE deep_gemm",
        )
else:
    LAUNCHES = {
        "dense-fp16": Launch("dense", "weight-only", "", "dense reference", torch.float16),
        "moe-ep2": Launch(
            "moe",
            "folded",
            "--tp 2 --ep 2 --moe-runner-backend cutlass",
            "dense reference, MoE reference (in place of cutlass)",
        ),
    }


@pytest.fixture(scope="module", params=launches(LAUNCHES, slow="dense-fp16"))
def served(request, tmp_path_factory):
    launch, folder = LAUNCHES[request.param], tmp_path_factory.mktemp("seeded")
    path = seeded_checkpoint(folder / "a", launch.kind, dtype=launch.dtype)
    env = {
        "MXFP8_COMPUTE": launch.compute,
        "MXFP8_FUSE": "0" if "FUSE" in launch.quantizers else "",
    }
    if COMPILED in launch.flags:
        env["TORCH_LOGS"] = "graph_code"
    with serve(folder, path, *MXFP8, *launch.flags.split(), env=env) as server:
        yield server, path, launch


def test_one_line_says_what_is_served(served):
    server, _, launch = served
    assert f"compute {launch.compute} on" in server.summary
    assert f"backends: {launch.backends};" in server.summary
    assert server.summary.endswith(f"quantizers {launch.quantizers}")
    assert float(server.summary.rpartition("(")[2].split()[0]) <= 0.52


def test_as_near_to_float32_as_plain_torch(served):
    server, path, launch = served
    replies = server.generate(PROMPTS, new_tokens=48, top=512)
    for kl in drift.measure(path, replies, launch.compute, launch.dtype):
        assert kl.served == pytest.approx(kl.plain_torch, rel=0.15)
    if ON_GPU:
        assert "cuda graph: True" in server.log
    assert ("torch.ops.mxfp8.linear" in server.log) == (COMPILED in launch.flags)


def test_a_reload_equals_a_fresh_start(served, tmp_path):
    server, path, launch = served
    other = seeded_checkpoint(tmp_path, launch.kind, seed=1, dtype=launch.dtype)
    fresh = server.logprobs(PROMPTS[0])
    server.ask("/update_weights_from_disk", model_path=str(other))
    kl, _ = drift.measure(other, server.generate(PROMPTS, top=512), launch.compute, launch.dtype)
    server.ask("/update_weights_from_disk", model_path=str(path))
    assert kl.served == pytest.approx(kl.plain_torch, rel=0.15)
    assert server.logprobs(PROMPTS[0]) == fresh


def test_a_converted_checkpoint_gives_the_same_bits(served, tmp_path):
    """As an update everywhere. On a GPU from the start too: real models cover that on the CPU."""
    server, path, launch = served
    converted = tmp_path / "converted"
    dialect = "modelopt" if launch.kind == "dense" else "compressed-tensors"
    convert = [sys.executable, "-m", "mxfp8_plugin.cli.main", "quantize", "--dialect", dialect]
    subprocess.run([*convert, path, converted], check=True)
    server.post("/flush_cache")
    online = server.logprobs(PROMPTS[1])
    server.ask("/update_weights_from_disk", model_path=str(converted))
    assert server.logprobs(PROMPTS[1]) == online
    if ON_GPU and not launch.flags and launch.quantizers == "fused":
        with serve(tmp_path, converted, "--skip-tokenizer-init") as serialized:
            assert f"checkpoint dialect {dialect}" in serialized.summary
            assert serialized.logprobs(PROMPTS[1]) == online


@slow_on_cpu
def test_dummy_weights_serve_until_real_ones_come(tmp_path):
    path = seeded_checkpoint(tmp_path / "model", "moe")
    env = {"MXFP8_COMPUTE": "folded", "MXFP8_IGNORE": "layers.1.self_attn"}
    with serve(tmp_path, path, *MXFP8, "--load-format", "dummy", env=env) as server:
        assert "2 dense and 2 MoE layers; left out 2 ignored" in server.summary
        assert all(map(math.isfinite, server.logprobs(PROMPTS[0])))
        server.ask("/update_weights_from_disk", model_path=str(path), load_format="auto")
        kl, _ = drift.measure(path, server.generate(PROMPTS, top=512), "folded", torch.bfloat16)
    assert kl.served < 1.15 * kl.plain_torch
