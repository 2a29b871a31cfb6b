"""What miles, slime and verl do to a server that they start, and what its operator then sees."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from mxfp8_kernels import quantize
from mxfp8_plugin.version import version
from support import loaders
from support.models import seeded_checkpoint
from support.pushing import Trainer
from support.server import serve
from support.targets import MEMORY_SAVER
from support.updates import DAMAGE, is_projection, tensors_of

PROMPT = list(range(2, 60))
IGNORED = "model.layers.1.self_attn.o_proj"


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    a, b = (seeded_checkpoint(folder / name, "moe", seed) for seed, name in enumerate("ab"))
    flags = ["--quantization", "mxfp8", "--skip-tokenizer-init", "--skip-server-warmup"]
    flags += ["--enable-metrics", *MEMORY_SAVER, "--custom-weight-loader", loaders.AS_JSON]
    path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"MXFP8_COMPUTE": "folded", "MXFP8_IGNORE": IGNORED, "PYTHONPATH": os.pathsep.join(path)}
    with serve(folder, a, *flags, env=env, way="python") as server:
        s = SimpleNamespace(server=server, trainer=Trainer(server, ranks=1), a=a, b=b)
        s.answers = {a: answer(s)}
        server.ask("/update_weights_from_disk", model_path=str(b))
        s.answers[b] = answer(s)
        assert s.answers[a] != s.answers[b]
        yield s


@pytest.fixture
def s(started):
    started.server.ask("/update_weights_from_disk", model_path=str(started.a))
    return started


def answer(s):
    s.server.ask_text("/flush_cache?timeout=30")
    return s.server.logprobs(PROMPT)


def check_serves(s, folder):
    assert answer(s) == s.answers[folder]
    s.server.ask("/weights_checker", action=f"compare:{folder}")


def buckets(tensors, size=7):
    items = list(tensors.items())
    return [dict(items[start : start + size]) for start in range(0, len(items), size)]


def as_miles_quantizes(tensors):
    sent = dict(tensors)
    for name in tensors:
        if is_projection(name) and not name.startswith(IGNORED):
            q = quantize(tensors[name])
            sent |= {name: q.data, f"{name}_scale_inv": q.scales}
    return sent


def push_while_paused(s, tensors, version):
    s.server.ask("/pause_generation", mode="retract")
    s.server.ask_text("/flush_cache")
    s.server.ask("/begin_weight_update", selector="all")
    for bucket in buckets(tensors):
        options = {"flush_cache": False, "weight_version": version}
        assert (reply := s.trainer.tensors(bucket, "flattened_bucket", **options)).ok, reply.text
    s.server.ask("/end_weight_update")
    s.server.ask("/continue_generation")


def colocated(s, update):
    """The trainer has the GPU for a step. The weights' memory comes back first, to be filled."""
    s.server.ask_text("/flush_cache")
    s.server.ask_text("/release_memory_occupation")
    s.server.ask_text("/resume_memory_occupation", tags=["weights"])
    if not MEMORY_SAVER:  # nothing was really freed, so play the part
        with s.trainer.session():
            assert s.trainer.tensors({}, "support.loaders.poison").ok
    update()
    s.server.ask_text("/resume_memory_occupation", tags=["kv_cache", "cuda_graph"])


def test_miles_pushes_mxfp8_buckets(s):
    colocated(s, lambda: push_while_paused(s, as_miles_quantizes(tensors_of(s.b)), "1"))
    check_serves(s, s.b)
    assert s.server.generate([PROMPT])[0]["weight_version"] == "1"


def test_slime_pushes_bf16_buckets(s):
    colocated(s, lambda: push_while_paused(s, tensors_of(s.b), "2"))
    check_serves(s, s.b)


def test_verl_pushes_a_copy_for_each_rank(s):
    def update():
        with s.trainer.session():
            for bucket in buckets(tensors_of(s.b)):
                assert (reply := s.trainer.copy_for_each_rank(bucket)).ok, reply.text
        assert s.trainer.ended.ok

    colocated(s, update)
    check_serves(s, s.b)


def test_a_push_outside_a_session_is_refused_by_sglang_and_changes_nothing(s):
    """That is how slime and verl push, and the manual says so."""
    reply = s.trainer.bucket(tensors_of(s.b))
    assert reply.status_code == 400 and "begin_weight_update" in reply.text
    check_serves(s, s.a)


def test_the_weight_check_of_miles_and_slime_passes_only_for_the_same_weights(s):
    def check(action):
        return s.server.post("/weights_checker", action=action)

    with s.trainer.session():
        assert s.trainer.tensors({}, "support.loaders.let_sglang_compare").ok
    sums = check("checksum").json()
    assert check("snapshot").ok
    for folder in (s.b, s.a):
        assert check("reset_tensors").ok
        push_while_paused(s, as_miles_quantizes(tensors_of(folder)), "3")
        assert (reply := check("compare")).ok == (folder == s.a), reply.text
        assert (check("checksum").json() == sums) == (folder == s.a)
    check_serves(s, s.a)


def test_server_info_says_what_is_served(s):
    section = s.server.get("/server_info").json()["mxfp8"]
    layers = section["layers"]
    assert (section["version"], section["compute"]) == (version(), "folded")
    assert section["fallbacks"] == [] and set(section["backends"]) == {"dense", "MoE"}
    assert section["quantizers"] == "fused" and section["fusions"]["attention_norm"] == 2
    assert layers[IGNORED] == {"format": "bfloat16", "left_out": "ignored"}
    assert "router" in layers["model.layers.0.mlp.gate"]["left_out"]
    assert layers["lm_head"]["left_out"] and layers["model.embed_tokens"]["left_out"]
    quantized = [name.partition("layers.")[2] for name in layers if "left_out" not in layers[name]]
    assert quantized == [
        *("0.self_attn.qkv_proj", "0.self_attn.o_proj", "0.mlp.experts"),
        *("1.self_attn.qkv_proj", "1.mlp.experts"),
    ]
    assert layers["model.layers.0.mlp.experts"]["format"] == "MXFP8"
    sent = as_miles_quantizes(tensors_of(s.a))
    packed = [w for w in sent.values() if w.dtype == torch.float8_e4m3fn]
    assert section["bytes_saved"] == sum(w.numel() - 4 * len(w) for w in packed)  # a float a row


def test_metrics_count_updates_and_their_time(s):
    def samples():
        families = text_string_to_metric_families(s.server.get("/metrics").text)
        return [each for family in families for each in family.samples if "mxfp8" in each.name]

    def counters():
        return {
            (each.name, each.labels["route"], each.labels["result"]): each.value
            for each in samples()
            if "route" in each.labels
        }

    (info,) = [each for each in samples() if each.name == "sglang:mxfp8_info"]
    assert (info.value, info.labels["version"], info.labels["compute"]) == (1, version(), "folded")
    before, good = counters(), buckets(tensors_of(s.a))[0]
    s.server.post("/update_weights_from_disk", model_path=str(s.a / "nowhere"))
    with s.trainer.session():
        for bucket in (DAMAGE["nan"](*next(iter(good.items()))), good, good):
            s.trainer.bucket(bucket)
    added = {key: value - before[key] for key, value in counters().items() if value != before[key]}
    counts = {key[1:]: n for key, n in added.items() if key[0] == "sglang:mxfp8_updates_total"}
    assert counts == {
        ("disk", "refused"): 1,
        ("tensor", "refused"): 1,
        ("tensor", "accepted"): 2,
        ("session", "accepted"): 1,
    }
    assert all(added["sglang:mxfp8_update_seconds_total", *key] > 0 for key in counts)
