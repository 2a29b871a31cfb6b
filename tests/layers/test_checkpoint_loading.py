"""Checkpoints through SGLang's own config, model classes and loader."""

import codecs
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from mxfp8_kernels import quantize
from mxfp8_plugin.integration import compat
from support import dialects
from support.dialects import EXAMPLES, PRODUCED, PRODUCERS, edit_json, edit_tensors
from support.layers import load, loaded_model, resolved_arguments, served_weights

ATTENTION = {f"model.layers.{i}.self_attn.{p}" for i in (0, 1) for p in ("qkv_proj", "o_proj")}
EXPERTS = {f"model.layers.{i}.mlp.experts" for i in (0, 1)}
Q_PROJ = "model.layers.0.self_attn.q_proj"


def load_unquantized(source, values, folder):
    """What SGLang alone makes of the source with these weights in place of its own."""
    shutil.copytree(source, folder)
    edit_tensors(
        folder, lambda tensors: tensors.update({n: v.bfloat16() for n, v in values.items()})
    )
    return load(folder)[0]


def assert_same(got, want):
    assert {name for name in got if not name.endswith("_scale")} == set(want)
    for name in want:
        assert torch.equal(got[name], want[name]), name


@pytest.mark.parametrize("name", EXAMPLES)
def test_every_dialect_serves_its_stored_values(model, tmp_path, name):
    example, path = EXAMPLES[name], tmp_path / "stored"
    values = dialects.write(model, path, example)
    dialects.shard(path)
    got, quantized = load(path, quantization="mxfp8" if example.needs_flag else None)
    assert quantized == ATTENTION | EXPERTS
    assert_same(got, load_unquantized(model, values, tmp_path / "plain"))


@pytest.mark.parametrize("name", PRODUCERS)
def test_the_producers_own_checkpoints_serve_what_they_decode(name, tmp_path):
    with loaded_model(PRODUCED / name) as model:
        got, quantized = served_weights(model)
        weight_only = name in ("compressed-tensors-weight-only", "mlx")
        assert (model.mxfp8_state.compute == "weight-only") == weight_only
    assert len(quantized) == 4
    values = load_file(PRODUCED / f"{name}.decoded.safetensors")
    assert_same(got, load_unquantized(PRODUCED / "bf16", values, tmp_path / "plain"))


@pytest.mark.parametrize("name", ["mxfp8", "modelopt-side-file"])
def test_a_hub_id_serves_like_its_folder(model, tmp_path, monkeypatch, name):
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    dialects.write(model, repository / "snapshots" / commit, EXAMPLES[name])
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (got, quantized), (want, _) = load("someone/tiny"), load(repository / "snapshots" / commit)
    assert quantized == ATTENTION | EXPERTS
    assert_same(got, want)


def test_mlx_experts_serve_but_an_affine_router_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"AFFINE is used for model\.layers\.0\.mlp\.gate"):
        load(PRODUCED / "mlx-moe")
    want, mlp = load_file(PRODUCED / "mlx-moe.decoded.safetensors"), "model.layers.0.mlp"

    def decode_router(tensors):
        del tensors[f"{mlp}.gate.scales"], tensors[f"{mlp}.gate.biases"]
        tensors[f"{mlp}.gate.weight"] = want[f"{mlp}.gate.weight"]

    path = shutil.copytree(PRODUCED / "mlx-moe", tmp_path / "stored")
    edit_tensors(path, decode_router)
    edit_json(path / "config.json", lambda c: c["quantization_config"].pop(f"{mlp}.gate"))
    (path / "model.safetensors.index.json").unlink()
    got, _ = load(path)
    gate, up, down = (
        want[f"{mlp}.switch_mlp.{p}_proj.weight"].float() for p in ("gate", "up", "down")
    )
    assert torch.equal(got[f"{mlp}.experts.w13_weight"], torch.cat([gate, up], dim=1))
    assert torch.equal(got[f"{mlp}.experts.w2_weight"], down)


@pytest.mark.parametrize("suffix", ["_scale", "_scale_inv", "_weight_scale"])
def test_stacked_experts(model, tmp_path, suffix):
    values = dialects.write(model, tmp_path / "stored", EXAMPLES["mxfp8"])
    dialects.stack_experts(tmp_path / "stored", suffix)
    got, quantized = load(tmp_path / "stored")
    assert quantized >= EXPERTS
    assert_same(got, load_unquantized(model, values, tmp_path / "plain"))


def test_the_headers_decide_and_not_the_config(model, tmp_path):
    """Attention is bf16 but unlisted. Experts, routers and the embedding are listed but FP8."""
    config = {"quant_method": "mxfp8", "ignored_layers": ["mlp", "embed_tokens"]}
    example = EXAMPLES["mxfp8"]._replace(config=config)
    values = dialects.write(model, tmp_path / "stored", example, only=r"\.mlp\.|embed_tokens")
    got, quantized = load(tmp_path / "stored", quantization="mxfp8")
    assert quantized == EXPERTS
    assert_same(got, load_unquantized(model, values, tmp_path / "plain"))


def test_the_users_ignore_list_decodes_stored_layers(model, tmp_path, monkeypatch):
    values = dialects.write(model, tmp_path / "stored", EXAMPLES["mxfp8"])
    monkeypatch.setenv("MXFP8_IGNORE", "experts")
    got, quantized = load(tmp_path / "stored")
    assert quantized == ATTENTION
    assert_same(got, load_unquantized(model, values, tmp_path / "plain"))


def modelopt(*ignored):
    config = {"quant_method": "modelopt", "quant_algo": "MXFP8", "ignore": ignored}
    return json.dumps({"quantization_config": config})


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_a_config_beside_bf16_tensors_says_what_to_quantize_at_load(model, load_format):
    override = modelopt("*.q_proj", "*.k_proj", "*.v_proj", "model.layers.1.mlp.experts.*")
    got, quantized = load(model, load_format=load_format, json_model_override_args=override)
    assert quantized == {n for n in ATTENTION if "o_proj" in n} | {"model.layers.0.mlp.experts"}
    assert all(0 < got[f"{name}.weight"].abs().mean() < 1 for name in ATTENTION)
    assert 0 < got["model.layers.0.mlp.experts.w13_weight"].abs().amax(-1).min() < 1


@pytest.mark.parametrize(
    ("pattern", "message"), [("*.q_proj", "q_proj"), ("*.experts.0.*", "experts.0")]
)
def test_a_config_that_splits_a_served_layer(model, pattern, message):
    with pytest.raises(ValueError, match=f"{message}.* is left out but .* is not"):
        load(model, json_model_override_args=modelopt(pattern))


@pytest.mark.parametrize("name", ["{0}_proj.{0}_scale", "{0}_scale", "{0}_proj.output_scale"])
def test_kv_cache_scales_arrive(model, tmp_path, name):
    config = {"quant_method": "modelopt", "quant_algo": "MXFP8", "kv_cache_quant_algo": "FP8"}
    dialects.write(model, tmp_path, EXAMPLES["modelopt-side-file"]._replace(config=config))
    scales = {
        f"model.layers.1.self_attn.{name.format(kv)}": torch.tensor(s)
        for kv, s in (("k", 0.25), ("v", 0.75))
    }
    edit_tensors(tmp_path, lambda tensors: tensors.update(scales))
    with loaded_model(tmp_path) as served:
        attention = served.model.layers[1].self_attn.attn
        assert (attention.k_scale_float, attention.v_scale_float) == (0.25, 0.75)
        assert served.quant_config.kv_cache_quant_algo == "FP8"


def test_a_config_as_an_editor_saves_it(model, tmp_path):
    dialects.write(model, tmp_path, EXAMPLES["mxfp8"])
    path = tmp_path / "config.json"
    text = json.dumps(json.loads(path.read_text()), indent=1).replace('"mxfp8"', '"MXFP8"')
    path.write_bytes(codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode())
    assert load(tmp_path)[1] == ATTENTION | EXPERTS


def set_byte(tensor, value):
    tensor.view(torch.uint8)[3, 2] = value


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.pop(f"{Q_PROJ}.weight_scale_inv"), "q_proj.weight is FP8, but its scales are"),
        (
            lambda t: set_byte(t[f"{Q_PROJ}.weight_scale_inv"], 255),
            "q_proj.weight_scale_inv holds NaN",
        ),
        (lambda t: set_byte(t[f"{Q_PROJ}.weight"], 0x7F), "q_proj.weight: an element is NaN"),
        (lambda t: set_byte(t[f"{Q_PROJ}.weight_scale_inv"], 254), "q_proj.weight: .* too large"),
    ],
)
def test_damage_stops_start_up_with_the_file_and_tensor(model, tmp_path, damage, message):
    dialects.write(model, tmp_path, EXAMPLES["mxfp8"])
    edit_tensors(tmp_path, damage)
    with pytest.raises(ValueError, match=f"model.safetensors: .*{message}"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("missing", "message"),
    [
        ("1.mlp.experts.5.down", "1.mlp.experts got no weights, from local expert 5"),
        ("1.mlp.experts", "1.mlp.experts got no weights"),
        ("0.self_attn.k_proj", "0.self_attn.qkv_proj got no weights, from row 512"),
        ("0.self_attn.o_proj", "0.self_attn.o_proj got no weights"),
    ],
)
def test_a_missing_layer_stops_start_up(model, tmp_path, missing, message):
    dialects.write(model, tmp_path, EXAMPLES["mxfp8"])
    edit_tensors(tmp_path, lambda t: [t.pop(name) for name in list(t) if missing in name])
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_an_ignored_expert_that_never_came_stops_start_up(model, tmp_path, monkeypatch):
    dialects.write(model, tmp_path, EXAMPLES["mxfp8"])
    edit_tensors(tmp_path, lambda t: [t.pop(n) for n in list(t) if "1.mlp.experts.5.down" in n])
    monkeypatch.setenv("MXFP8_IGNORE", "experts")
    with pytest.raises(ValueError, match=r"lacks model\.layers\.1\.mlp\.experts\.5\.down_proj"):
        load(tmp_path)


def test_a_malformed_side_file_is_named(model, tmp_path):
    shutil.copytree(model, tmp_path, dirs_exist_ok=True)
    (tmp_path / "hf_quant_config.json").write_text("{")
    with pytest.raises(ValueError, match=r"hf_quant_config\.json is not valid JSON"):
        load(tmp_path)


def claimed_as(model, config, **flags):
    override = json.dumps({"quantization_config": config})
    arguments = resolved_arguments(model, json_model_override_args=override, **flags)
    return compat.get("model_config_of")(arguments).quantization


def test_other_formats_stay_sglangs_unless_the_flag_asks(model, tmp_path):
    assert claimed_as(model, {"quant_method": "modelopt", "quant_algo": "FP8"}) == "modelopt_fp8"
    assert claimed_as(model, {"quant_method": "fp8", "use_mxfp8": False}) == "fp8"
    assert claimed_as(model, EXAMPLES["blocks-128"].config) == "fp8"
    assert claimed_as(model, {**EXAMPLES["blocks-32"].config, "expert_dtype": "fp4"}) == "fp8"
    assert claimed_as(model, EXAMPLES["compressed-tensors"].config, quantization="mxfp8") == "mxfp8"
    packed = {f"{Q_PROJ}.qweight": torch.zeros((8, 8), dtype=torch.int32)}
    edit_tensors(shutil.copytree(model, tmp_path / "awq"), lambda tensors: tensors.update(packed))
    with pytest.raises(ValueError, match="quantized as awq"):
        claimed_as(tmp_path / "awq", {"quant_method": "awq"}, quantization="mxfp8")
    with pytest.raises(ValueError, match="NVFP4 is used for the routed experts"):
        claimed_as(model, {"quant_method": "mxfp8", "moe_quant_algo": "NVFP4"})


@pytest.mark.parametrize("scale_first", [False, True])
def test_pushed_fp8_waits_for_its_scales(model, scale_first):
    name = "model.layers.0.self_attn.o_proj.weight"
    q = quantize(load_file(model / "model.safetensors")[name] * 16)
    halves = [(name, q.data), (f"{name}_scale", q.scales)][:: -1 if scale_first else 1]
    with loaded_model(model, quantization="mxfp8") as served:
        before = served_weights(served)[0][name]
        buffer = halves[0][1].clone()
        served.load_weights([(halves[0][0], buffer)])
        buffer.view(torch.uint8).zero_()  # senders reuse their buffers
        assert torch.equal(served_weights(served)[0][name], before)
        served.load_weights(halves[1:])
        assert torch.equal(served_weights(served)[0][name], 16 * before)

        served.load_weights(halves[:1])
        layer = served.model.layers[0].self_attn.o_proj
        with pytest.raises(ValueError, match=r"o_proj\.weight.* came without"):
            layer.quant_method.process_weights_after_loading(layer)
        with pytest.raises(ValueError, match="load_format='direct'"):
            compat.get("load_weights_directly")(served, [(name, before)])
        assert torch.equal(served_weights(served)[0][name], 16 * before)
