"""Checkpoints whose routed experts are MXFP4 or INT4, beside MXFP8."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from transformers import AutoModelForCausalLM

from mxfp8_kernels.core import device
from mxfp8_kernels.core.packed import MXFP4, WeightFormat
from mxfp8_plugin.checkpoint.manifest import read_manifest
from mxfp8_plugin.checkpoint.quantized_tensor import encode
from mxfp8_plugin.cli.main import main
from mxfp8_plugin.integration.updates.transaction import Refused
from support import zoo
from support.layers import differences, finish, live, on_rank, send, update
from support.low_bit import random_weights
from support.mixed import mixed_checkpoint
from support.replies import typical_distance
from support.runner import error, reference_logprobs, running, served_logprobs
from support.updates import tensors_of

FORMATS = pytest.mark.parametrize("experts", ["MXFP4", "INT4"])
DOWN = "model.layers.1.mlp.experts.2.down_proj"


def made(tmp_path, experts, name="qwen3_moe", seed=0, **how):
    """The checkpoint, and what transformers makes of its values."""
    source = zoo.save(zoo.build(name, seed), name, tmp_path / f"source-{seed}", served="float32")
    decoded = mixed_checkpoint(source, tmp_path / f"mixed-{seed}", experts, **how)
    model = AutoModelForCausalLM.from_pretrained(decoded, dtype=torch.float32)
    return tmp_path / f"mixed-{seed}", reference_logprobs(model)


@FORMATS
@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3"])
def test_it_serves_without_a_flag_and_reloads(tmp_path, caplog, experts, name):
    (first, want), (second, later) = (made(tmp_path, experts, name, seed) for seed in (0, 1))
    caplog.set_level("INFO")
    with running(first, dtype="float32") as runner:
        before = served_logprobs(runner)
        assert error(before, want) < zoo.TOLERANCE
        assert "differ" in differences(runner.model, second)
        update(runner.model, tensors_of(second))
        assert error(served_logprobs(runner), later) < zoo.TOLERANCE
        update(runner.model, tensors_of(first))
        assert differences(runner.model, first) is None
        assert torch.equal(served_logprobs(runner), before)
    assert f"{experts} MoE" in caplog.text


@FORMATS
def test_folded_dense_layers_hand_the_experts_plain_activations(tmp_path, monkeypatch, experts):
    path, want = made(tmp_path, experts)
    monkeypatch.setenv("MXFP8_COMPUTE", "folded")
    with running(path, dtype="float32") as runner:
        layer = runner.model.model.layers[0]
        assert layer.self_attn.qkv_proj.quant_method.fused is not None
        assert layer.mlp.experts.quant_method.prequantized is None
        got = served_logprobs(runner)
    assert typical_distance(got, want) < typical_distance(
        reference_logprobs(zoo.build("qwen3_moe")), want
    )


@FORMATS
def test_their_scales_may_come_in_a_later_call(tmp_path, experts):
    (first, _), (second, _) = (made(tmp_path, experts, seed=seed) for seed in (0, 1))
    weights = tensors_of(second)
    scales = {name: weights.pop(name) for name in list(weights) if name.endswith("_scale")}
    packed = f"{DOWN}.weight_packed"
    with running(first, dtype="float32") as runner:
        with pytest.raises(Refused, match="but the model needs"):
            update(runner.model, {packed: weights[packed].repeat(1, 2)})
        update(runner.model, weights)
        update(runner.model, scales)
        assert differences(runner.model, second) is None


def test_ignored_experts_are_decoded(tmp_path, monkeypatch):
    path, want = made(tmp_path, "MXFP4")
    monkeypatch.setenv("MXFP8_IGNORE", "experts")
    with running(path, dtype="float32") as runner:
        assert error(served_logprobs(runner), want) < zoo.TOLERANCE


def test_an_update_in_another_format_is_refused_and_changes_nothing(tmp_path):
    path, _ = made(tmp_path, "INT4")
    fp4, fine, nan = (
        random_weights(*form, 128, 64)[:2]
        for form in [("mxfp4", torch.uint8, 32), *[("int4", torch.bfloat16, g) for g in (32, 64)]]
    )
    nan[1][5] = torch.nan
    names = f"{DOWN}.weight_packed", f"{DOWN}.weight_scale"
    with running(path, dtype="float32") as runner:
        for tensors, message in [
            ({f"{DOWN}.weight": torch.ones(128, 64)}, "is torch.float32, but is served as INT4"),
            (zip(names, fp4, strict=True), "is MXFP4, but is served as INT4"),
            (zip(names, fine, strict=True), "finer scales than its layer"),
            (zip(names, nan, strict=True), "a scale is NaN"),
        ]:
            with pytest.raises(Refused, match=message):
                update(runner.model, {"model.norm.weight": torch.zeros(128), **dict(tensors)})
            assert differences(runner.model, path) is None


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("ep_size", [1, 2])
@pytest.mark.parametrize(
    "weight_format", [MXFP4, WeightFormat(torch.int32, torch.float16, 128)], ids=str
)
def test_each_rank_keeps_its_share_even_of_a_group(
    model, monkeypatch, rank, ep_size, weight_format
):
    form = str(weight_format).lower(), weight_format.scales, weight_format.group
    stacks = {shard: random_weights(*form, 4, 128, 128, seed=i) for i, shard in enumerate("132")}
    with on_rank(model, rank, tp_size=2, ep_size=ep_size) as config:
        monkeypatch.setattr(config.state.coverage, "weight_format", lambda _: weight_format)
        layer = FusedMoE(4, 128, 128, 0, 2, quant_config=config, prefix="mlp.experts")
        for shard, (data, scales, _) in stacks.items():
            key = "w2_weight" if shard == "2" else "w13_weight"
            for e in range(4):
                weight = encode(data[e], "a weight", scales[e], "its scales")
                send(layer, key, weight, key, shard_id=f"w{shard}", expert_id=e)
        finish(layer)
    gate, up, down = (
        stacks[shard][2].chunk(2, 0 if ep_size == 2 else 1 + (shard == "2"))[rank].float()
        for shard in "132"
    )
    assert torch.equal(live(layer, 0), torch.cat([gate, up], 1))
    assert torch.equal(live(layer, 1), down)


def test_a_backend_that_cannot_run_them_is_refused(model, monkeypatch):
    monkeypatch.setattr(device, "describe", lambda _: device.imagine("sm90"))
    with on_rank(model) as config:
        assert config.state.plan("MoE", (4, 64, 64), MXFP4) == ("weight-only", "triton-a16")
    with (
        on_rank(model, moe_runner_backend="cutlass") as config,
        pytest.raises(ValueError, match="backend cutlass cannot run MXFP4 experts"),
    ):
        config.state.plan("MoE", (4, 64, 64), MXFP4)


@FORMATS
def test_inspect_names_the_formats_and_measures_them(tmp_path, capsys, experts):
    path, _ = made(tmp_path, experts)
    capsys.readouterr()
    assert main(["inspect", str(path), "--against", f"{path}-decoded", "--json"]) == 0
    layers = [row for row in json.loads(capsys.readouterr().out)["layers"] if row["quantized"]]
    assert {(".experts." in row["name"], row["format"]) for row in layers} == {
        (True, experts),
        (False, "MXFP8"),
    }
    assert max(row["error"] for row in layers) == 0


def test_faults_in_the_headers(tmp_path):
    path, _ = made(tmp_path, "MXFP4")
    file = path / "model.safetensors"
    good = {name: tensor.clone() for name, tensor in load_file(file).items()}
    nvfp4_scales = torch.ones(128, 4).to(torch.float8_e4m3fn)
    int4 = random_weights("int4", torch.bfloat16, 32, 128, 64)
    for changes, message in [
        ({".weight_scale": nvfp4_scales}, "MXFP4 of [128, 64] needs E8M0 bytes [128, 2]"),
        ({".weight_zero_point": torch.zeros(16, 2).int()}, "zero points or reordered groups"),
        ({".weight_packed": int4[0]}, "INT4 of [128, 64] needs floats"),
        ({".weight_packed": int4[0], ".weight_scale": int4[1]}, "down_proj is INT4 but"),
    ]:
        save_file({**good, **{DOWN + key: tensor for key, tensor in changes.items()}}, file)
        assert message in read_manifest(path).errors[0]
    save_file(good, file)
    config = json.loads((path / "config.json").read_text())
    del config["quantization_config"]["config_groups"]["routed"]
    (path / "config.json").write_text(json.dumps(config))
    assert "the config does not declare that" in read_manifest(path).errors[0]


def test_four_bits_outside_the_routed_experts_are_refused(tmp_path):
    path, _ = made(tmp_path, "MXFP4", routed=r".*\.(experts\.\d+|o_proj)\.")
    assert "o_proj.weight_packed is torch.uint8, which is another" in read_manifest(path).errors[0]
