"""`mxfp8 quantize` and `mxfp8 inspect`."""

import json
import re
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from mxfp8_evals.cli import main
from mxfp8_kernels import quantize
from support import dialects
from support.dialects import PRODUCED, edit_tensors
from support.numerics import as_bytes, randn
from support.targets import DEVICE

Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.fixture
def mxfp8(capsys):
    threads = torch.get_num_threads()

    def run(*arguments, status=0):
        assert main([*map(str, arguments), "--device", str(DEVICE), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    yield run
    torch.set_num_threads(threads)


def tensors_in(folder):
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}


def quantized_modules(folder):
    return {
        n.removesuffix(".weight")
        for n, t in tensors_in(folder).items()
        if t.dtype == torch.float8_e4m3fn
    }


@pytest.fixture
def source(model, tmp_path):
    return shutil.copytree(model, tmp_path / "source")


@pytest.mark.parametrize(
    ("dialect", "suffix", "rounding", "dtype"),
    [
        ("mxfp8", "_scale_inv", "rceil", torch.bfloat16),
        ("modelopt", "_scale", "floor", torch.float16),
        ("compressed-tensors", "_scale", "rceil", torch.float32),
    ],
)
def test_writes_the_quantizers_bytes_and_copies_the_rest(
    mxfp8, source, tmp_path, dialect, suffix, rounding, dtype
):
    large = {"model.layers.1.extra_proj.weight": randn(2300, 4128), "model.steps": torch.arange(3)}
    edit_tensors(
        source,
        lambda t: t.update(
            {n: w.to(dtype) if w.is_floating_point() else w for n, w in (t | large).items()}
        ),
    )
    (source / "tokenizer.json").write_text("{}")
    (source / "pytorch_model.bin").write_text("the same weights again")
    out = tmp_path / "out"
    mxfp8("quantize", source, out, "--dialect", dialect, "--rounding", rounding)

    want = {}
    for name, w in tensors_in(source).items():
        q = quantize(w, rounding) if name.endswith("_proj.weight") else None
        want |= {name: w} if q is None else {name: q.data, name + suffix: q.scales}
    got = tensors_in(out)
    assert got.keys() == want.keys()
    for name in want:
        assert (got[name].dtype, got[name].shape) == (want[name].dtype, want[name].shape)
        assert torch.equal(as_bytes(got[name]), as_bytes(want[name])), name
    assert (out / "tokenizer.json").read_text() == "{}"
    assert not (out / "pytorch_model.bin").exists()
    report = mxfp8("inspect", out)
    assert (report["dialect"], report["notes"]) == (dialect, [])


def test_compressed_tensors_loads_our_output(mxfp8, tmp_path):
    from transformers import AutoModelForCausalLM, CompressedTensorsConfig

    mxfp8("quantize", PRODUCED / "bf16", tmp_path / "out", "--dialect", "compressed-tensors")
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", quantization_config=CompressedTensorsConfig(dequantize=True)
    ).state_dict()
    for name, w in tensors_in(PRODUCED / "bf16").items():
        want = quantize(w).dequantize() if "_proj" in name else w.float()
        assert torch.equal(loaded[name].float(), want), name


@pytest.mark.parametrize("dialect", ["mxfp8", "modelopt"])
def test_stacked_experts_and_shards(mxfp8, model, source, tmp_path, dialect):
    dialects.stack_experts(source)
    edit_tensors(source, lambda tensors: tensors.update({"model.logit_scale": torch.tensor(2.0)}))
    dialects.shard(source)
    out = tmp_path / "out"
    mxfp8("quantize", source, out, "--dialect", dialect)
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == tensors_in(out).keys()
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors_in(out).values())
    assert ("model.layers.0.mlp.experts.7.up_proj" in quantized_modules(out)) == (
        dialect != "mxfp8"
    )
    for original in (model, source):
        layers = mxfp8("inspect", out, "--against", original)["layers"]
        assert all(0.02 < layer["error"] < 0.03 for layer in layers if layer["quantized"])


def test_transposed_stacks_are_left_alone(mxfp8, source, tmp_path):
    dialects.stack_experts(source)
    edit_tensors(source, lambda t: t.update({n: w.mT for n, w in t.items() if w.ndim == 3}))
    assert mxfp8("quantize", source, tmp_path / "out")["kept"]["stored transposed"] == 4


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("--keep-first 1", lambda name: "layers.1." in name),
        ("--keep-last 1", lambda name: "layers.0." in name),
        ("--experts-only", lambda name: ".experts." in name),
        (
            "--ignore qkv_proj,lm_head --ignore layers.1.mlp",
            lambda n: "o_proj" in n or "0.mlp.experts" in n,
        ),
    ],
)
def test_options_choose_the_layers(mxfp8, model, tmp_path, flags, wanted):
    mxfp8("quantize", model, tmp_path / "out", *flags.split())
    linear = {n.removesuffix(".weight") for n in tensors_in(model) if n.endswith("_proj.weight")}
    assert quantized_modules(tmp_path / "out") == set(filter(wanted, linear))
    layers = mxfp8("inspect", tmp_path / "out")["layers"]
    reasons = {layer["reason"] for layer in layers if not layer["quantized"]}
    assert reasons == {"embedding", "output head", "router", "left out by the config"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--ignore q_proj", "q_proj is ignored but .*_proj is not"),
        ("--ignore self_atn", "'self_atn' matches no tensor"),
        ("--keep-first 1 --keep-last 1", "nothing .* is left to quantize"),
    ],
)
def test_options_that_cannot_work(mxfp8, model, tmp_path, flags, message):
    assert re.search(
        message, mxfp8("quantize", model, tmp_path / "out", *flags.split(), status=1)["error"]
    )
    assert not list(tmp_path.iterdir())


def test_nothing_is_replaced_unasked(mxfp8, source, tmp_path):
    out, other = tmp_path / "out", tmp_path / "other"
    other.mkdir()
    (other / "thesis.tex").write_text("the only copy")
    mxfp8("quantize", source, out, "--experts-only")
    before = quantized_modules(out)
    for arguments, message in [
        ((source, out), "pass --overwrite"),
        ((source, other, "--overwrite"), "is no checkpoint"),
        ((source, source, "--overwrite"), "overlap"),
        ((source, tmp_path, "--overwrite"), "overlap"),
        ((out, tmp_path / "again"), "quantized already"),
        ((tmp_path / "nowhere", tmp_path / "again"), "no such folder"),
    ]:
        assert message in mxfp8("quantize", *arguments, status=1)["error"]
    mxfp8("quantize", source, out, "--overwrite")
    assert quantized_modules(out) > before

    edit_tensors(source, lambda tensors: tensors[f"{Q_PROJ}.weight"][5].fill_(torch.nan))
    error = mxfp8("quantize", source, out, "--overwrite", status=1)["error"]
    assert f"model.safetensors: {Q_PROJ}.weight holds NaN" in error
    assert mxfp8("inspect", out)["faults"] == []
    assert sorted(path.name for path in tmp_path.iterdir()) == ["other", "out", "source"]


_SIGNALLED = """
import os, sys
from mxfp8_evals.cli import main
from mxfp8_plugin.checkpoint.writer import Writer

write = Writer._write_piece
def write_then_signal(self, *arguments):
    write(self, *arguments)
    os.kill(os.getpid(), int(sys.argv[1]))  # from every thread, as an impatient user would
Writer._write_piece = write_then_signal
sys.exit(main(["quantize", *sys.argv[2:], "--device", "cpu"]))
"""


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_run_leaves_nothing_that_looks_complete(model, tmp_path, stop):
    command = [sys.executable, "-c", _SIGNALLED, str(int(stop)), model, tmp_path / "out"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == (130 if stop == signal.SIGTERM else -stop)
    assert "Traceback" not in result.stderr
    assert not (tmp_path / "out").exists()
    assert not list(tmp_path.rglob("config.json"))
    assert stop == signal.SIGKILL or not list(tmp_path.iterdir())


def test_inspect_puts_the_worst_layer_first(mxfp8, model, source, tmp_path):
    mxfp8("quantize", model, tmp_path / "out")
    edit_tensors(source, lambda tensors: tensors[f"{Q_PROJ}.weight"].mul_(2))
    report = mxfp8("inspect", tmp_path / "out", "--against", source)
    worst, second = report["layers"][:2]
    assert (worst["name"], worst["error"]) == (Q_PROJ, pytest.approx(0.5, abs=0.01))
    assert second["error"] < 0.03
    assert report["quantized_bytes"] / report["quantized_bytes_in_bf16"] == 33 / 64

    edit_tensors(source, lambda tensors: tensors.pop(f"{Q_PROJ}.weight"))
    (fault,) = mxfp8("inspect", tmp_path / "out", "--against", source, status=1)["faults"]
    assert f"has no {Q_PROJ}.weight" in fault


def test_inspect_reports_what_folding_would_lose_and_prints_names_as_text(mxfp8, tmp_path, capsys):
    w = torch.ones(2, 64)
    w[0, 32:] = 2.0**-20  # too far under the row's largest to survive
    q, name = quantize(w), "layers.0.\x1b[2J.weight"
    save_file({name: q.data, f"{name}_scale": q.scales}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "mxfp8"}}')
    loss = mxfp8("inspect", tmp_path)["folding_error"]
    assert loss == pytest.approx({"worst_row": 2.0**-20, "overall": 2.0**-20 / 3**0.5})
    assert main(["inspect", str(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert "Dialect: mxfp8" in text
    assert r"layers.0.\x1b[2J" in text
