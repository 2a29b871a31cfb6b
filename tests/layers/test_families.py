"""Each fused family through SGLang's runner, with the kernels for a few tokens in plain torch."""

import json
from functools import partial

import pytest
import torch
from sglang.srt.layers.moe import topk
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.models import qwen3_5
from sglang.srt.models.minimax_m3 import MiniMaxM3Attention
from sglang.srt.models.qwen3_moe import Qwen3MoeSparseMoeBlock
from sglang.srt.models.registry import ModelRegistry

from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.contract import tested
from mxfp8_plugin.integration.fusion import attention, models, router, simulation
from mxfp8_plugin.integration.fusion.families import FAMILIES as TABLE
from mxfp8_plugin.integration.fusion.families import Fusion, family_of, part
from mxfp8_plugin.integration.loading.warm_up import warm_up
from mxfp8_plugin.runtime.fused import FusedNorm
from mxfp8_plugin.runtime.state import state_of
from support import families, more_models, zoo
from support.gemv import PlainGemv
from support.host_kernels import host_kernels
from support.layers import loaded_model
from support.replies import typical_distance
from support.runner import error, reference_logprobs, running, served_logprobs

ROPE, SPLIT, ROUTER = Fusion.ROPE, Fusion.SPLIT_QUERIES, Fusion.ROUTER
ATTENTION, NO_ROPE = {Fusion.ATTENTION_NORM, ROPE}, {Fusion.ATTENTION_NORM, SPLIT}
MLP = {Fusion.MLP_NORM, Fusion.SWIGLU}
QWEN_VL = "qwen2_vl", "qwen2_5_vl", "qwen3_vl"
# In weight-only mode: the fusions, and those that the log says are left out.
FAMILIES = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma2"), (ATTENTION | MLP, [])),
    **dict.fromkeys(("mixtral", "qwen3_moe"), (ATTENTION | {ROUTER}, [])),
    "qwen2_moe": (ATTENTION | {Fusion.SWIGLU, ROUTER}, []),
    **dict.fromkeys(("glm4_moe", "minimax_m3"), (ATTENTION | MLP | {ROUTER}, [])),
    **{
        name: (MLP | {ROUTER}, ["attention"])
        for name in ("deepseek_v2", "deepseek_v3", "glm4_moe_lite", "kimi_k25")
    },
    **{
        name: (NO_ROPE | MLP, [ROPE])
        for name in (*QWEN_VL, "gemma3", "gemma3_mm", "gemma4", "gemma4_text")
    },
    **dict.fromkeys(("qwen3_vl_moe", "minimax_m2"), (NO_ROPE | {ROUTER}, [ROPE])),
    "gemma": (ATTENTION | {Fusion.MLP_NORM}, [Fusion.SWIGLU]),
    "gpt_oss": ({ROPE}, [ROUTER]),
}
# SGLang refuses torch_native for these by name, but gives them it in place of this one.
FLAGS = dict.fromkeys(("gpt_oss", "gemma4", "gemma4_text"), zoo.KINDS["gpt_oss"].flags)


@pytest.fixture
def gemv(monkeypatch, weight_only):
    return PlainGemv().install(monkeypatch)


def serve(folder, name, **flags):
    """Returns the model, what became of its fusions, and its logprobs in float32."""
    path = families.save(model := families.build(name), name, folder, "float32")
    flags |= {"quantization": "mxfp8", "dtype": "float32", **FLAGS.get(name, {})}
    with more_models.buildable(), running(path, **flags) as runner:
        return model, state_of(runner.model).fusion, served_logprobs(runner)


def is_right(model, served):
    return error(served, reference_logprobs(zoo.rounded(model))) < zoo.TOLERANCE


def in_words(left_out):
    return f"fused, except {', '.join(left_out)}" if left_out else "fused"


@pytest.mark.parametrize("name", FAMILIES)
def test_every_fusion_is_installed_and_right(tmp_path, gemv, monkeypatch, name):
    monkeypatch.setattr(simulation, "failures", None)  # known code needs no check
    stored, rotate = [], attention.rotate
    monkeypatch.setattr(attention, "rotate", lambda *a: stored.append(a[3]) or rotate(*a))
    (model, outcome, served), (fusions, left_out) = serve(tmp_path, name), FAMILIES[name]
    assert (set(outcome.layers), outcome.words) == (fusions, in_words(left_out))
    assert is_right(model, served)
    assert bool(gemv.calls["norm"]) == (name != "gpt_oss")
    assert bool(gemv.calls["gated"]) == (Fusion.SWIGLU in fusions)
    # DeepSeek-V2 ranks its groups by their best expert, which the kernel does not.
    assert bool(gemv.calls["top_k"]) == (ROUTER in fusions and name != "deepseek_v2")
    assert bool(stored) == (ROPE in fusions)
    assert all(stored) or name in ("gpt_oss", "gemma2")  # their caches may keep only a window


@pytest.mark.parametrize("name", ["qwen3_moe", "glm4_moe", "minimax_m2", "minimax_m3"])
def test_the_fused_routers_choices_are_used_and_captured_for_replay(
    tmp_path, gemv, monkeypatch, name
):
    def captured():
        seen = []
        capture = lambda config, layer, ids: seen.append(ids.sort().values)  # noqa: E731
        monkeypatch.setattr(topk, "capture_routed_experts_if_allowed", capture)
        serve(tmp_path, name)
        return torch.cat(seen)

    used, given = [], router._given
    monkeypatch.setattr(router, "_given", lambda *a, **k: used.append(1) or given(*a, **k))
    fused = captured()
    monkeypatch.setenv("MXFP8_FUSE", "0")
    assert len(used) == gemv.calls["top_k"] > 0 and torch.equal(fused, captured())


@pytest.mark.parametrize("recorder", [None, "stat"])
def test_a_shared_experts_column_is_split_off_only_for_the_load_balancer(
    tmp_path, gemv, monkeypatch, recorder
):
    def finish(*, topk_ids, finish=topk._post_process_topk_ids, **more):
        ids, weights, recorded = finish(topk_ids=topk_ids, **more)
        seen.add((ids is topk_ids, ids.shape[1] - recorded.shape[1], int(ids.max())))
        return ids, weights, recorded

    seen = set()
    # The flag itself would start SGLang's recorder, which needs a GPU.
    monkeypatch.setattr(compat.Flags, "expert_distribution_recorder_mode", recorder, raising=False)
    monkeypatch.setattr(topk, "_post_process_topk_ids", finish)
    model, _, served = serve(tmp_path, "deepseek_v3", enforce_shared_experts_fusion=True)
    shared = model.config.n_routed_experts
    assert seen == {(False, 1, shared) if recorder else (True, 0, shared)}
    assert is_right(model, served)


@pytest.mark.parametrize(
    "name",
    [
        *("qwen3", "qwen3_moe", "glm4_moe", "deepseek_v3", "minimax_m2", "minimax_m3"),
        *("gemma2", "gemma3", "gpt_oss"),
    ],
)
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


@pytest.mark.parametrize(
    "name", ["qwen3_moe", "glm4_moe", "minimax_m2", "minimax_m3", "gemma2", "gemma3_mm", "qwen3_vl"]
)
def test_unknown_code_keeps_all_but_rope(tmp_path, gemv, monkeypatch, name):
    monkeypatch.setattr(tested, "knows_model_code", lambda _: False)
    model, outcome, served = serve(tmp_path, name)
    assert set(outcome.layers) - {SPLIT} == FAMILIES[name][0] - {ROPE, SPLIT}
    assert (SPLIT in outcome.layers) == (name != "minimax_m3") and is_right(model, served)


@pytest.mark.parametrize(("edited", "is_known"), [("gemma2", True), ("qwen2", False)])
def test_only_the_files_that_a_model_runs_must_be_known(
    tmp_path, gemv, monkeypatch, edited, is_known
):
    """Qwen3 has Qwen2's MLP."""
    for digests in tested._record()["versions"].values():
        monkeypatch.setitem(digests, edited, "another")
    assert (ROPE in serve(tmp_path, "qwen3")[1].layers) == is_known


@pytest.mark.parametrize("name", ["glm4_moe", "minimax_m2", "minimax_m3"])
def test_layers_do_their_own_work_when_sglang_goes_past_their_norms(tmp_path, gemv, name):
    """As its fused all-reduces do. The warm-up leaves results that no layer has taken."""
    path = families.save(model := families.build(name), name, tmp_path, "float32")
    with running(path, quantization="mxfp8", dtype="float32") as runner:
        warm_up(runner.model, torch.float32, "cpu")
        for module in runner.model.modules():
            if isinstance(vars(module).get("forward"), FusedNorm):
                del module.forward
        gemv.calls.clear()
        assert is_right(model, served_logprobs(runner))
    assert gemv.calls["norm"] == gemv.calls["router"] == 0
    assert bool(gemv.calls["gated"]) == (name != "minimax_m2")


@pytest.mark.parametrize("name", ["qwen3", "glm4_moe"])
def test_queries_stay_split_unless_a_kernel_reads_qkv_whole(tmp_path, gemv, monkeypatch, name):
    """SGLang 1.0.1 gives Qwen3 several switches for such kernels. All are off by default."""
    monkeypatch.setattr(models, "has_plain_rope", lambda _: False)
    sizes = {"use_qk_norm": True} if name == "glm4_moe" else {}
    path = families.save(families.build(name, **sizes), name, tmp_path)
    with loaded_model(path, quantization="mxfp8") as model:
        assert state_of(model).fusion.layers[SPLIT] == 2
        model.model.layers[0].self_attn.use_table_qk_norm_rope = True
        (fuser := models.Fuser(family_of(model), [SPLIT])).fuse(model)
    assert fuser.installed == {SPLIT: 1}


HYBRID = {Fusion.ATTENTION_NORM, Fusion.SHARED_NORM, Fusion.SWIGLU}
EXPERTS = {Fusion.EXPERTS_NORM, ROUTER}
# In folded mode. SGLang has most of these models' attention only for GPUs.
WITHOUT_ATTENTION = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), HYBRID | MLP),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"), HYBRID | EXPERTS),
    **dict.fromkeys(("deepseek_v32", "glm5", "kimi_linear"), MLP | EXPERTS),
    "minimax_m3_vl": HYBRID | MLP | EXPERTS | {ROPE},
    # Its experts have GELU's erf form in SGLang, and the tanh form in transformers.
    "gemma4_moe": NO_ROPE | MLP | {Fusion.EXPERTS_NORM},
}


def stand_in_for_attention(model):
    """Each keeps the projections that are fused, and depends on all their results."""

    def delta_rule(mixer, x, _):
        qkvz, ba = mixer._forward_input_proj(x)
        mixed = sum(qkvz.split(mixer.value_dim, 1)) * ba.mean(1, keepdim=True).sigmoid()
        return mixer.out_proj(mixed / 4)[0]

    for name, module in model.named_modules():
        if name.endswith("linear_attn"):
            module.forward = partial(delta_rule, module)
        elif name.endswith("self_attn") and family_of(model).attention is None:
            module.forward = lambda hidden_states, **_: hidden_states.roll(1, 0).tanh()
        elif isinstance(module, RadixAttention):
            module.forward = simulation._attend
        elif hasattr(module, "_dsa_forward_uses_topk"):
            module._dsa_forward_uses_topk = lambda *_: False


@pytest.mark.parametrize("name", WITHOUT_ATTENTION)
def test_fused_is_as_unfused_around_a_stand_in_for_attention(tmp_path, monkeypatch, name):
    path = families.save(families.build(name), name, tmp_path, "float32")
    monkeypatch.setattr(simulation, "failures", None)
    monkeypatch.setattr(attention.FusedAttention, "_slots", lambda *_: None)
    monkeypatch.setattr(qwen3_5, "fused_sigmoid_mul", lambda x, g, **_: x * g.flatten(1).sigmoid())

    def run(compute, fuse):
        monkeypatch.setenv("MXFP8_COMPUTE", compute)
        monkeypatch.setenv("MXFP8_FUSE", fuse)
        flags = {"quantization": "mxfp8", "dtype": "float32", **more_models.flags("glm5")}
        with more_models.buildable(), host_kernels(), loaded_model(path, **flags) as model:
            stand_in_for_attention(model)
            tokens, decoder = torch.arange(3, 99), part(model, family_of(model).decoder)
            with torch.no_grad():
                out = decoder(tokens, tokens, simulation._batch("EXTEND", tokens, 1))
            warm_up(model, torch.float32, "cpu")
            return out, set(state_of(model).fusion.layers)

    (unfused, _), (finer, _) = run("folded", "0"), run("weight-only", "0")
    bound = typical_distance(unfused, finer) / 100
    general, fusions = run("folded", "1")
    assert fusions == WITHOUT_ATTENTION[name] - {ROUTER}
    gemv = PlainGemv().install(monkeypatch)
    few, fusions = run("folded", "1")
    assert fusions == WITHOUT_ATTENTION[name] and bool(gemv.calls["top_k"]) == (ROUTER in fusions)
    assert max(typical_distance(general, unfused), typical_distance(few, unfused)) < bound


@pytest.mark.parametrize("edits_in_place", [False, True])
def test_unknown_code_shares_a_norm_only_if_it_leaves_the_output_alone(
    tmp_path, monkeypatch, edits_in_place
):
    def forward(layer, positions, hidden_states, forward_batch, run=MiniMaxM3Attention.forward):
        if layer.is_sparse_attention_layer:
            hidden_states = hidden_states.mul_(2) if edits_in_place else hidden_states * 2
        return run(layer, positions, hidden_states, forward_batch)

    monkeypatch.setattr(MiniMaxM3Attention, "forward", forward)
    monkeypatch.setenv("MXFP8_COMPUTE", "folded")
    path = families.save(families.build("minimax_m3_vl"), "minimax_m3_vl", tmp_path)
    flags = {"quantization": "mxfp8", **more_models.flags("minimax_m3_vl")}
    with more_models.buildable(), host_kernels(), loaded_model(path, **flags) as model:
        left_out = [ROPE, *[Fusion.SHARED_NORM] * edits_in_place, SPLIT]
        assert state_of(model).fusion.words == in_words(left_out)


def test_every_fused_class_is_among_those_above(tmp_path):
    def class_of(name):
        path = families.save(families.build(name), name, tmp_path / name)
        return json.loads((path / "config.json").read_text())["architectures"][0]

    served = [
        ModelRegistry.resolve_model_cls([class_of(n)])[0] for n in FAMILIES | WITHOUT_ATTENTION
    ]
    assert {f"{cls.__module__.rpartition('.')[2]}.{cls.__name__}" for cls in served} == set(TABLE)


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
    monkeypatch.setattr(tested, "knows_model_code", lambda _: False)
    if edit == "logits":
        monkeypatch.setattr(Qwen3MoeSparseMoeBlock, "forward", _sharpens_the_logits)
    else:
        monkeypatch.setattr(topk, "select_experts", _scales_the_weights(topk.select_experts))
    assert set(serve(tmp_path, "qwen3_moe")[1].layers) == NO_ROPE
