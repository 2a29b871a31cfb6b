"""`mxfp8 quantize` loses nothing, mixes nothing, and accounts for every file."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from mxfp8_plugin.checkpoint.writer import Writer
from mxfp8_plugin.cli import interruption
from support.dialects import edit_tensors
from support.updates import save, tensors_of

Q_PROJ = "model.layers.0.self_attn.q_proj"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def after_each_piece(monkeypatch, then):
    write = Writer._write_piece
    monkeypatch.setattr(Writer, "_write_piece", lambda *arguments: (write(*arguments), then()))


def test_nothing_is_replaced_unasked(mxfp8, source, tmp_path):
    out, other = tmp_path / "out", tmp_path / "other"
    other.mkdir()
    (other / "thesis.tex").write_text("the only copy")
    before = mxfp8("quantize", source, out, "--experts-only")["quantized"]
    for arguments, message in [
        ((source, out), "pass --overwrite"),
        ((source, other, "--overwrite"), "is no checkpoint"),
        ((source, source, "--overwrite"), "overlap"),
        ((source, tmp_path, "--overwrite"), "overlap"),
        ((tmp_path / "nowhere", tmp_path / "again"), "no such folder"),
    ]:
        assert message in mxfp8("quantize", *arguments, status=1)["error"]
    mxfp8("quantize", source, out, "--overwrite")
    assert sum(layer["quantized"] for layer in mxfp8("inspect", out)["layers"]) > before

    edit_tensors(source, lambda tensors: tensors[f"{Q_PROJ}.weight"][5].fill_(torch.nan))
    error = mxfp8("quantize", source, out, "--overwrite", status=1)["error"]
    assert f"model.safetensors: {Q_PROJ}.weight holds NaN" in error
    assert mxfp8("inspect", out)["faults"] == []
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "out", "source"]


@pytest.mark.parametrize("how", ["weights", "one file", "a folder", "by way of", "its own path"])
def test_nothing_that_the_source_links_to_is_deleted(mxfp8, model, source, tmp_path, how):
    out, weights = shutil.copytree(model, tmp_path / "out"), source / "model.safetensors"
    if how == "weights":
        weights.unlink()
        weights.symlink_to("../out/model.safetensors")
    elif how == "one file":
        (source / "original.bin").symlink_to(out / "config.json")
    elif how == "a folder":
        (source / "base").symlink_to(out)
    elif how == "by way of":
        (out / "link").symlink_to(weights.rename(tmp_path / "blob"))
        weights.symlink_to(out / "link")
    else:
        (out / "link").symlink_to(source)
        source = out / "link"
    names = sorted(os.listdir(out))
    assert (
        "would destroy the source"
        in mxfp8("quantize", source, out, "--overwrite", status=1)["error"]
    )
    assert sorted(os.listdir(out)) == names and tensors_of(source).keys() == tensors_of(out).keys()


def test_the_old_copy_goes_only_once_the_new_one_is_on_the_disk(
    mxfp8, source, tmp_path, monkeypatch
):
    """A power cut keeps what was synced, so the order of these calls is what matters."""
    out, events = tmp_path / "out", []
    mxfp8("quantize", source, out, "--experts-only")

    def record(owner, name, describe):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a: (events.append(describe(*a)), real(*a))[1])

    record(os, "fsync", lambda fd: f"sync {Path(os.readlink(f'/proc/self/fd/{fd}')).name}")
    record(Path, "rename", lambda old, new: f"rename {old.name}")
    record(shutil, "rmtree", lambda path: f"delete {path.name[:8]}")
    mxfp8("quantize", source, out, "--overwrite")
    first_rename = events.index("rename out")
    assert set(events[:first_rename]) == {f"sync {name}" for name in (*os.listdir(out), "new")}
    assert events[first_rename:][1:4] == ["rename new", f"sync {tmp_path.name}", "delete out.old-"]


@pytest.mark.parametrize("how", ["renamed over", "written in place", "config", "cut short"])
def test_a_source_that_changes_is_never_mixed(mxfp8, source, tmp_path, monkeypatch, how):
    doubled = {name: 2 * tensor for name, tensor in tensors_of(source).items()}
    next_step, weights = save(tmp_path / "next", doubled), source / "model.safetensors"
    changes = [
        {
            "renamed over": lambda: (next_step / weights.name).replace(weights),
            "written in place": lambda: shutil.copy2(next_step / weights.name, weights),
            "config": lambda: (source / "config.json").write_text("{}"),
            "cut short": lambda: os.truncate(weights, 100),
        }[how]
    ]
    monkeypatch.setattr("mxfp8_plugin.checkpoint.writer._MAX_THREADS", 1)
    after_each_piece(monkeypatch, lambda: changes and changes.pop()())
    assert "changed while" in mxfp8("quantize", source, tmp_path / "out", status=1)["error"]
    assert sorted(os.listdir(tmp_path)) == ["next", "source"]


@pytest.mark.parametrize("name", ["HUP", "INT", "QUIT", "TERM", "USR1", "ALRM", "XCPU", "RTMIN"])
def test_any_terminating_signal_leaves_the_old_copy_alone(model, tmp_path, monkeypatch, name):
    from mxfp8_plugin.cli.main import main

    out, number = shutil.copytree(model, tmp_path / "out"), getattr(signal, f"SIG{name}")
    before = signal.signal(number, signal.SIG_DFL)

    def send():
        assert signal.getsignal(number) != signal.SIG_DFL  # which would end the tests
        os.kill(os.getpid(), number)  # after every piece, as an impatient user would

    after_each_piece(monkeypatch, send)
    try:
        assert main(["quantize", str(model), str(out), "--overwrite", "--device", "cpu"]) == 130
    finally:
        signal.signal(number, before)
    assert os.listdir(tmp_path) == ["out"] and contents(out) == contents(model)


def test_a_thread_that_is_interrupted_as_it_starts_writes_nothing(model, tmp_path, monkeypatch):
    from mxfp8_plugin.cli.main import main

    start, started, pieces = threading.Thread.start, [], []

    def interrupted_start(thread):
        start(thread)
        if thread.name.startswith("ThreadPoolExecutor"):
            started.append(thread)
            thread.join(0.3)  # time enough for it to begin
            raise KeyboardInterrupt

    monkeypatch.setattr(threading.Thread, "start", interrupted_start)
    after_each_piece(monkeypatch, lambda: pieces.append(1))
    assert main(["quantize", str(model), str(tmp_path / "out"), "--device", "cpu"]) == 130
    started[0].join(10)
    assert not started[0].is_alive() and pieces == [] and os.listdir(tmp_path) == []


def test_a_signal_waits_for_a_step_that_must_finish_and_nohup_is_honoured():
    before, steps = signal.signal(signal.SIGHUP, signal.SIG_IGN), []
    with pytest.raises(KeyboardInterrupt), interruption.interruptible():
        signal.raise_signal(signal.SIGHUP)
        with interruption.uninterrupted():
            signal.raise_signal(signal.SIGTERM)
            steps.append("finished")
        steps.append("went on")
    assert signal.signal(signal.SIGHUP, before) == signal.SIG_IGN and steps == ["finished"]


_KILLED = """
import os, sys
from mxfp8_plugin.cli.main import main
from mxfp8_plugin.checkpoint.writer import Writer

Writer._write_piece = lambda *_: os.kill(os.getpid(), 9)
main(["quantize", *sys.argv[1:], "--device", "cpu"])
"""


def test_a_killed_run_leaves_nothing_that_looks_complete(model, tmp_path):
    result = subprocess.run([sys.executable, "-c", _KILLED, model, tmp_path / "out"])
    assert result.returncode == -signal.SIGKILL
    assert not (tmp_path / "out").exists() and not list(tmp_path.rglob("config.json"))


def test_every_file_is_converted_copied_or_named(mxfp8, model, source, tmp_path):
    for name in ("checkpoint-500", "best"):
        shutil.copytree(model, source / name)
    shutil.copy(source / "model.safetensors", source / "backup.safetensors")
    (source / "2_Dense").mkdir()
    save_file({"linear.weight": torch.ones(4, 4)}, source / "2_Dense" / "model.safetensors")
    for name in ("README.md", "training_args.bin", ".gitattributes"):
        (source / name).write_text(name)
    (tmp_path / "assets").mkdir()
    (source / "assets").symlink_to(tmp_path / "assets")
    (source / "itself").symlink_to(".")
    (source / "broken").symlink_to("nowhere")
    os.mkfifo(source / "pipe")
    result = mxfp8("quantize", source, tmp_path / "out")
    copied = ["2_Dense/model.safetensors", "README.md", "generation_config.json"]
    assert result["copied"] == copied
    assert set(result["left_out"]) == {
        *("checkpoint-500", "best", "backup.safetensors", "training_args.bin", ".gitattributes"),
        *("assets", "itself", "broken", "pipe"),
    }
    written = [str(p.relative_to(tmp_path / "out")) for p in (tmp_path / "out").rglob("*.*")]
    assert sorted(written) == sorted([*copied, "config.json", "model.safetensors"])
