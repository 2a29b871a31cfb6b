"""`mxfp8 quantize` and `mxfp8 inspect`."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from mxfp8_kernels import quantize
from mxfp8_plugin.checkpoint import writer
from mxfp8_plugin.cli.main import main
from mxfp8_plugin.trainer import quantize_weights
from support import dialects, more_models
from support.dialects import edit_tensors
from support.numerics import as_bytes, randn, with_large_columns
from support.targets import DEVICE

Q_PROJ = "model.layers.0.self_attn.q_proj"


def tensors_in(folder):
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}


def quantized_modules(folder):
    return {
        n.removesuffix(".weight")
        for n, t in tensors_in(folder).items()
        if t.dtype == torch.float8_e4m3fn
    }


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
    dialects.edit_json(source / "config.json", lambda config: config.pop("architectures"))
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
    assert "model.layers.0.mlp.experts.7.up_proj" in quantized_modules(out)
    for original in (model, source):
        layers = mxfp8("inspect", out, "--against", original)["layers"]
        assert all(0.02 < layer["error"] < 0.03 for layer in layers if layer["quantized"])


@pytest.mark.parametrize("dialect", ["mxfp8", "modelopt"])
def test_transposed_stacks_are_turned_in_pieces(mxfp8, tmp_path, monkeypatch, dialect):
    monkeypatch.setattr("mxfp8_plugin.checkpoint.writer._TRANSPOSED_PIECE_BYTES", 5000)
    monkeypatch.setitem(writer._PIECE_BYTES, DEVICE.type, 4096)
    source = more_models.save(more_models.build("llama4"), "llama4", tmp_path / "source")
    mxfp8("quantize", source, tmp_path / "out", "--dialect", dialect)
    got, name = tensors_in(tmp_path / "out"), "language_model.model.layers.1.feed_forward.experts"
    want = quantize(tensors_in(source)[f"{name}.gate_up_proj"].mT)
    if dialect == "mxfp8":
        data, scales = (got[f"{name}.gate_up_proj{end}"][3, 96:] for end in ("", "_scale_inv"))
    else:
        data, scales = (got[f"{name}.3.up_proj.weight{end}"] for end in ("", "_scale"))
    assert torch.equal(as_bytes(data), as_bytes(want.data[3, 96:]))
    assert torch.equal(scales, want.scales[3, 96:])
    layers = mxfp8("inspect", tmp_path / "out", "--against", source)["layers"]
    assert all(0.02 < layer["error"] < 0.03 for layer in layers if layer["quantized"])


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


def test_inspect_puts_the_worst_layer_first(mxfp8, model, source, tmp_path):
    mxfp8("quantize", model, tmp_path / "out")
    edit_tensors(source, lambda tensors: tensors[f"{Q_PROJ}.weight"].mul_(2))
    report = mxfp8("inspect", tmp_path / "out", "--against", source)
    worst, second = report["layers"][:2]
    assert (worst["name"], worst["error"]) == (Q_PROJ, pytest.approx(0.5, abs=0.01))
    assert second["error"] < 0.03
    assert report["quantized_bytes"] / report["quantized_bytes_in_bf16"] == 33 / 64

    edit_tensors(source, lambda tensors: tensors.pop(f"{Q_PROJ}.weight"))
    (failure,) = mxfp8("inspect", tmp_path / "out", "--against", source, status=1)["faults"]
    assert f"has no {Q_PROJ}.weight" in failure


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


def test_inspect_shows_a_loss_that_the_norm_hides(mxfp8, source, tmp_path):
    assert mxfp8("inspect", source)["folding_loss"] < 1e-5
    large, _ = with_large_columns(512, 256)
    edit_tensors(source, lambda tensors: tensors.update({f"{Q_PROJ}.weight": large}))
    mxfp8("quantize", source, tmp_path / "out")
    for folder in (source, tmp_path / "out"):
        report = mxfp8("inspect", folder)
        assert report["folding_loss"] > 0.1 > 100 * report["folding_error"]["worst_row"]
        assert [note.split()[0] for note in report["notes"] if "exact" in note] == [Q_PROJ]


@pytest.mark.parametrize(
    ("module", "rows", "reason"),
    [
        ("mlp.switch", 8, "router"),
        ("mlp.expert_router.layer", 64, "router"),
        ("linear_attn.in_proj_a", 64, "recurrent gate"),
        ("self_attn.f_b_proj", 64, "recurrent gate"),
        ("self_attn.indexer.weights_proj", 64, "part of a sparse-attention indexer"),
        ("mlp.shared_expert.gate_proj", 8, None),
    ],
)
def test_what_its_makers_keep_in_16_bits(mxfp8, source, tmp_path, module, rows, reason):
    name, weight = f"model.layers.0.{module}", randn(rows, 256).bfloat16()
    edit_tensors(source, lambda tensors: tensors.update({f"{name}.weight": weight}))
    mxfp8("quantize", source, tmp_path / "out")
    layers = mxfp8("inspect", tmp_path / "out")["layers"]
    assert [layer.get("reason") for layer in layers if layer["name"] == name] == [reason]
    assert len(list(quantize_weights({f"{name}.weight": weight}))) == (1 if reason else 2)
