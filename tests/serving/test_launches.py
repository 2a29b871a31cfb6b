"""Every way of starting SGLang reaches the plugin, and resolves and refuses flags alike."""

import json
import re

import psutil
import pytest

from support import drift
from support.launchers import PROMPT
from support.models import seeded_checkpoint
from support.server import WAYS, launch, refusal, serve
from support.tokenizer import add_tokenizer

MXFP8 = ["--quantization", "mxfp8"]
FOLDED = {"MXFP8_COMPUTE": "folded"}
# On a busy machine uvicorn would kill a tokenizer worker that is still importing.
PATIENT = {**FOLDED, "SGLANG_UVICORN_WORKER_HEALTHCHECK_TIMEOUT": "300"}
slow = pytest.mark.slow


@pytest.fixture(scope="module", params=["dense", "moe"])
def seeded(request, tmp_path_factory):
    add_tokenizer(folder := seeded_checkpoint(tmp_path_factory.mktemp("model"), request.param))
    return folder


def check_served(path, section, info):
    """SGLang's own mxfp8 has no such section, and bf16 would be ten times nearer to float32."""
    assert section["compute"] == "folded" and section["quantizers"] == "fused"
    kl, _ = drift.measure(path, [{**info, "prompt": PROMPT}], "folded")
    assert kl.served == pytest.approx(kl.plain_torch, rel=0.3)


@slow  # in CI, test_trainers.py has a launch from Python, and most other files `launch_server`
@pytest.mark.parametrize(
    ("way", "flags"),
    [
        ("launch_server", ["--tokenizer-worker-num", "2"]),
        ("serve", []),
        ("python", []),
        ("ray", []),
    ],
    ids=["tokenizer-workers", "serve", "python", "ray"],
)
def test_a_server_serves(seeded, tmp_path, way, flags):
    with serve(tmp_path, seeded, *MXFP8, *flags, env=PATIENT, way=way) as server:
        (info,) = server.generate([PROMPT], top=512)
        check_served(seeded, server.get("/server_info").json()["mxfp8"], info)
        sockets = (s for p in psutil.Process().children(True) for s in p.net_connections("tcp"))
        hosts = {s.laddr.ip for s in sockets if s.status == psutil.CONN_LISTEN}
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}


@slow
def test_the_engine_serves(seeded, tmp_path):
    with launch(tmp_path, seeded, *MXFP8, env=FOLDED, way="engine") as (process, server):
        assert process.wait(900) == 0, server.log
    check_served(seeded, *json.loads((tmp_path / "engine.json").read_text()))


@slow
def test_the_benchmark_of_one_batch_runs_the_plugin(seeded, tmp_path):
    flags = [*MXFP8, "--correctness-test", "--output-len", "2"]
    with launch(tmp_path, seeded, *flags, env=FOLDED, way="one_batch") as (process, server):
        assert process.wait(900) == 0, server.log
    assert re.search("mxfp8: version .* compute folded", server.log)
    assert "prefill logits (final)" in server.log


@pytest.mark.parametrize(
    "way", [pytest.param(way, marks=[slow] * (way != "python")) for way in WAYS]
)
def test_a_flag_that_cannot_be_honoured_is_refused(tmp_path, way):
    add_tokenizer(folder := seeded_checkpoint(tmp_path / "model", "moe"))
    log = refusal(tmp_path, folder, *MXFP8, "--load-format", "presharded", way=way)
    assert "--load-format presharded is not supported with mxfp8" in log
