"""Every route for weights through the real server, with CUDA graphs if there is a GPU."""

import json
import os
import random
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
import requests
import torch

from mxfp8_plugin.trainer import quantize_weights
from support import dialects, loaders
from support.models import seeded_checkpoint
from support.pushing import Trainer
from support.server import serve
from support.targets import MEMORY_SAVER, ON_GPU, launches
from support.updates import DAMAGE, MATRIX_DAMAGE, random_update, save, spoil, tensors_of

PROMPTS = torch.randint(2, 512, (24, 40), generator=torch.Generator().manual_seed(0)).tolist()
DETERMINISTIC = "--enable-deterministic-inference"
SAVER = " ".join(MEMORY_SAVER)
if ON_GPU:
    LAUNCHES = {
        "dense": ("dense", SAVER),
        "moe": ("moe", SAVER),
        "dense-invariant": ("dense", DETERMINISTIC),
        "moe-invariant": ("moe", DETERMINISTIC),
    }
else:
    LAUNCHES = {
        "dense-tp2": ("dense", "--tp 2"),
        "moe-ep2": ("moe", f"--tp 2 --ep 2 {DETERMINISTIC}"),
    }
O_PROJ = "model.layers.1.self_attn.o_proj.weight"


def answer(server):
    """The prompt's logprobs and some decode steps', from an empty cache."""
    server.ask_text("/flush_cache?timeout=30")
    return server.logprobs(PROMPTS[0])


@pytest.fixture(scope="module", params=launches(LAUNCHES, slow="dense-tp2"))
def started(request, tmp_path_factory):
    """A server that started from A, in a folder that is gone, and a fresh one's answer for B."""
    (kind, flags), folder = LAUNCHES[request.param], tmp_path_factory.mktemp("updates")
    a, b = (seeded_checkpoint(folder / name, kind, seed) for seed, name in enumerate("ab"))
    start = shutil.copytree(a, folder / "start")
    flags = ["--quantization", "mxfp8", "--skip-tokenizer-init", *flags.split()]
    flags += ["--custom-weight-loader", *loaders.NAMES]
    path = [str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"MXFP8_COMPUTE": "folded", "PYTHONPATH": os.pathsep.join(path)}
    with serve(folder / "fresh", b, *flags, env=env) as fresh:
        answer_b = answer(fresh)
    with serve(folder, start, *flags, env=env) as server, pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        shutil.rmtree(start)
        trainer = Trainer(server, ranks=2 if "--tp" in flags else 1)
        yield SimpleNamespace(
            **{"server": server, "trainer": trainer, "folder": folder, "flags": flags},
            **{"a": a, "b": b, "answer_a": answer(server), "answer_b": answer_b},
        )
        trainer.leave()


@pytest.fixture
def s(started):
    """The server with A's weights."""
    assert started.answer_a != started.answer_b
    load(started, started.a)
    return started


def load(s, folder, **options):
    return s.server.ask("/update_weights_from_disk", model_path=str(folder), **options)


def compare(s, folder):
    return s.server.post("/weights_checker", action=f"compare:{folder}")


def check_refused(reply, cause):
    assert reply.status_code == 400, reply.text
    assert re.search(cause, reply.json()["message"]), reply.text


def check_serves(s, which):
    assert answer(s.server) == getattr(s, f"answer_{which}")
    assert (reply := compare(s, getattr(s, which))).ok, reply.text


def test_a_b_a_with_requests_in_flight_equals_fresh_starts(s):
    """One request at a time, so that each meets the batch that the fresh servers did."""
    seen, stop = [], threading.Event()

    def keep_asking():
        while not stop.is_set():
            (info,) = s.server.generate([PROMPTS[0]], 4)
            seen.append([entry[0] for entry in info["input_token_logprobs"][1:]])

    def wait_for_more():
        count = len(seen)
        while len(seen) < count + 2 and not asking.done():
            stop.wait(0.01)

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        try:
            for folder in (s.b, s.a):
                wait_for_more()
                load(s, folder)
            wait_for_more()
        finally:
            stop.set()
        asking.result()
    fresh = {"a": s.answer_a[:-4], "b": s.answer_b[:-4]}
    order = "".join(next((k for k, v in fresh.items() if v == got), "?") for got in seen)
    assert re.fullmatch("a+b+a+", order)
    check_serves(s, "a")


def test_aborting_requests_for_an_update(s):
    body = {"input_ids": PROMPTS[1], "stream": True}
    body["sampling_params"] = {"max_new_tokens": 4000, "ignore_eos": True, "temperature": 0}
    with requests.post(s.server.url + "/generate", json=body, stream=True, timeout=600) as reply:
        lines = reply.iter_lines()
        next(lines)
        load(s, s.b, abort_all_requests=True, flush_cache=False)
        assert any(b"abort" in line.lower() for line in lines)
    check_serves(s, "b")


@pytest.mark.parametrize("route", ["tensors", "bucket", "broadcast", "broadcast_bucket"])
@pytest.mark.parametrize("quantized", [False, True], ids=["bf16", "mxfp8"])
def test_pushed_weights_equal_a_fresh_start(s, route, quantized):
    tensors = tensors_of(s.b)
    items = list(quantize_weights(tensors) if quantized else tensors.items())
    with s.trainer.session():
        for part in (items[::2], items[1::2]):  # weights and their scales part ways
            assert (reply := getattr(s.trainer, route)(dict(part))).ok, reply.text
    assert s.trainer.ended.ok
    check_serves(s, "b")


@pytest.mark.parametrize("name", ["mxfp8", "fp8", "modelopt-side-file", "quark"])
def test_a_checkpoint_in_a_dialect_equals_a_fresh_start(s, tmp_path, name):
    dialects.write(s.b, tmp_path, dialects.EXAMPLES[name])
    dialects.shard(tmp_path)
    load(s, tmp_path)
    check_serves(s, "b")


def _truncate(folder):
    os.truncate(folder / "model.safetensors", (folder / "model.safetensors").stat().st_size - 9)


def _without_a_scale(folder):
    dialects.edit_tensors(folder, lambda t: t.update({O_PROJ: t[O_PROJ].to(torch.float8_e4m3fn)}))


def _damage(name, kind):
    def change(tensors):
        tensors.update({**DAMAGE, **MATRIX_DAMAGE}[kind](name, tensors.pop(name)))

    return lambda folder: dialects.edit_tensors(folder, change), re.escape(name)


def _config(**changes):
    return lambda folder: dialects.edit_json(folder / "config.json", lambda c: c.update(changes))


BAD_FOLDERS = {
    "missing": (shutil.rmtree, "no such folder"),
    "empty": (lambda folder: (folder / "model.safetensors").unlink(), "no .safetensors file"),
    "truncated": (_truncate, "model.safetensors is truncated"),
    "unfinished": (
        lambda f: (f / "model.safetensors").rename(f / "model-00001-of-00002.safetensors"),
        "1 of 2 files",
    ),
    "no-scale": (_without_a_scale, f"{O_PROJ} is FP8, but its scales are missing"),
    "model-type": (_config(model_type="llama"), "model_type is 'llama'"),
    "rope": (_config(rope_parameters={"rope_theta": 5.0}), "rope_theta is 5.0"),
    "last-ranks-nan": _damage(O_PROJ, "nan"),
    "nan-element": _damage(O_PROJ, "nan-element"),
    "narrow": _damage(O_PROJ, "narrow"),
    "inf-in-the-last-norm": _damage("model.norm.weight", "inf"),
    "long-embedding": _damage("model.embed_tokens.weight", "long"),
    "renamed": _damage("model.norm.weight", "renamed"),
}


@pytest.mark.parametrize("failure", BAD_FOLDERS)
def test_a_bad_folder_changes_nothing(s, tmp_path, failure):
    damage, cause = BAD_FOLDERS[failure]
    damage(shutil.copytree(s.b, tmp_path / "bad"))
    reply = s.server.post("/update_weights_from_disk", model_path=str(tmp_path / "bad"))
    check_refused(reply, f"{cause}.*No weight was changed")
    check_serves(s, "a")
    assert requests.get(s.server.url + "/model_info", timeout=60).json()["model_path"] == str(s.a)


def test_a_weight_whose_scale_never_came_is_an_error_at_the_end(s):
    weight, _ = quantize_weights({O_PROJ: tensors_of(s.b)[O_PROJ]})
    with s.trainer.session():
        assert s.trainer.bucket(dict([weight])).ok
        load(s, s.a)  # does not make the server forget
    check_refused(s.trainer.ended, f"{O_PROJ} came without its scales")
    check_serves(s, "a")


def version(s):
    return requests.get(s.server.url + "/model_info", timeout=60).json()["weight_version"]


def is_mixed(s):
    """Whether requests are turned away. The server must be up either way."""
    reply = s.server.post("/generate", input_ids=PROMPTS[1], sampling_params={"max_new_tokens": 1})
    assert reply.ok or (reply.status_code == 503 and "mixture of two" in reply.text), reply.text
    return not reply.ok


def buckets(tensors, count=4):
    return [dict(list(tensors.items())[start::count]) for start in range(count)]


def with_nan(bucket):
    name = next(name for name in bucket if name.endswith("_proj.weight"))
    return name, {**bucket, **DAMAGE["nan"](name, bucket[name])}


def test_a_session_with_a_refused_bucket_serves_nothing_until_it_is_whole(s):
    *good, last = buckets(tensors_of(s.b))
    (name, bad), before = with_nan(last), version(s)
    with s.trainer.session():
        for bucket in good:
            assert s.trainer.tensors(bucket, weight_version="next").ok
        assert version(s) == before
        check_refused(s.trainer.tensors(bad, weight_version="next"), f"{name}.* holds NaN")
        assert is_mixed(s)  # at once, since the trainer may never end the session
    check_refused(s.trainer.ended, f"{name}.* holds NaN.*have not come since.*mixture")
    assert is_mixed(s) and version(s) == before
    assert requests.get(s.server.url + "/health_generate", timeout=60).ok

    with s.trainer.session():
        assert s.trainer.tensors({name: last[name]}, weight_version="part").ok
    check_refused(s.trainer.ended, "have not come since")
    assert is_mixed(s) and version(s) == before
    with s.trainer.session():
        assert s.trainer.tensors(dict(quantize_weights(last)), weight_version="mended").ok
    assert s.trainer.ended.ok and version(s) == "mended"
    check_serves(s, "b")
    assert s.server.generate(PROMPTS[:1])[0]["weight_version"] == "mended"


def test_a_session_that_wrote_nothing_leaves_the_old_weights_serving(s):
    (name, bad), before = with_nan(tensors_of(s.b)), version(s)
    with s.trainer.session():
        check_refused(s.trainer.tensors(bad, weight_version="never"), name)
        s.server.ask("/update_weight_version", new_version="never")
    check_refused(s.trainer.ended, f"{name}.*No weight was changed")
    assert version(s) == before
    check_serves(s, "a")


def test_a_bucket_sent_again_in_its_session_mends_it(s):
    first, *others = buckets(tensors_of(s.b))
    with s.trainer.session():
        assert not s.trainer.tensors({f"module.{n}": t for n, t in first.items()}).ok
        assert not s.trainer.tensors(with_nan(others[0])[1]).ok
        for bucket in (first, *others):
            assert s.trainer.tensors(bucket).ok
    assert s.trainer.ended.json()["message"] == "Success."
    check_serves(s, "b")


def test_a_call_that_cannot_be_read_is_made_up_for_by_the_whole_model_only(s):
    junk = {"serialized_named_tensors": ["AAAA"] * s.trainer.ranks}
    with s.trainer.session():
        assert s.trainer.tensors(buckets(tensors_of(s.b))[0]).ok
        assert not s.server.post("/update_weights_from_tensor", **junk).ok
    check_refused(s.trainer.ended, "The whole model has not come since")
    assert is_mixed(s)
    with s.trainer.session():
        for bucket in buckets(tensors_of(s.b)):
            assert s.trainer.tensors(bucket).ok
    assert s.trainer.ended.ok
    check_serves(s, "b")


@pytest.mark.parametrize("mode", ["retract", "in_place"])
def test_paused_requests_do_not_go_on_with_a_mixture(s, mode):
    good, bad = buckets(tensors_of(s.b), 2)
    body = {"input_ids": PROMPTS[1], "stream": True}
    body["sampling_params"] = {"max_new_tokens": 4000, "ignore_eos": True, "temperature": 0}
    with requests.post(s.server.url + "/generate", json=body, stream=True, timeout=600) as reply:
        lines = reply.iter_lines()
        next(lines)
        s.server.ask("/pause_generation", mode=mode)
        with s.trainer.session():
            assert s.trainer.tensors(good, flush_cache=False).ok
            assert not s.trainer.tensors(with_nan(bad)[1]).ok
        s.server.ask("/continue_generation")
        assert any(b"mixture of two" in line for line in lines)
    s.server.ask_text("/flush_cache?timeout=30")  # the reply can precede the request's last step
    load(s, s.b)
    check_serves(s, "b")


def test_a_folder_with_a_config_must_be_whole_and_one_without_says_what_it_kept(s, tmp_path):
    tensors = {name: t for name, t in tensors_of(s.b).items() if ".layers.1." not in name}
    reply = s.server.post("/update_weights_from_disk", model_path=str(save(tmp_path, tensors, s.b)))
    check_refused(reply, r"lacks model\.layers\.1\..*No weight was changed")
    check_serves(s, "a")
    (tmp_path / "config.json").unlink()
    share = 1 - sum(t.numel() for t in tensors.values()) / sum(
        t.numel() for t in tensors_of(s.b).values()
    )
    kept = re.search(
        r"([\d.]+)% of the weights kept .* model.layers.1.", load(s, tmp_path)["message"]
    )
    assert float(kept[1]) == pytest.approx(100 * share, abs=0.2)
    assert "kept" not in load(s, s.b)["message"]


def test_random_updates_and_sessions_leave_what_a_whole_reload_would(s, tmp_path):
    """`live` is what has been written, and `owed` what was refused in a session and not resent."""
    rng, live, owed, mixed = random.Random(0), tensors_of(s.a), set(), False
    pushes, seen = ["tensors", "bucket", "broadcast", "broadcast_bucket"], set()

    def send(route, folder, again=()):
        (sent, values), cause = random_update(rng, live), None
        if again:
            sent = values = {name: live[name].flip(0) for name in again}
        elif rng.random() < 0.35:
            sent, cause = spoil(rng, sent, live)
        if route == "disk":
            reply = s.server.post("/update_weights_from_disk", model_path=str(save(folder, sent)))
        else:
            reply = getattr(s.trainer, route)(sent)
        if cause:
            check_refused(reply, cause)
            names = (name.removeprefix("module.layers.0.") for name in sent)
            owed.update(re.sub(r"\.weight.+", ".weight", n) for n in names if route != "disk")
        else:
            live.update(values)
            owed.difference_update(values)
            assert reply.ok == (route != "disk" or not owed), reply.text
        return not cause

    for step in range(20):
        before, folder = version(s), tmp_path / str(step)
        if rng.random() < 0.25:
            send("disk", folder)
            mixed = mixed and bool(owed)
        else:
            with s.trainer.session():
                written = [send(rng.choice(pushes), folder) for _ in range(rng.randint(1, 3))]
                if owed and rng.random() < 0.5:
                    written.append(send(rng.choice(pushes), folder, again=sorted(owed)))
                s.server.ask("/update_weight_version", new_version=f"step {step}")
            assert s.trainer.ended.ok == (not owed), s.trainer.ended.text
            assert version(s) == (before if owed else f"step {step}")
            mixed = bool(owed) and (mixed or any(written))
            seen.add((bool(owed), mixed, all(written)))
        if not mixed:
            owed.clear()
        assert is_mixed(s) == mixed
        reply = compare(s, save(tmp_path / "live", live))
        assert reply.ok, (step, reply.text)
    assert {(False, False, True), (False, False, False), (True, True, False)} <= seen
    with s.trainer.session():
        send("tensors", None, again=sorted({*owed, O_PROJ}))
    before = answer(s.server)
    load(s, s.b)
    load(s, save(tmp_path / "live", live))
    assert answer(s.server) == before != s.answer_a


def test_comparing_finds_one_changed_or_absent_weight(s, tmp_path):
    for name in (O_PROJ, "lm_head.weight"):
        tensors = tensors_of(s.a)
        tensors[name][-1, -1] += 1
        check_refused(compare(s, save(tmp_path, tensors)), f"differ from .* in {name}$")
        del tensors[name]
        check_refused(compare(s, save(tmp_path, tensors)), f"lacks {name}$")
    check_refused(compare(s, tmp_path / "nowhere"), "no such folder")
    check_serves(s, "a")


def test_paths_round_the_loaders_work_or_are_refused(s):
    b, norm = tensors_of(s.b), "model.norm.weight"
    shard = b[O_PROJ].chunk(s.trainer.ranks, 1)[0]
    doubled = {norm: 2 * b[norm]}
    with s.trainer.session():
        check_refused(s.trainer.tensors({**doubled, O_PROJ: shard}, "direct"), "is quantized")
        check_refused(s.trainer.tensors({norm: b[norm] / 0}, "direct"), "NaN or Inf")
        check_refused(s.trainer.tensors({O_PROJ: shard}, "support.loaders.raw"), "is quantized")
        check_refused(s.trainer.tensors(doubled, "nonsense"), "nonsense")
        check_refused(s.server.post("/update_weights_from_ipc", zmq_handles={}), "")
        reply = s.server.post(
            "/update_weights_from_tensor", serialized_named_tensors=["AAAA"] * s.trainer.ranks
        )
        check_refused(reply, "No weight was changed")
        check_serves(s, "a")
        assert s.trainer.tensors(doubled, "direct").ok
        check_refused(compare(s, s.a), f"in {norm}$")
        assert s.trainer.tensors(dict(quantize_weights(b)), "support.loaders.polite").ok
    check_serves(s, "b")
    reply = s.server.post("/update_weights_from_disk", model_path=str(s.a), load_format="gguf")
    check_refused(reply, "load_format 'gguf'")


def test_release_resume_and_update_equal_a_fresh_start(s):
    if not SAVER or DETERMINISTIC in s.flags:  # nothing is really freed, so play the part
        s.server.ask_text("/release_memory_occupation")
        s.server.ask("/begin_weight_update")
        assert s.trainer.tensors({}, "support.loaders.poison").ok
        s.server.ask_text("/resume_memory_occupation")
        s.server.ask("/end_weight_update")
    else:
        s.server.ask_text("/release_memory_occupation")
        check_refused(s.server.post("/update_weights_from_disk", model_path=str(s.b)), "released")
        s.server.ask_text("/resume_memory_occupation")
    check_refused(compare(s, s.a), "differ")
    load(s, s.b)
    check_serves(s, "b")


def test_a_hundred_reloads_move_nothing_and_leave_memory_flat(s):
    def probe():
        with s.trainer.session():
            assert s.trainer.tensors({}, "support.loaders.probe").ok
        return [json.loads(path.read_text()) for path in sorted(s.folder.glob("probe-*.json"))]

    load(s, s.b)
    before, log = probe(), s.server.log
    for _ in range(50):
        load(s, s.a)
        load(s, s.b)
    after = probe()
    assert len(after) == s.trainer.ranks
    for old, new in zip(before, after, strict=True):
        assert (new["addresses"], new["gpu"]) == (old["addresses"], old["gpu"])
        assert new["files"] <= old["files"] + 2
        assert new["host"] - old["host"] < 32 << 20  # a tenth of a checkpoint a time would be more
    check_serves(s, "b")
    assert "Capture" not in s.server.log.removeprefix(log)
    if ON_GPU:
        s.server.generate(PROMPTS[:2], 90)
        assert "cuda graph: True" in s.server.log.removeprefix(log)


def test_logprobs_do_not_depend_on_the_batch(s):
    if DETERMINISTIC not in s.flags:
        pytest.skip("only with deterministic inference")
    prompts = [prompt[: 5 + i] for i, prompt in enumerate(PROMPTS)]
    if ON_GPU:
        prompts += [prompt * 20 for prompt in PROMPTS]

    def last_of(batch, **sampling):
        s.server.ask_text("/flush_cache?timeout=30")
        info = s.server.generate([*batch, PROMPTS[0]], 8, **sampling)[-1]
        return info["input_token_logprobs"], info["output_token_logprobs"]

    for sampling in ({}, {"temperature": 1.0, "sampling_seed": 7}):
        alone = last_of([], **sampling)
        for size in (1, 6, len(prompts)):
            assert last_of(prompts[-size:], **sampling) == alone


def test_prefill_gives_the_logprobs_of_decode(s):
    if DETERMINISTIC not in s.flags or not ON_GPU:
        pytest.skip("only with deterministic inference, whose attention is exact only on a GPU")
    decoded = [r["output_token_logprobs"] for r in s.server.generate(PROMPTS, 48)]
    s.server.ask_text("/flush_cache?timeout=30")
    whole = [p + [entry[1] for entry in d] for p, d in zip(PROMPTS, decoded, strict=True)]
    for reply, entries in zip(s.server.generate(whole), decoded, strict=True):
        assert [e[0] for e in reply["input_token_logprobs"][-48:]] == [e[0] for e in entries]
