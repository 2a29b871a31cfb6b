"""`mxfp8 quantize` from quantized checkpoints, `mxfp8 dequantize`, and the model card."""

import json
import math
import shutil

import pytest
import torch
from markdown_it import MarkdownIt
from safetensors.torch import load_file

from mxfp8_kernels import quantize
from mxfp8_plugin.checkpoint import storage, writer
from support import dialects, more_models
from support.dialects import Example, edit_json, edit_tensors
from support.mixed import mixed_checkpoint
from support.numerics import as_bytes
from support.scaled import swizzled
from support.targets import DEVICE

WRITTEN = ["mxfp8", "modelopt", "compressed-tensors"]
Q_PROJ = "model.layers.0.self_attn.q_proj"


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that pieces begin inside blocks of scales."""
    monkeypatch.setitem(writer._PIECE_BYTES, DEVICE.type, 23000)
    monkeypatch.setattr(writer, "_TRANSPOSED_PIECE_BYTES", 5000)


def tensors_in(folder):
    return {n: t for file in folder.glob("*.safetensors") for n, t in load_file(file).items()}


def quantization_of(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def in_blocks(w, block):
    """FP8 with a free float32 scale for each block, where a size of 0 means the whole axis."""
    rows, columns = (size or whole for size, whole in zip(block, w.shape, strict=True))
    tiles = [band.split(columns, 1) for band in w.float().split(rows)]
    scales = torch.tensor([[tile.abs().max() / 448 for tile in band] for band in tiles])
    full = torch.kron(scales, torch.ones(rows, columns))[: w.shape[0], : w.shape[1]]
    data = (w / full).to(torch.float8_e4m3fn)
    return data, scales, data.float() * full


def fp8(block, suffix="weight_scale", shaped=lambda s: s, **others):
    def store(name, w):
        (data, scales, values), module = in_blocks(w, block), name.removesuffix("weight")
        more = {module + key: torch.tensor(value) for key, value in others.items()}
        return {name: data, module + suffix: shaped(scales), **more}, values

    return store


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


def blocks(*size):
    return {"quant_method": "fp8", "weight_block_size": size}


QUARK = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp8_e4m3"}}}
FP8 = {
    "deepseek": (blocks(128, 128), fp8((128, 128), "weight_scale_inv")),
    "ragged-blocks": (blocks(48, 96), fp8((48, 96), "weight_scale_inv")),
    "tensor": ({"quant_method": "fp8"}, fp8((0, 0), shaped=torch.squeeze, input_scale=0.1)),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, fp8((1, 0))),
    "channel": (compressed(strategy="channel"), fp8((1, 0))),
    "block": (compressed(block_structure=[128, 128]), fp8((128, 128))),
    "free-groups-of-32": (compressed(group_size=32), fp8((1, 32))),
    "modelopt": ({"quant_algo": "FP8"}, fp8((0, 0), shaped=torch.squeeze, input_scale=0.1)),
    "modelopt-blocks": (
        {"quant_algo": "FP8_PB_WO"},
        fp8((128, 128), shaped=lambda s: s[:, None, :, None]),
    ),
    "quark": (QUARK, fp8((1, 0), shaped=torch.flatten)),
}


def write_fp8(model, folder, name):
    return dialects.write(model, folder, Example(name, *FP8[name]))


def check_round_trip(mxfp8, source, folder, dialect, want):
    report = mxfp8("quantize", source, folder / "out", "--dialect", dialect)
    assert report["added_error"]["changed"] == 0
    assert mxfp8("inspect", folder / "out")["dialect"] == dialect
    for path in (folder / "out", source):
        assert (
            mxfp8("dequantize", path, folder / "back", "--overwrite")["added_error"]["worst"] == 0
        )
        got = tensors_in(folder / "back")
        assert "quantization" not in (folder / "back" / "config.json").read_text()
        assert min(tensor.itemsize for tensor in got.values()) == 2
        for name, values in want.items():
            assert torch.equal(got[name].float(), values.float()) and got[name].itemsize == 2, name


@pytest.mark.parametrize("dialect", WRITTEN)
@pytest.mark.parametrize("producer", dialects.PRODUCERS)
def test_each_producer_by_each_dialect_gives_what_its_library_decodes(
    mxfp8, tmp_path, producer, dialect
):
    want = load_file(dialects.PRODUCED / f"{producer}.decoded.safetensors")
    check_round_trip(mxfp8, dialects.PRODUCED / producer, tmp_path, dialect, want)


@pytest.mark.parametrize("dialect", WRITTEN)
@pytest.mark.parametrize("name", dialects.EXAMPLES)
def test_each_described_dialect_keeps_its_values(mxfp8, model, tmp_path, name, dialect):
    want = dialects.write(model, tmp_path / "source", dialects.EXAMPLES[name])
    dialects.shard(tmp_path / "source")
    check_round_trip(mxfp8, tmp_path / "source", tmp_path, dialect, want)


@pytest.mark.parametrize("name", FP8)
def test_fp8_is_rounded_once_more_and_that_error_is_reported(mxfp8, model, tmp_path, name):
    values = write_fp8(model, tmp_path / "source", name)
    floor = "quantize", tmp_path / "source", tmp_path / "out", "--rounding", "floor"
    assert "would clip" in mxfp8(*floor, status=1)["error"]
    report = mxfp8("quantize", tmp_path / "source", tmp_path / "out")
    got, change, total = tensors_in(tmp_path / "out"), 0, 0
    for weight, w in values.items():
        q = quantize(w)
        assert torch.equal(as_bytes(got[weight]), as_bytes(q.data)), weight
        assert torch.equal(got[f"{weight}_scale_inv"], q.scales)
        change, total = change + (q.dequantize() - w).square().sum(), total + w.square().sum()
    assert report["added_error"]["overall"] == pytest.approx(math.sqrt(change / total), rel=0.05)
    assert bool(report["dropped"]) == (name in ("tensor", "modelopt"))
    assert got.keys() == {*tensors_in(model), *(f"{weight}_scale_inv" for weight in values)}

    mxfp8("dequantize", tmp_path / "source", tmp_path / "back", "--dtype", "float32")
    torch.testing.assert_close(
        tensors_in(tmp_path / "back"), tensors_in(model) | values, rtol=0, atol=0
    )
    assert json.loads((tmp_path / "back" / "config.json").read_text())["dtype"] == "float32"


@pytest.mark.parametrize("block", [(128, 128), (32, 64), (0, 1), (0, 0)], ids=str)
def test_fp8_stacks_that_are_stored_transposed(mxfp8, tmp_path, block):
    """As Qwen3-VL-MoE is published: [experts, K, N], with the scales' grid likewise."""
    source = more_models.save(
        more_models.build("qwen3_vl_moe"), "qwen3_vl_moe", tmp_path / "source"
    )
    want = {}

    def store(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            stored = zip(*(in_blocks(w, block) for w in tensors[name]), strict=True)
            tensors[name], tensors[f"{name}_scale_inv"], want[name] = map(torch.stack, stored)

    edit_tensors(source, store)
    config = blocks(*block) if min(block) else {"quant_method": "fp8"}
    edit_json(source / "config.json", lambda c: c.update(quantization_config=config))
    mxfp8("quantize", source, tmp_path / "out")
    got = tensors_in(tmp_path / "out")
    assert len(want) == 4
    for name, values in want.items():
        assert torch.equal(as_bytes(got[name]), as_bytes(quantize(values.mT.contiguous()).data))
    mxfp8("dequantize", source, tmp_path / "back", "--dtype", "float32")
    assert all(torch.equal(tensors_in(tmp_path / "back")[name], want[name]) for name in want)


@pytest.mark.parametrize(
    ("weight", "scales", "transposed", "block"),
    [
        ((32, 4096), (32, 1), False, (1, 4096)),
        ((32, 4096), (1, 32), False, (128, 128)),
        ((32, 4096), (32,), False, "fits both"),
        ((4, 96, 256), (4, 256, 1), True, (1, 96)),
        ((4, 256, 256), (4, 1, 256), True, (1, 256)),
        ((4, 256, 256), (4, 256, 1), True, "one scale neither"),
        ((256, 256), (1, 256), False, "one scale neither"),
    ],
    ids=str,
)
def test_scales_whose_shape_could_mean_two_things(weight, scales, transposed, block):
    arguments = weight, torch.float32, scales, (128, 128), transposed
    if isinstance(block, str):
        with pytest.raises(ValueError, match=block):
            storage.fp8_layout(*arguments)
    else:
        assert storage.fp8_layout(*arguments).block == block


def one_by_one(name, folder):
    """The model's stacks as a linear layer for each expert, in FP8 but for the first layer's."""
    source, stacks = more_models.save(more_models.build(name), name, folder), {}

    def split(tensors):
        for stack in [name for name in tensors if name.endswith("_proj")]:
            stacks[stack] = tensors.pop(stack)
            parts = ("gate_proj", "up_proj") if "gate_up" in stack else ("down_proj",)
            for expert, matrix in enumerate(stacks[stack].mT):
                for part, w in zip(parts, matrix.chunk(len(parts)), strict=True):
                    weight = f"{stack.rpartition('.')[0]}.{expert}.{part}.weight"
                    stored = fp8((1, 0))(weight, w)[0]
                    tensors.update({weight: w.clone()} if ".layers.0." in stack else stored)

    edit_tensors(source, split)
    edit_json(source / "config.json", lambda c: c.update(quantization_config=FP8["channel"][0]))
    return stacks


def test_experts_that_a_source_keeps_in_floats_are_stacked_too(mxfp8, tmp_path):
    stacks = one_by_one("llama4", source := tmp_path / "source")
    assert not mxfp8("dequantize", source, tmp_path / "back")["dropped"]
    got = tensors_in(tmp_path / "back")
    for name, stack in stacks.items():
        error = (got[name] - stack).norm() / stack.norm()
        assert error == 0 if ".layers.0." in name else 0 < error < 0.04
    mxfp8("quantize", source, tmp_path / "out", "--dialect", "compressed-tensors")
    got, kept = tensors_in(tmp_path / "out"), tensors_in(source)
    assert all(torch.equal(got[name], kept[name]) for name in kept if ".layers.0." in name)


def test_experts_that_nothing_would_load_are_refused(mxfp8, tmp_path):
    one_by_one("gpt_oss", tmp_path / "source")
    error = mxfp8("dequantize", tmp_path / "source", tmp_path / "out", status=1)["error"]
    assert "loads only stacks" in error


@pytest.mark.parametrize("experts", ["MXFP4", "INT4"])
def test_four_bit_experts_are_widened(mxfp8, model, tmp_path, experts):
    want = tensors_in(mixed_checkpoint(model, tmp_path / "source", experts))
    mxfp8("dequantize", tmp_path / "source", tmp_path / "back", "--dtype", "float32")
    got = {name: tensor.float() for name, tensor in tensors_in(tmp_path / "back").items()}
    torch.testing.assert_close(got, want, rtol=0, atol=0)
    changed = mxfp8("quantize", tmp_path / "source", tmp_path / "out")["added_error"]["changed"]
    assert changed == (48 if experts == "INT4" else 0)
    name = "model.layers.1.mlp.experts.2.down_proj.weight"
    assert torch.equal(
        as_bytes(tensors_in(tmp_path / "out")[name]), as_bytes(quantize(want[name]).data)
    )


def test_swizzled_scales_of_several_bands(mxfp8, model, tmp_path):
    def store(name, w):
        q, module = quantize(w), name.removesuffix("weight")
        scales = swizzled(q.scales[None]).view(-(-len(w) // 128) * 32, -1)
        return {f"{module}_weight_qdata": q.data, f"{module}_weight_scale": scales}, q.dequantize()

    config = quantization_of(dialects.PRODUCED / "torchao")
    want = dialects.write(model, tmp_path / "source", Example("torchao", config, store))
    check_round_trip(mxfp8, tmp_path / "source", tmp_path, "mxfp8", want)


def test_layers_in_floats_stay_so_and_kept_ones_are_dequantized(mxfp8, model, tmp_path):
    values = dialects.write(model, tmp_path / "source", dialects.EXAMPLES["quark"], r"attn\.._proj")
    report = mxfp8("quantize", tmp_path / "source", tmp_path / "out", "--keep-first", "1")
    got, experts = tensors_in(tmp_path / "out"), "model.layers.1.mlp.experts.0.up_proj.weight"
    assert report["quantized"] == 4 and report["kept"]["stored unquantized"] == 48
    assert torch.equal(got[experts], tensors_in(model)[experts])
    assert torch.equal(got[f"{Q_PROJ}.weight"], values[f"{Q_PROJ}.weight"].bfloat16())


def test_what_the_source_declares_is_carried_over_or_noted(mxfp8, model, tmp_path):
    def run(source, dialect):
        flags = "--dialect", dialect, "--overwrite"
        return " ".join(mxfp8("quantize", source, tmp_path / "out", *flags)["notes"])

    assert "MXFP8_COMPUTE=weight-only" in run(dialects.PRODUCED / "mlx", "mxfp8")
    assert not run(dialects.PRODUCED / "mlx", "compressed-tensors")
    assert mxfp8("inspect", tmp_path / "out")["weight_only"]

    source, scale = tmp_path / "source", "model.layers.0.self_attn.k_proj.k_scale"
    write_fp8(model, source, "modelopt")
    edit_tensors(source, lambda tensors: tensors.update({scale: torch.tensor(0.5)}))
    edit_json(
        source / "config.json", lambda c: c["quantization_config"].update(kv_cache_quant_algo="FP8")
    )
    assert "--kv-cache-dtype" in run(source, "compressed-tensors")
    for dialect in ("mxfp8", "modelopt"):
        assert not run(source, dialect) and tensors_in(tmp_path / "out")[scale] == 0.5
        assert quantization_of(tmp_path / "out")["kv_cache_quant_algo"] == "FP8"
    assert scale in mxfp8("dequantize", source, tmp_path / "back")["dropped"]


def _set(suffix, change):
    name = f"{Q_PROJ}.{suffix}"
    return lambda folder: edit_tensors(folder, lambda t: t.update({name: change(t.get(name))}))


def _config(**changes):
    return lambda f: edit_json(
        f / "config.json", lambda c: c["quantization_config"].update(changes)
    )


BAD = {
    "nan-scale": (_set("weight_scale", lambda s: s / 0 * 0), f"{Q_PROJ}.weight holds NaN"),
    "nan-element": (_set("weight", lambda w: torch.full_like(w, torch.nan)), "holds NaN"),
    "scales-by-column": (_set("weight_scale", lambda s: s.T), "has shape [1, 512]"),
    "few-scales": (_set("weight_scale", lambda s: s[1:]), "has shape [511, 1]"),
    "e5m2": (_set("weight", lambda w: w.view(torch.float8_e5m2)), "another quantization format"),
    "smoothed": (_set("pre_quant_scale", lambda _: torch.ones(256)), "rescales a layer's input"),
    "rotated": (_config(transform_config={"config_groups": {}}), "quantized as compressed-tensors"),
    "int8": (_config(**compressed(type="int")), "quantized as compressed-tensors"),
}


@pytest.mark.parametrize("command", ["quantize", "dequantize"])
@pytest.mark.parametrize("fault", BAD)
def test_bad_fp8_is_named_and_nothing_is_written(mxfp8, model, tmp_path, fault, command):
    write_fp8(model, tmp_path / "source", "channel")
    damage, message = BAD[fault]
    damage(tmp_path / "source")
    assert message in mxfp8(command, tmp_path / "source", tmp_path / "out", status=1)["error"]
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_dequantize_refuses_floats_overflow_and_its_own_source(mxfp8, model, tmp_path):
    assert "no quantized weight" in mxfp8("dequantize", model, tmp_path / "out", status=1)["error"]
    write_fp8(model, source := tmp_path / "source", "channel")
    assert "overlap" in mxfp8("dequantize", source, source, "--overwrite", status=1)["error"]
    _set("weight_scale", lambda scales: scales * 1e8)(source)
    error = mxfp8("dequantize", source, tmp_path / "out", "--dtype", "float16", status=1)["error"]
    assert f"{Q_PROJ}.weight holds NaN, or a value too large for torch.float16" in error


def test_the_card_gains_one_section_in_which_the_checkpoints_text_is_text(mxfp8, model, tmp_path):
    hostile = "<img src=x>\n```\n<!-- mxfp8: end -->\n# [a](b)"
    source = shutil.copytree(model, tmp_path / "private" / "[it](x) <b>")
    edit_tensors(source, lambda tensors: tensors.update({f"{hostile}.weight": torch.ones(2, 2)}))
    (source / "README.md").write_bytes(card := b"---\r\nlicense: mit\r\n---\r\n# Caf\xc3\xa9\r\n")
    mxfp8("quantize", source, tmp_path / "first", "--keep-first", "1")
    text = (tmp_path / "first" / "README.md").read_bytes()
    assert text.startswith(card) and b"private" not in text
    blocks = MarkdownIt().parse(text.removeprefix(card).decode())
    code = "".join(block.content for block in blocks if block.type == "code_block")
    assert "source: [it](x) <b>\n" in code and hostile.replace("\n", "\\n") in code
    assert "model.layers.0.self_attn.o_proj: --keep-first" in code
    assert "model.layers.*.mlp.gate: router" in code and "--model-path first" in code
    assert not any(b"img" in b.content.encode() for b in blocks if b.type != "code_block")

    mxfp8("dequantize", tmp_path / "first", tmp_path / "second")
    text = (tmp_path / "second" / "README.md").read_text()
    assert text.count("mxfp8: begin") == 1 and "## Dequantized" in text and "img" not in text


@pytest.mark.parametrize(
    ("name", "dialect", "engines"),
    [
        ("qwen3", "compressed-tensors", "1.0.1 vLLM transformers"),
        ("qwen3_moe", "mxfp8", "0.5.23 1.0.1 transformers"),
        ("qwen3_moe", "modelopt", "0.5.23 1.0.1 vLLM"),
        ("qwen3_moe", "compressed-tensors", "vLLM"),
        ("qwen2_5_vl", "modelopt", "vLLM"),
        ("granitemoe", "mxfp8", ""),
    ],
)
def test_the_report_says_what_tests_engines_found(mxfp8, tmp_path, name, dialect, engines):
    source = more_models.save(more_models.build(name), name, tmp_path / "source")
    ours, *others = mxfp8("quantize", source, tmp_path / "out", "--dialect", dialect)["loads_in"]
    assert ours == "SGLang with this plugin"
    assert " ".join(each.removeprefix("SGLang ").split()[0] for each in others) == engines
    config = quantization_of(tmp_path / "out")
    if dialect != "compressed-tensors":
        assert config["ignored_layers"] == config["modules_to_not_convert"]
        assert ("visual" in config["ignored_layers"]) == (name == "qwen2_5_vl")
