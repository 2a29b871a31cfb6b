"""Two ranks of the real server on the CPU, where a stand-in fuses the all-reduce with the norm."""

from pathlib import Path

import pytest

from support import zoo
from support.fork import ahead_on_path
from support.replies import Replies
from support.server import serve
from support.targets import ON_GPU

pytestmark = [pytest.mark.slow, pytest.mark.skipif(ON_GPU, reason="it would take two GPUs")]

FLAGS = "--quantization mxfp8 --skip-tokenizer-init --dtype float32 --tp 2"
FLAGS += " --flashinfer-allreduce-fusion-backend auto"


def test_our_fusions_work_around_flashinfers_all_reduce(tmp_path):
    model = zoo.build("glm4_moe")
    path = zoo.save(model, "glm4_moe", tmp_path / "model")
    (tmp_path / "sitecustomize.py").write_text("import support.all_reduce")
    env = {"MXFP8_COMPUTE": "weight-only", "TORCHDYNAMO_DISABLE": "1"}
    env |= ahead_on_path(tmp_path, Path(__file__).parents[1])
    with serve(tmp_path, path, *FLAGS.split(), env=env) as server:
        replies, info = Replies.of(server), server.get("/server_info").json()["mxfp8"]
    assert replies.error(zoo.rounded(model)) < zoo.TOLERANCE
    for norm in ("after attention", "after the MLP"):
        assert f"fused the norm {norm}" in server.log and f"declined the norm {norm}" in server.log
    words = "fused, except any norms that SGLang fuses with an all-reduce and their routers"
    assert info["quantizers"] == words and f"quantizers {words}" in server.log
    assert set(info["fusions"]) == {"attention_norm", "rope", "mlp_norm", "swiglu", "router"}
