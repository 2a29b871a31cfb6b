"""FP8 with a float scale for each square block, as DeepSeek, GLM and Qwen publish it."""

import json
import logging
import re
import shutil
from contextlib import closing

import pytest
import torch
from sglang.srt.layers.linear import QKVParallelLinear, RowParallelLinear
from transformers import AutoModelForCausalLM

from mxfp8_kernels import quantize
from mxfp8_plugin.checkpoint.mapped import MappedCheckpoint
from mxfp8_plugin.checkpoint.quantized_tensor import encode
from mxfp8_plugin.cli.main import main
from mxfp8_plugin.integration.updates.transaction import Refused
from support import dialects, more_models, zoo
from support.dialects import in_blocks
from support.layers import (
    differences,
    finish,
    live,
    load,
    loaded_model,
    on_rank,
    send,
    served_weights,
    update,
)
from support.models import convert
from support.numerics import weights
from support.runner import error, reference_logprobs, running, served_logprobs
from support.updates import tensors_of

PROJECTIONS = r"layers.*(_proj|_mqa|_proj_qkv|_proj_z|wq_b)(\.weight)?$"
DOWN = "model.layers.0.mlp.experts.1.down_proj.weight"


def assert_same(got, want):
    assert [name for name in want if not torch.equal(got[name], want[name])] == []


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("qwen3_moe", 128),
        ("qwen3_moe", 32),
        ("deepseek_v3", 128),
        ("glm5", 128),
        ("qwen3_5_moe", 128),
        ("qwen3_vl_moe", 32),
        ("qwen3_vl_moe-square_first", 32),
        ("qwen3_vl_moe-square_second", 32),
    ],
)
def test_it_is_served_as_its_values_in_float32_would_be(tmp_path, weight_only, caplog, name, size):
    source = more_models.save(more_models.build(name), name, tmp_path / "bf16")
    values = dialects.write(source, path := tmp_path / "fp8", in_blocks(size), PROJECTIONS)
    floats = shutil.copytree(source, tmp_path / "float32")
    dialects.edit_tensors(floats, lambda tensors: tensors.update(values))
    flags = {"quantization": "mxfp8", **more_models.flags(name)}
    with more_models.buildable(), caplog.at_level(logging.INFO):
        want, quantized = load(floats, **flags)
        assert "second time" not in caplog.text
        got, layers = load(path, **flags)
        assert layers == quantized
        assert f"with {len(layers)} layers rounded a second time" in caplog.text
        assert_same(got, want)
        converted, _ = load(convert(path, tmp_path / "mxfp8"), **flags)
        assert_same(converted, {n: t for n, t in got.items() if n.rpartition(".")[0] in layers})
        with loaded_model(source, **flags) as model:
            with closing(MappedCheckpoint(path)) as checkpoint:
                update(model, {}, checkpoint=checkpoint)
            assert_same(served_weights(model)[0], want)


def test_a_push_in_any_order_is_served_and_reported(model, tmp_path, compute):
    values = dialects.write(model, path := tmp_path / "fp8", in_blocks(128))
    want, _ = load(path, quantization="mxfp8")
    with loaded_model(model, quantization="mxfp8") as served:
        assert "differ" in differences(served, path)
        items = reversed(tensors_of(path).items())
        assert {n for item in items for n in update(served, [item]).rounded_twice} == set(values)
        assert_same(served_weights(served)[0], want)
        assert differences(served, path) is None


def test_experts_need_not_be_whole_blocks(tmp_path, weight_only):
    source = zoo.save(zoo.build("qwen3_moe"), "qwen3_moe", tmp_path / "bf16")  # 64 rows each
    values = dialects.write(source, path := tmp_path / "fp8", in_blocks(128))
    dialects.edit_tensors(source, lambda tensors: tensors.update(values))
    want = zoo.rounded(AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32))
    with running(path, quantization="mxfp8", dtype="float32") as runner:
        assert error(served_logprobs(runner), reference_logprobs(want)) < zoo.TOLERANCE


def test_powers_of_two_are_not_called_a_second_rounding(model, tmp_path, caplog):
    dialects.write(model, tmp_path, dialects.EXAMPLES["blocks-128"])
    with caplog.at_level(logging.INFO):
        load(tmp_path, quantization="mxfp8")
    assert "dialect fp8 128x128;" in caplog.text


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_may_cut_through_blocks(model, weight_only, rank):
    def stored(*shape, seed):
        tensors, values = in_blocks(128).store("w.weight", weights(*shape, seed=seed))
        data, scales = tensors.values()
        return encode(data, "a weight", scales, "its scales"), quantize(values).dequantize()

    with on_rank(model, rank, tp_size=2) as config:
        rows = RowParallelLinear(320, 200, bias=False, quant_config=config)
        weight, want = stored(200, 320, seed=0)
        send(rows, "weight", weight)
        finish(rows)
        assert torch.equal(live(rows), want.chunk(2, 1)[rank])
        columns = QKVParallelLinear(160, 32, 10, 2, bias=False, quant_config=config)
        parts = [stored(n, 160, seed=seed) for seed, n in enumerate((320, 64, 64))]
        for shard, (weight, _) in zip("qkv", parts, strict=True):
            send(columns, "weight", weight, shard)
        finish(columns)
        assert torch.equal(live(columns), torch.cat([want.chunk(2)[rank] for _, want in parts]))


@pytest.mark.parametrize(
    ("suffix", "value", "message"),
    [
        ("_scale_inv", torch.nan, "holds nan"),
        ("_scale_inv", torch.inf, "holds inf"),
        ("_scale_inv", -0.3, "holds -0.3"),
        ("_scale_inv", 3e37, "holds 3e+37"),
        ("", torch.nan, "an element is NaN"),
    ],
)
def test_damage_is_refused_by_name_and_changes_nothing(model, tmp_path, suffix, value, message):
    dialects.write(model, tmp_path, in_blocks(128))
    dialects.edit_tensors(tmp_path, lambda tensors: tensors[DOWN + suffix][-1, -1].fill_(value))
    named = f"{re.escape(DOWN + suffix)}.*{re.escape(message)}"
    with pytest.raises(ValueError, match=named):
        load(tmp_path, quantization="mxfp8")
    with loaded_model(model, quantization="mxfp8") as served:
        before, _ = served_weights(served)
        with pytest.raises(Refused, match=named):
            update(served, tensors_of(tmp_path))
        assert_same(served_weights(served)[0], before)


def test_inspect_measures_both_roundings(model, tmp_path, capsys):
    values = dialects.write(model, tmp_path, in_blocks(128))
    assert main(["inspect", str(tmp_path), "--against", str(model), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    (layer,) = (layer for layer in report["layers"] if f"{layer['name']}.weight" == DOWN)
    original = tensors_of(model)[DOWN].float()
    want = (quantize(values[DOWN]).dequantize() - original).norm() / original.norm()
    assert (layer["format"], layer["error"]) == ("block FP8", pytest.approx(float(want), 1e-4))
    assert any("second time" in note for note in report["notes"])
