"""`mxfp8 eval table`, with the real converter and a stand-in for SGLang."""

import json
import os
import re
import shutil
from contextlib import contextmanager

import pytest

from mxfp8_evals.accuracy import provenance, recipes, table
from mxfp8_evals.common import servers
from mxfp8_plugin.checkpoint.manifest import read_manifest
from mxfp8_plugin.cli.main import main
from support.tokenizer import add_tokenizer


class Fake:
    """Doubles numbers. In MXFP8 it gets the first two wrong, and on dummy weights all of them."""

    def __init__(self, world, model, flags):
        self.world, self.flags, self.calls = world, flags, []
        self.stored = {m.module for m in read_manifest(model).matrices if m.quantized}
        self.is_mxfp8, self.is_dummy = bool(self.stored) or "mxfp8" in flags, "dummy" in flags
        self.log = world.folder / "log"
        self.log.write_text("[now] mxfp8: 0.1" if self.is_mxfp8 and world.has_plugin else "")

    def post(self, route, **body):
        if route == "/update_weights_from_disk":
            self.is_dummy = not self.world.updates_work
        texts = [self.world.tokenizer.decode(ids) for ids in body.get("input_ids", [])]
        if body.get("sampling_params", {}).get("max_new_tokens") != 4:  # a GPU's warm-up
            self.calls.append(texts or route)
        return json.dumps([self.reply(text) for text in texts]).encode(), 2.0

    def reply(self, prompt):
        n = int(re.findall(r"Twice (\d+)", prompt)[-1])
        wrong = self.is_dummy or (self.is_mxfp8 and n < 2)
        ending = "abort" if self.stored and n == self.world.aborted else "stop"
        info = {"finish_reason": {"type": ending}, "completion_tokens": 5}
        return {"text": f"#### {2 * n + wrong}", "meta_info": info}


class World:
    has_plugin, updates_work, aborted = True, True, None

    def __init__(self, folder, capsys):
        self.folder, self.capsys, self.servers = folder, capsys, []
        self.tokenizer = add_tokenizer(folder / "model")

    @contextmanager
    def running(self, model, flags):
        self.servers.append(Fake(self, model, flags))
        yield self.servers[-1]

    def run(self, *flags, status=0):
        self.servers.clear()
        assert main(["eval", "table", "--save", "out", "--recipe", "r", *flags, "--json"]) == status
        return json.loads(self.capsys.readouterr().out)


@pytest.fixture
def world(tmp_path, model, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("torch.set_num_threads", lambda _: None)  # the converter's is for good
    shutil.copytree(model, "model")
    for split, numbers in (("train", [900]), ("test", range(10))):
        rows = [{"question": f"Twice {n}?", "answer": f"#### {2 * n}"} for n in numbers]
        (tmp_path / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    recipe = 'model = "model"\r\ndata = "."\r\nnum-shots = 1\r\nbatch = 4\r\n'
    recipe += 'server-flags = "--tp 2"\r\nbaseline-flags = "--a"\r\nmxfp8-flags = "--b"\r\n'
    (tmp_path / "r").write_text(recipe, encoding="utf-8-sig")
    own = World(tmp_path, capsys)
    monkeypatch.setattr(servers, "running", own.running)
    return own


def test_four_servers_give_one_table(world):
    result = world.run()
    baseline, *quantized = result["rows"]
    assert [row["accuracy"] for row in result["rows"]] == [1, 0.8, 0.8, 0.8]
    assert baseline["output_tokens_per_second"] == 10 * 5 / (3 * 2.0)
    for row in quantized:
        assert row["against_baseline"]["only_first_right"] == ["Twice 0?", "Twice 1?"]
        assert row["against_baseline"]["p_value"] == 0.5
        assert row["against_online"]["identical_texts"] == 10
    assert [(bool(s.stored), " ".join(s.flags).partition("--tp 2 ")[2]) for s in world.servers] == [
        (False, "--a"),
        (False, "--b --quantization mxfp8"),
        (True, "--b"),
        (True, "--b --load-format dummy"),
    ]
    assert re.search(r"reloaded +80.0% .* 8.3 +2 +0 +10\n.*within", table.render(result))
    assert not list((world.folder / "out").glob("checkpoint*"))
    assert main(["eval", "compare", "out/baseline.jsonl", "out/online.jsonl"]) == 0


def test_every_server_gets_the_same_batches_after_the_same_cache(world):
    world.run()
    calls = world.servers[0].calls
    examples = "2025[user]Question: Twice 900?\nAnswer:[assistant]#### 1800[user]Question: Twice "
    first = [f"{examples}{n}?\nAnswer:[assistant]" for n in range(4)]
    assert calls[:3] == ["/flush_cache?timeout=60", [examples], first]
    assert [len(batch) for batch in calls[2::3]] == [4, 4, 2]
    assert [s.calls for s in world.servers[1:]] == [
        calls,
        calls,
        ["/update_weights_from_disk", *calls],
    ]


def test_a_reload_that_does_nothing_is_a_fault(world):
    world.updates_work = False
    assert world.run(status=1)["faults"] == ["8 reloaded answers differ from online's"]


def test_a_server_without_the_plugin_is_not_scored(world):
    world.has_plugin = False
    assert "the plugin is not serving" in world.run(status=1)["error"]


def test_a_run_resumes_by_whole_batches(world):
    world.aborted = 9
    assert "the converted server failed" in world.run(status=1)["error"]
    saved = world.folder / "out" / "converted.jsonl"
    saved.write_text(saved.read_text()[:-9])  # killed while it saved the second batch
    world.aborted = None
    assert world.run()["rows"][2]["accuracy"] == 0.8
    assert len(world.servers) == 2
    assert [len(batch) for batch in world.servers[0].calls[2::3]] == [4, 2]
    assert world.run()["rows"][3]["accuracy"] == 0.8 and not world.servers


def test_other_settings_or_weights_do_not_resume(world, monkeypatch):
    world.run()
    assert "batch 4, not 5" in world.run("--batch", "5", status=1)["error"]
    monkeypatch.setenv("MXFP8_COMPUTE", "folded")
    assert "online.jsonl was run with compute" in world.run(status=1)["error"]
    (world.folder / "model" / "model.safetensors").touch()
    assert "weight_files" in world.run(status=1)["error"]


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_another_checkpoint_with_the_same_names_and_times_does_not_resume(world, name):
    world.run()
    path = world.folder / "model" / name
    before, content = path.stat(), path.read_bytes()
    path.write_bytes(content + b" " if name == "config.json" else content[:-1] + b"\1")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "another server's answers: the checkpoint was" in world.run(status=1)["error"]


def test_another_release_does_not_resume(world, monkeypatch):
    world.run()
    monkeypatch.setattr(provenance, "_version", lambda _: "99")
    assert "version was" in world.run(status=1)["error"]


def test_weights_that_change_between_servers_are_not_scored(world, monkeypatch):
    def running(model, flags):
        if world.servers:
            (world.folder / "model" / "model.safetensors").touch()
        return world.running(model, flags)

    monkeypatch.setattr(servers, "running", running)
    assert "model.safetensors changed during the run" in world.run(status=1)["error"]
    assert 'question":' not in (world.folder / "out" / "online.jsonl").read_text()


def test_a_folder_that_names_no_server_resumes_until_the_checkpoint_changes(world):
    world.run()
    for path in (world.folder / "out").glob("*.jsonl"):
        head, _, answers = path.read_text().partition("\n")
        head = json.loads(head)
        del head["settings"]["server"]  # which leaves what commit 00122ac saved
        path.write_text(f"{json.dumps(head)}\n{answers}")
    assert world.run()["rows"][3]["accuracy"] == 0.8 and not world.servers
    later = path.stat().st_mtime + 1
    os.utime(world.folder / "model" / "config.json", (later, later))
    assert "config.json has changed since" in world.run(status=1)["error"]


def test_flags_can_change_for_a_server_that_answered_nothing(world):
    world.has_plugin = False
    world.run(status=1)
    world.has_plugin = True
    world.run("--mxfp8-flags=--c")
    assert ["--c" in server.flags for server in world.servers] == [True] * 3


def test_the_converter_ignores_what_the_server_does(world, monkeypatch):
    monkeypatch.setenv("MXFP8_IGNORE", "layers.0")
    world.run()
    assert {name.split(".")[2] for name in world.servers[2].stored} == {"1"}


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("\nmodel = ", "line 2"),
        ("shots = 3", "shots is no key"),
        ("shots = false", "shots is no key"),
        ("batch = 0", "no positive whole number"),
        ("batch = false", "--batch"),
        ("model = [1]", "model must be"),
        ('server-flags = "--host 0.0.0.0"', "--host is set by this command"),
        ('server-flags = "--hos=0.0.0.0"', "--hos=0.0.0.0 is set by this command"),
        ('server-flags = "--api-key=secret"', "--api-key cannot be used"),
    ],
)
def test_a_bad_recipe_is_named(world, recipe, message):
    (world.folder / "r").write_text(recipe + "\n")
    error = world.run(status=1)["error"]
    assert error.startswith("r: ") and message in error and not world.servers


@pytest.mark.parametrize("name", recipes.names())
def test_each_shipped_recipe_is_read(world, name):
    flags = "--model", "model", "--data", ".", "--num-shots", "1", "--num-questions", "3"
    assert world.run("--recipe", name, *flags)["questions"] == 3
    assert all(("--tp" in server.flags) == name.endswith("tp2") for server in world.servers)
