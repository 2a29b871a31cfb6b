"""Each fused family through SGLang's runner, with the kernels for a few tokens in plain torch."""

import pytest
import torch
from sglang.srt.layers.moe import topk
from sglang.srt.models.qwen3_moe import Qwen3MoeSparseMoeBlock

from mxfp8_plugin.integration.contract import tested
from mxfp8_plugin.integration.fusion import attention, simulation
from mxfp8_plugin.integration.fusion.models import Fusion
from mxfp8_plugin.runtime.state import state_of
from support import zoo
from support.gemv import PlainGemv
from support.replies import typical_distance
from support.runner import error, reference_logprobs, running, served_logprobs

ATTENTION = {Fusion.ATTENTION_NORM, Fusion.ROPE}
MLP = {Fusion.MLP_NORM, Fusion.SWIGLU}
FAMILIES = {
    **dict.fromkeys(("llama", "qwen2", "qwen3"), ATTENTION | MLP),
    **dict.fromkeys(("mixtral", "qwen3_moe"), ATTENTION | {Fusion.ROUTER}),
    "qwen2_moe": ATTENTION | {Fusion.SWIGLU, Fusion.ROUTER},
    "glm4_moe": ATTENTION | MLP | {Fusion.ROUTER},
    "deepseek_v3": MLP | {Fusion.ROUTER},
}


@pytest.fixture
def gemv(monkeypatch, weight_only):
    return PlainGemv().install(monkeypatch)


def serve(folder, name, **flags):
    """Returns the model, its fusions and its logprobs in float32."""
    path = zoo.save(model := zoo.build(name), name, folder, served="float32")
    with running(path, quantization="mxfp8", dtype="float32", **flags) as runner:
        return model, set(state_of(runner.model).fusion.layers), served_logprobs(runner)


def is_right(model, served):
    return error(served, reference_logprobs(zoo.rounded(model))) < zoo.TOLERANCE


@pytest.mark.parametrize("name", FAMILIES)
def test_every_fusion_is_installed_and_right(tmp_path, gemv, monkeypatch, name):
    monkeypatch.setattr(simulation, "failures", None)  # known code needs no check
    stored, rotate = [], attention.rotate
    monkeypatch.setattr(attention, "rotate", lambda *a: stored.append(a[3]) or rotate(*a))
    model, fusions, served = serve(tmp_path, name)
    assert fusions == FAMILIES[name] and is_right(model, served)
    assert gemv.calls["norm"] and bool(gemv.calls["top_k"]) == (Fusion.ROUTER in fusions)
    assert all(stored) and bool(stored) == (Fusion.ROPE in fusions)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe", "glm4_moe", "deepseek_v3"])
def test_folded_is_as_with_the_general_kernels(tmp_path, monkeypatch, name):
    """By the median, because a last bit now and then changes how an activation rounds."""
    monkeypatch.setenv("MXFP8_COMPUTE", "folded")
    monkeypatch.setenv("MXFP8_FUSE", "0")
    model, _, unfused = serve(tmp_path, name)
    monkeypatch.delenv("MXFP8_FUSE")
    bound = typical_distance(reference_logprobs(model), unfused) / 100
    assert typical_distance(serve(tmp_path, name)[2], unfused) < bound
    PlainGemv().install(monkeypatch)
    assert typical_distance(serve(tmp_path, name)[2], unfused) < bound


@pytest.mark.parametrize("name", ["qwen3_moe", "glm4_moe"])
def test_unknown_code_keeps_all_but_rope(tmp_path, gemv, monkeypatch, name):
    monkeypatch.setattr(tested, "knows_model_code", lambda: False)
    model, fusions, served = serve(tmp_path, name)
    assert fusions == FAMILIES[name] - {Fusion.ROPE} | {Fusion.SPLIT_QUERIES}
    assert is_right(model, served)


def test_routing_replay_gets_the_fused_routers_choices(tmp_path, gemv, monkeypatch):
    def captured():
        seen = []
        capture = lambda config, layer, ids: seen.append(ids.sort().values)  # noqa: E731
        monkeypatch.setattr(topk, "capture_routed_experts_if_allowed", capture)
        serve(tmp_path, "qwen3_moe")
        return torch.cat(seen)

    fused = captured()
    monkeypatch.setenv("MXFP8_FUSE", "0")
    assert gemv.calls["top_k"] and torch.equal(fused, captured())


def _sharpens_the_logits(block, x, *_):
    logits, _ = block.gate(x)
    return block.experts(x, block.topk(x, logits.mul_(2)))


def _scales_the_weights(original):
    def select_experts(*args, **kwargs):
        chosen = original(*args, **kwargs)
        return chosen._replace(topk_weights=chosen.topk_weights / 2)

    return select_experts


@pytest.mark.parametrize("edit", ["logits", "top-k"])
def test_an_edited_router_is_not_fused(tmp_path, gemv, monkeypatch, edit):
    monkeypatch.setattr(tested, "knows_model_code", lambda: False)
    if edit == "logits":
        monkeypatch.setattr(Qwen3MoeSparseMoeBlock, "forward", _sharpens_the_logits)
    else:
        monkeypatch.setattr(topk, "select_experts", _scales_the_weights(topk.select_experts))
    assert serve(tmp_path, "qwen3_moe")[1] == {Fusion.ATTENTION_NORM, Fusion.SPLIT_QUERIES}
