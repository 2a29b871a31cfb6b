"""Configs as exporters leave them. The tensors' headers decide."""

import shutil

import pytest
import torch
from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

from mxfp8_plugin.checkpoint.mapped import MappedCheckpoint
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.startup import checkpoints
from support import dialects, more_models
from support.dialects import EXAMPLES, edit_json, edit_tensors, plain
from support.layers import load, loaded_model, resolved_arguments, served_weights, update
from support.mixed import mixed_checkpoint

BLOCKS, MODELOPT = EXAMPLES["blocks-128"], EXAMPLES["modelopt-side-file"]
BITSANDBYTES = {"quant_method": "bitsandbytes", "load_in_4bit": True}
EARLY = {
    "type": "float",
    "num_bits": 8,
    "strategy": "tensor_group",
    "group_size": 32,
    "is_mx": True,
}


def auto_round(**more):
    group = {"targets": ["Linear"], "weights": EARLY | more, "input_activations": EARLY}
    config = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return EXAMPLES["compressed-tensors"]._replace(config=config | {"config_groups": {"a": group}})


MISDECLARED = {
    "the source's blocks beside a side file": MODELOPT._replace(config=BLOCKS.config),
    "the source's blocks alone": EXAMPLES["mxfp8"]._replace(config=BLOCKS.config),
    "float scales": EXAMPLES["fp8"]._replace(config=BLOCKS.config, side_file=MODELOPT.side_file),
    "bitsandbytes": EXAMPLES["mxfp8"]._replace(config=BITSANDBYTES),
    "no config": EXAMPLES["mxfp8"]._replace(config=None),
    "Quark's raw names": EXAMPLES["quark"]._replace(store=plain(".weight_quantizer.scale")),
    "early AutoRound": auto_round(),
    "early AutoRound, wrong type": auto_round(scale_dtype="torch.bfloat16"),
}


@pytest.fixture(scope="module")
def online(model):
    return load(model, quantization="mxfp8")


def check_same(got, want):
    assert got[1] == want[1] and all(torch.equal(got[0][n], want[0][n]) for n in want[0])


def claimed_as(path):
    return compat.get("model_config_of")(resolved_arguments(path)).quantization


@pytest.mark.parametrize("name", MISDECLARED)
def test_mxfp8_tensors_are_served_with_no_flag(mxfp8, model, online, tmp_path, name):
    dialects.write(model, tmp_path, MISDECLARED[name])
    check_same(load(tmp_path), online)
    assert mxfp8("inspect", tmp_path)["faults"] == []
    MappedCheckpoint(tmp_path).close()


def test_block_fp8_stays_sglangs_beside_a_stale_side_file(model, tmp_path):
    dialects.write(model, tmp_path, BLOCKS._replace(side_file=MODELOPT.side_file))
    assert claimed_as(tmp_path) == "fp8"


@pytest.mark.parametrize("stale", [BITSANDBYTES, {"quant_method": "awq", "bits": 4}, BLOCKS.config])
def test_floats_under_a_leftover_config(mxfp8, source, online, tmp_path, stale):
    edit_json(source / "config.json", lambda config: config.update(quantization_config=stale))
    with loaded_model(source, quantization="mxfp8") as served:
        update(served, {}, checkpoint=MappedCheckpoint(source))
        check_same(served_weights(served), online)
    mxfp8("quantize", source, tmp_path / "out")
    check_same(load(tmp_path / "out"), online)


def test_the_converter_follows_a_config_beside_floats_as_the_server_does(mxfp8, source, tmp_path):
    config = {"quant_method": "mxfp8", "ignored_layers": ["o_proj"]}
    edit_json(source / "config.json", lambda values: values.update(quantization_config=config))
    assert mxfp8("quantize", source, tmp_path / "out")["kept"]["left out by the config"] == 2
    check_same(load(tmp_path / "out"), load(source))


@pytest.mark.parametrize("experts", ["mxfp8", "MXFP4", "INT4"])
def test_a_dummy_start_goes_by_the_headers_too(model, tmp_path, experts):
    if experts == "mxfp8":  # which are all that is quantized, though no list says so
        dialects.write(model, path := tmp_path, EXAMPLES["fp8"], only=r"\.experts\.")
    else:
        mixed_checkpoint(model, path := tmp_path / "mixed", experts)
    with loaded_model(path, "dummy") as served:
        assert all(
            0 < w.abs().mean() < 1 for n, w in served_weights(served)[0].items() if "w13" in n
        )
        update(served, {}, checkpoint=MappedCheckpoint(path))
        got = served_weights(served)
    check_same(got, load(path))


@pytest.fixture
def hub_id(tmp_path):
    """A different one for each test, since SGLang caches a model's config by its name."""
    return f"someone/{tmp_path.name}"


@pytest.fixture
def cached(tmp_path, hub_id, monkeypatch):
    """That model's folder in an offline cache that knows of a licence it does not hold."""
    repository, commit = tmp_path / f"models--{hub_id.replace('/', '--')}", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    files = dict.fromkeys(["LICENSE", "config.json", "model.safetensors"], TreeCacheEntry(1, "0"))
    write_tree_cache(str(repository), commit, files)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return repository / "snapshots" / commit


def test_a_hub_id_loads_offline_without_its_licence(mxfp8, model, online, hub_id, cached, tmp_path):
    shutil.copytree(model, cached)
    mxfp8("quantize", hub_id, tmp_path / "out")
    shutil.copytree(tmp_path / "out", cached, dirs_exist_ok=True)
    check_same(load(hub_id), online)
    (cached / "model.safetensors").unlink()
    assert "no .safetensors" in mxfp8("inspect", hub_id, status=1)["faults"][0]


def test_mxfp8_that_shows_only_once_it_is_downloaded_stops_upstream_code(model, hub_id, cached):
    dialects.write(model, cached, MISDECLARED["the source's blocks alone"])
    weights = (cached / "model.safetensors").rename(cached / "downloading")
    model_config = compat.get("model_config_of")(resolved_arguments(hub_id))
    weights.rename(cached / "model.safetensors")
    with pytest.raises(RuntimeError, match="holds MXFP8"):
        checkpoints.check_not_ours(model_config)
    assert (model_config.quantization, claimed_as(hub_id)) == ("fp8", "mxfp8")


def with_kv_scales(tmp_path, kind, scales, **scheme):
    scheme = {"type": "float", "num_bits": 8, "strategy": "attn_head", **scheme}
    example = EXAMPLES["compressed-tensors"]
    example = example._replace(config={**example.config, "kv_cache_scheme": scheme})
    source = more_models.save(more_models.build(kind), kind, tmp_path / "bf16")
    dialects.write(source, tmp_path / "stored", example, only=r"layers.*_proj\.weight$")
    edit_tensors(tmp_path / "stored", lambda tensors: tensors.update(scales))
    return tmp_path / "stored"


def kv_scales_of(served):
    layers = (m for m in served.modules() if isinstance(m, compat.get("attention")))
    return [(layer.k_scale_float, layer.v_scale_float) for layer in layers if layer.layer_id == 1]


@pytest.mark.parametrize(
    ("kind", "prefix"),
    [("llama", "model"), ("qwen2", "model"), ("qwen3_vl", "model.language_model")],
)
def test_kv_scales_for_each_head_are_used(tmp_path, kind, prefix):
    k, v = torch.full((2, 1, 1), 0.25), torch.tensor([0.5, 0.125]).view(2, 1, 1)
    scales = {f"{prefix}.layers.1.self_attn.k_scale": k, f"{prefix}.layers.1.self_attn.v_scale": v}
    with loaded_model(with_kv_scales(tmp_path, kind, scales)) as served:
        assert kv_scales_of(served) == [(0.25, 0.5)]


def test_the_cache_stays_16_bit_rather_than_go_without_its_scales(tmp_path):
    with loaded_model(with_kv_scales(tmp_path / "a", "llama", {}, dynamic=True)) as served:
        assert served.quant_config.kv_cache_quant_algo is None
    scales = {"model.layers.1.self_attn.kv_scale": torch.tensor(0.25)}
    with loaded_model(with_kv_scales(tmp_path / "b", "llama", scales)) as served:
        config, kv_scales = served.quant_config, served.mxfp8_kv_scales
        kv_scales.settle_cache_type(served, "auto")
        assert kv_scales_of(served) == [(0.25, 0.25)] and config.kv_cache_quant_algo == "FP8"
        kv_scales.unapplied.append("a.k_scale")
        with pytest.raises(ValueError, match=r"a\.k_scale is a KV-cache scale"):
            kv_scales.settle_cache_type(served, "fp8_e4m3")
        kv_scales.settle_cache_type(served, "auto")
        update(served, scales)  # a 16-bit cache is not divided by them, so they must not apply
        assert config.kv_cache_quant_algo is None
        assert served.model.layers[1].self_attn.attn.k_scale.item() == 1
