"""Every way in which a model can reach a server gives it the same weights, bit for bit."""

import re
import shutil
from contextlib import closing
from types import SimpleNamespace

import pytest
import torch
from sglang.srt.model_loader.loader import ShardedStateLoader

from mxfp8_evals.accuracy.gap import disagreements
from mxfp8_kernels import quantize
from mxfp8_plugin.checkpoint.layer_names import in_tower
from mxfp8_plugin.checkpoint.mapped import MappedCheckpoint
from mxfp8_plugin.trainer import fake_quantize, quantize_weights
from support import more_models, zoo
from support.layers import (
    differences,
    load,
    loaded_model,
    release_and_resume,
    served_weights,
    update,
)
from support.models import convert
from support.updates import tensors_of

# SGLang's classes let a server quantize these towers. No file or trainer can know that.
TOWER_ONLINE = {"qwen2_5_vl", "gemma4", "gemma4_moe"}
# Their tensors look like those of any other model, so only a config shows what stays 16-bit.
NEEDS_CONFIG = {"olmo", "afmoe"}
# transformers has another class than the published checkpoint, or would save other names.
NOT_AS_IN_TRANSFORMERS = {"minimax_m3", "minimax_m3_vl", "kimi_k25", "deepseek_v4"}
# Patterns for transformers' names of layers, each with SGLang's name, where the two differ.
OTHER_NAMES = {
    "deepseek_v4": {"(q_a|kv)_proj": "wqkv_a", "q_b_proj": "wq_b", "o_b_proj": "wo_b"},
    "minimax_m3_vl": {r"indexer\.\w+": "index_qkv_proj"},
}
KEPT = {
    "qwen3_5": ["in_proj_ba"],
    "qwen3_5_moe": ["in_proj_ba", "gate", "shared_expert_gate"],
    "qwen3_next": ["in_proj_ba", "gate", "shared_expert_gate"],
    **{name: ["weights_proj", "wk", "kv_b_proj"] for name in ("glm5", "deepseek_v32")},
    "deepseek_v4": ["weights_proj", "wo_a", "wkv_gate"],
    "kimi_linear": ["b_proj", "f_a_proj", "g_b_proj", "kv_b_proj"],
    "gpt_oss": ["qkv_proj", "o_proj", "router"],
    "llama4": ["router"],
}
QUANTIZED = {
    "qwen3_5": ["in_proj_qkvz", "out_proj"],
    "qwen3_next": ["in_proj_qkvz", "out_proj", "experts"],
    **{name: ["wq_b", "experts"] for name in ("glm5", "deepseek_v32", "deepseek_v4")},
    **{name: ["qkv_proj", "experts"] for name in ("kimi_linear", "gemma4_moe")},
    "minimax_m3_vl": ["index_qkv_proj", "experts"],
    "kimi_k25": ["q_b_proj", "experts"],
    **{name: ["experts"] for name in ("gpt_oss", "llama4", "qwen3_vl_moe", "qwen3_5_moe")},
}


def derived(model):
    """Buffers, and the plain tensors that loading computes, such as latent attention's matrices."""
    for module in model.modules():
        if not getattr(module, "_scale_fused", True):  # as Gemma 4's first forward pass would
            module.fuse_scale()
    own = ((name, vars(module) | module._buffers) for name, module in model.named_modules())
    found = {f"{name}.{key}": value for name, values in own for key, value in values.items()}
    return {key: value for key, value in found.items() if type(value) is torch.Tensor}


@pytest.fixture(scope="module", params=more_models.EVERY_KIND)
def case(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    model, flags = more_models.build(name), more_models.flags(name)
    path = more_models.save(model, name, folder / "bf16")
    (folder / "bare").mkdir()
    shutil.copy(path / "config.json", folder / "bare")
    with more_models.buildable():
        with loaded_model(path, quantization="mxfp8", **flags) as served:
            (online, quantized), computed = served_weights(served), derived(served)
        yield SimpleNamespace(**locals())


def check_same(case, got, towers=True):
    names = [name for name in case.online if towers or not in_tower(name)]
    assert [name for name in names if not torch.equal(got[name], case.online[name])] == []


def check_whole(case, model):
    check_same(case, served_weights(model)[0])
    got, want = derived(model), case.computed
    assert [key for key in want if key not in got or not torch.equal(got[key], want[key])] == []
    assert differences(model, case.path) is None


def test_online_holds_the_upstream_weights_with_the_right_layers_rounded(case, monkeypatch):
    flags = {"moe_runner_backend": "triton", **case.flags}
    if case.name == "kimi_linear":  # SGLang joins more of its projections if nothing is quantized
        monkeypatch.setenv("MXFP8_IGNORE", "layers")
        flags["quantization"] = "mxfp8"
    upstream, untouched = load(case.path, **flags)
    assert not untouched
    for name, want in upstream.items():
        if name.rpartition(".")[0] in case.quantized and name.endswith("weight"):
            want = quantize(want).dequantize()
        assert torch.equal(case.online[name], want), name
    leaves = {name.rpartition(".")[2] for name in case.quantized if not in_tower(name)}
    assert leaves >= {*QUANTIZED.get(case.name, ())} and leaves.isdisjoint(KEPT.get(case.name, ()))
    assert any(map(in_tower, case.quantized)) == (case.name in TOWER_ONLINE)


def test_a_prepared_trainer_quantizes_the_same_layers(case):
    towers = {"qwen2_5_vl": "visual", "llama4": "vision_model,multi_modal_projector"}
    towers |= dict.fromkeys(("gemma4", "gemma4_moe"), "vision_tower,embed_vision")
    towers |= dict.fromkeys(("kimi_k25", "minimax_m3_vl"), "vision_tower,*_projector")
    handle = fake_quantize(case.model, ignore=towers.get(case.name, ()))
    handle.remove()
    trained = list(handle.layers)
    for pattern, served in OTHER_NAMES.get(case.name, {}).items():
        trained = [re.sub(pattern, served, name) for name in trained]
    assert disagreements(case.quantized, trained) == []
    if case.name in zoo.KINDS:  # the patterns of MXFP8_IGNORE match these names
        assert set(handle.layers) == case.quantized


def test_converted(case, tmp_path, caplog):
    got, quantized = load(convert(case.path, tmp_path / "mxfp8"), **case.flags)
    check_same(case, got, towers=case.name not in TOWER_ONLINE)
    assert quantized == {name for name in case.quantized if not in_tower(name)}
    assert "quantized as it loaded" not in caplog.text


def test_sharded_state_and_then_a_release_and_a_reload(case, tmp_path):
    flags = {"quantization": "mxfp8", **case.flags}
    shutil.copy(case.path / "config.json", tmp_path)
    with loaded_model(case.path, **flags) as model:
        ShardedStateLoader.save_model(model, str(tmp_path))
    with loaded_model(tmp_path, "sharded_state", **flags) as model:
        check_whole(case, model)
        release_and_resume(model)
        with closing(MappedCheckpoint(case.path)) as checkpoint:
            update(model, {}, checkpoint=checkpoint)
        check_whole(case, model)


def test_a_dummy_start_and_then_a_reload_or_a_push(case):
    tensors, named = tensors_of(case.path), case.model.bfloat16().state_dict()
    config = {"config": case.model.config}
    blind = config if case.name in NEEDS_CONFIG else {}
    pushes = {"all at once": [list(quantize_weights(tensors, **blind))]}
    if case.name in NOT_AS_IN_TRANSFORMERS:
        pushes["one by one"] = [[item] for item in reversed(tensors.items())]
    else:
        pushes["transformers' floats"] = [named.items()]
        pushes["a generator"] = [list(quantize_weights(iter(named.items()), **blind))]
        singles = (quantize_weights([item], **config) for item in reversed(named.items()))
        pushes["one by one"] = [[half] for halves in singles for half in halves]
    with loaded_model(case.folder / "bare", "dummy", quantization="mxfp8", **case.flags) as model:
        dummy = {name: parameter.data.clone() for name, parameter in model.named_parameters()}
        with closing(MappedCheckpoint(case.path)) as checkpoint:
            update(model, {}, checkpoint=checkpoint)
        check_whole(case, model)
        for way, calls in pushes.items():
            for name, parameter in model.named_parameters():
                parameter.data.copy_(dummy[name])
            assert [n for call in calls for n in update(model, call).dequantized] == [], way
            model.mxfp8_state.stream.finish()
            check_same(case, served_weights(model)[0])
