"""Updates of whole models in this process, against what a fresh start on the same weights holds."""

import itertools
import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from unittest.mock import Mock

import pytest
import torch

from mxfp8_kernels import quantize
from mxfp8_plugin.checkpoint.mapped import MappedCheckpoint
from mxfp8_plugin.integration.updates.ranks import RankScope
from mxfp8_plugin.integration.updates.transaction import Refused, Transaction
from mxfp8_plugin.trainer import quantize_weights
from mxfp8_plugin.weights.update.architecture import Architecture
from support import dialects, more_models
from support.layers import (
    differences,
    load,
    loaded_model,
    release_and_resume,
    served_weights,
    update,
)
from support.models import (
    ARCHITECTURES,
    architecture_checkpoint,
    gpt_oss_checkpoint,
    seeded_checkpoint,
)
from support.updates import (
    DAMAGE,
    MATRIX_DAMAGE,
    is_projection,
    random_update,
    save,
    spoil,
    tensors_of,
)

ATTENTION = "model.layers.0.self_attn"
K_PROJ, O_PROJ = f"{ATTENTION}.k_proj.weight", f"{ATTENTION}.o_proj.weight"
NORM = "model.norm.weight"


def state(model):
    return {name: value.clone() for name, value in served_weights(model)[0].items()}


def check_same(got, want):
    assert got.keys() == want.keys()
    assert [name for name in want if not torch.equal(got[name], want[name])] == []


def check_refused(model, tensors, cause, **options):
    before = state(model)
    with pytest.raises(Refused, match=cause):
        update(model, tensors, **options)
    check_same(state(model), before)


def expected_state(tensors, ignored):
    """Qwen3-MoE's parameters, written out without SGLang's loaders."""
    values = {
        name: (
            quantize(t).dequantize() if is_projection(name) and ignored not in name else t.float()
        )
        for name, t in tensors.items()
    }
    for layer in ("model.layers.0", "model.layers.1"):
        qkv = [values.pop(f"{layer}.self_attn.{p}_proj.weight") for p in "qkv"]
        values[f"{layer}.self_attn.qkv_proj.weight"] = torch.cat(qkv)
        gate, up, down = (
            torch.stack([values.pop(f"{layer}.mlp.experts.{e}.{p}_proj.weight") for e in range(8)])
            for p in ("gate", "up", "down")
        )
        values[f"{layer}.mlp.experts.w13_weight"] = torch.cat([gate, up], 1)
        values[f"{layer}.mlp.experts.w2_weight"] = down
    return values


@pytest.mark.parametrize("seed", range(3))
def test_random_good_partial_and_bad_updates(model, tmp_path, monkeypatch, seed):
    monkeypatch.setenv("MXFP8_IGNORE", "layers.1")
    rng, live = random.Random(seed), tensors_of(model)
    with loaded_model(model, quantization="mxfp8") as served:
        addresses = [p.data_ptr() for p in served.parameters()]
        for step in range(40):
            (sent, values), cause, options = random_update(rng, live), None, {}
            if rng.random() < 0.5:
                sent, cause = spoil(rng, sent, live)
            items = list(sent.items())
            rng.shuffle(items)
            if cause:
                with pytest.raises(Refused, match=cause):
                    update(served, items)
            else:
                if rng.random() < 0.3:
                    options["checkpoint"] = MappedCheckpoint(save(tmp_path / str(step), sent))
                cut = len(items) if options else rng.randint(0, len(items))
                update(served, items[:cut], **options)
                update(served, items[cut:])
                live.update(values)
            served.mxfp8_state.stream.finish()
            got = {n: v for n, v in state(served).items() if not n.endswith("_scale")}
            check_same(got, expected_state(live, "layers.1"))
        assert [p.data_ptr() for p in served.parameters()] == addresses


@pytest.mark.parametrize("ignore", ["", "layers.0"])
def test_every_damage_is_refused_with_no_checkpoint_to_go_by(model, tmp_path, monkeypatch, ignore):
    monkeypatch.setenv("MXFP8_IGNORE", ignore)
    good = tensors_of(model)
    (tmp_path / "config.json").write_bytes((model / "config.json").read_bytes())
    expert = "model.layers.0.mlp.experts.7"
    matrices = [K_PROJ, O_PROJ, f"{expert}.up_proj.weight", f"{expert}.down_proj.weight"]
    others = [NORM, "lm_head.weight", "model.layers.1.mlp.gate.weight"]
    with loaded_model(tmp_path, "dummy", quantization="mxfp8") as served:
        for name in matrices + others:
            for damage in {**DAMAGE, **(MATRIX_DAMAGE if name in matrices else {})}.values():
                first = {"model.embed_tokens.weight": good["model.embed_tokens.weight"]}
                check_refused(served, {**first, **damage(name, good[name])}, name)
        check_refused(served, {"lm_head.weight": good["lm_head.weight"][:, :1]}, "lm_head")
        update(served, good)
        got = state(served)
    check_same(got, load(model, quantization="mxfp8")[0])


@pytest.mark.parametrize("kind", ARCHITECTURES)
@pytest.mark.parametrize("quantized", [False, True], ids=["bf16", "mxfp8"])
def test_models_with_loading_code_of_their_own(tmp_path, kind, quantized):
    sizes, _ = ARCHITECTURES[kind]
    a, b = (architecture_checkpoint(tmp_path / str(seed), kind, sizes, seed) for seed in (0, 1))
    new = dict(quantize_weights(tensors_of(b))) if quantized else tensors_of(b)
    last = max(name for name in new if new[name].dtype == torch.bfloat16)
    with loaded_model(a, quantization="mxfp8") as served:
        check_refused(served, {**new, last: new[last] + torch.nan}, "NaN")
        for tensor in (
            *served.parameters(),
            *(b for n, b in served.named_buffers() if "gemma" in n),
        ):
            if tensor.numel() > 1:
                tensor.data.view(torch.uint8).fill_(0xFF)  # as released memory may come back
        update(served, new)
        got = state(served)
        assert differences(served, b) is None and "differ" in differences(served, a)
    check_same(got, load(b, quantization="mxfp8")[0])


@pytest.mark.parametrize("name", dialects.EXAMPLES)
def test_any_dialect_updates_a_server_that_started_from_another(model, tmp_path, compute, name):
    dialects.write(model, tmp_path / "start", dialects.EXAMPLES["compressed-tensors"])
    b = seeded_checkpoint(tmp_path / "bf16", "moe", seed=1)
    dialects.write(b, tmp_path / "b", dialects.EXAMPLES[name])
    with loaded_model(tmp_path / "start") as served:
        update(served, {}, checkpoint=MappedCheckpoint(tmp_path / "b"))
        got = state(served)
        update(served, tensors_of(model))
        back = state(served)
    check_same(got, load(tmp_path / "b", quantization="mxfp8")[0])
    check_same(back, load(model, quantization="mxfp8")[0])


@pytest.mark.parametrize("quantized", [False, True], ids=["bf16", "mxfp8"])
def test_experts_as_transformers_holds_them(model, tmp_path, quantized):
    from transformers import AutoModelForCausalLM

    b = seeded_checkpoint(tmp_path, "moe", seed=1)
    named = dict(AutoModelForCausalLM.from_pretrained(b).named_parameters())
    assert named["model.layers.0.mlp.experts.gate_up_proj"].ndim == 3
    with loaded_model(model, quantization="mxfp8") as served:
        update(served, quantize_weights(named) if quantized else named)
        got = state(served)
    check_same(got, load(b, quantization="mxfp8")[0])


def test_names_that_the_model_would_skip(model):
    good = tensors_of(model)
    with loaded_model(model, quantization="mxfp8") as served:
        check_refused(served, {f"module.{NORM}": good[NORM]}, "module.model.norm.weight is no")
        check_refused(served, {**good, f"{ATTENTION}.q_proj.bias": good[NORM]}, "q_proj.bias is no")
        check_refused(served, {**good, "model.layers.2.input_layernorm.weight": good[NORM]}, "s.2")
        check_refused(served, {**good, "embed_tokens.weight": good["lm_head.weight"]}, "^embed")
        extras = {"v_head.weight": good[NORM], f"{ATTENTION}.rotary_emb.inv_freq": good[NORM] / 0}
        assert update(served, {**good, **extras}).ignored == ["v_head.weight"]


def test_a_value_past_float16_is_refused(model):
    with loaded_model(model, quantization="mxfp8", dtype="float16") as served:
        check_refused(served, {NORM: 1e5 * tensors_of(model)[NORM]}, "too large for torch.float16")


def test_halves_of_different_versions_never_pair(model):
    old = tensors_of(model)[O_PROJ]
    (weight_1, scales_1), (weight_2, scales_2) = (
        quantize_weights({O_PROJ: w}) for w in (3 * old, old.flip(1))
    )
    with loaded_model(model, quantization="mxfp8") as served:
        update(served, [weight_1])
        check_refused(served, [scales_1, (NORM, torch.zeros(3))], NORM)
        update(served, [scales_2])
        assert torch.equal(state(served)[O_PROJ], quantize(old).dequantize())
        update(served, [weight_2])
        update(served, [weight_1])
        update(served, [scales_2, weight_2])
        served.mxfp8_state.stream.finish()
        assert torch.equal(state(served)[O_PROJ], quantize(old.flip(1)).dequantize())


def test_a_half_still_pairs_when_a_refused_call_comes_again(model):
    new = 3 * tensors_of(model)[O_PROJ]
    weight, scales = quantize_weights({O_PROJ: new})
    with loaded_model(model, quantization="mxfp8") as served:
        update(served, [weight])
        check_refused(served, [scales, (NORM, torch.zeros(3))], NORM)
        update(served, [scales])
        assert torch.equal(state(served)[O_PROJ], quantize(new).dequantize())


def test_a_weight_that_no_scales_could_make_right_does_not_wait_for_them(model):
    name = "model.layers.0.mlp.experts.7.up_proj.weight"
    good = tensors_of(model)[name]
    with loaded_model(model, quantization="mxfp8") as served:
        check_refused(served, {name: quantize(good[1:]).data}, "but the model needs")
        check_refused(served, {name: good[:, ::2].to(torch.uint8)}, "not loaded as 4-bit")
        served.mxfp8_state.stream.finish()


def test_loading_code_that_threads_rebinds_and_changes_its_input(model):
    with loaded_model(model, quantization="mxfp8") as served:
        calls, head = [], served.lm_head.weight

        def unruly(weights):
            tensors = dict(weights)
            served.count = getattr(served, "count", 0) + 1
            head.data = tensors["lm_head.weight"].clone()
            with ThreadPoolExecutor(1) as pool:
                pool.submit(served.model.norm.weight.data.copy_, tensors[NORM].add_(1)).result()
            calls.append(tensors["check"])

        served.mxfp8_state.load_plain, good = unruly, tensors_of(model)
        new = {"lm_head.weight": 2 * good["lm_head.weight"], NORM: good[NORM].clone()}
        check_refused(served, new, "KeyError")
        bad_head = {"lm_head.weight": good["lm_head.weight"] / 0, "check": good[NORM]}
        check_refused(served, {**new, **bad_head}, "NaN")
        update(served, {**new, "check": good[NORM]})
        assert served.count == 1 and torch.equal(new[NORM], good[NORM])
        assert torch.equal(served.model.norm.weight, good[NORM] + 1)


def test_a_folder_that_changes_during_an_update(model, tmp_path):
    doubled = {name: 2 * tensor for name, tensor in tensors_of(model).items()}
    file = tmp_path / "model.safetensors"
    with loaded_model(model, quantization="mxfp8") as served:
        checkpoint = MappedCheckpoint(save(tmp_path, doubled))
        os.utime(file, ns=(1, 1))
        check_refused(served, {}, "written to while it was being read", checkpoint=checkpoint)

        checkpoint.close()

        with closing(MappedCheckpoint(tmp_path)) as checkpoint:
            writer = subprocess.Popen(["cp", model / "model.safetensors", file])
            time.sleep(0.3)
            update(served, {}, checkpoint=checkpoint)
        assert writer.wait(10) == 0 and torch.equal(served.model.norm.weight, doubled[NORM])

        checkpoint = MappedCheckpoint(save(tmp_path, doubled))
        update(served, tensors_of(model))
        file.unlink()
        update(served, {}, checkpoint=checkpoint)
        assert torch.equal(served.model.norm.weight, doubled[NORM])

        passes = iter([lambda: None, lambda: os.utime(file, ns=(2, 2))])

        def load(weights):
            next(passes)()
            served.mxfp8_state.load_plain(weights)

        transaction = Transaction(served, checkpoint=MappedCheckpoint(save(tmp_path, doubled)))
        with pytest.raises(Refused, match="written to"):
            transaction.load(served, [], load)
        assert transaction.written and not transaction.is_complete


@pytest.mark.parametrize("in_which_pass", [0, 1], ids=["dry-run", "write"])
def test_a_file_cut_short_without_a_lease_does_not_kill_the_process(
    model, tmp_path, monkeypatch, in_which_pass
):
    monkeypatch.setattr("fcntl.fcntl", Mock(side_effect=OSError))  # as on NFS
    file, passes = save(tmp_path, tensors_of(model)) / "model.safetensors", itertools.count()
    with loaded_model(model, quantization="mxfp8") as served:

        def load(weights):
            if next(passes) == in_which_pass:
                os.truncate(file, 100)
            served.mxfp8_state.load_plain(weights)

        with closing(MappedCheckpoint(tmp_path)) as checkpoint:
            transaction = Transaction(served, checkpoint=checkpoint)
            with pytest.raises(Refused, match=r"model\.safetensors was written to"):
                transaction.load(served, [], load)
        assert transaction.written == bool(in_which_pass)


def test_a_pipeline_stage_refuses_what_another_stage_will(model):
    other_stages = "model.layers.9.input_layernorm.weight"
    norm = tensors_of(model)[NORM]
    with loaded_model(model, quantization="mxfp8") as served:
        check_refused(
            served,
            {NORM: 2 * norm, other_stages: norm / 0},
            "Inf",
            ranks=RankScope(whole_model=False),
        )
        update(served, {other_stages: norm}, ranks=RankScope(whole_model=False))


def test_kv_cache_scales_are_checked_and_outlive_released_memory(tmp_path):
    model = architecture_checkpoint(tmp_path, "llama", {})
    scales = {f"{ATTENTION}.{kv}_scale": torch.tensor(0.5) for kv in "kv"}
    with loaded_model(model, quantization="mxfp8") as served:
        attention = served.model.layers[0].self_attn.attn
        for bad in (0.0, torch.nan):
            check_refused(served, {f"{ATTENTION}.k_scale": torch.tensor(bad)}, "must be positive")
        check_refused(served, scales, "recapture_cuda_graph", kv_scales_are_fixed=True)
        update(served, scales)
        attention.quant_method.process_weights_after_loading(attention)
        update(served, scales, kv_scales_are_fixed=True)
        release_and_resume(served)
        assert (attention.k_scale.item(), attention.v_scale.item()) == (0.5, 0.5)


@pytest.mark.parametrize("how", [{"has_saver": False}, {"tags": ()}], ids=["no saver", "refused"])
def test_an_update_stays_after_a_release_that_freed_nothing(tmp_path, how):
    path, norm = architecture_checkpoint(tmp_path, "llama", {}), "model.norm.weight"
    new = {norm: tensors_of(path)[norm] + 1}
    with loaded_model(path, quantization="mxfp8") as served:
        release_and_resume(served, meanwhile=lambda model: update(model, new), **how)
        assert torch.equal(served.get_parameter(norm), new[norm])


def test_nan_in_a_stack_that_would_wait_fails_its_own_request(tmp_path):
    kind = "qwen3_vl_moe-square_first"
    name = "model.language_model.layers.0.mlp.experts.gate_up_proj"
    path = more_models.save(more_models.build(kind), kind, tmp_path)
    with more_models.buildable(), loaded_model(path, quantization="mxfp8") as served:
        check_refused(served, {name: tensors_of(path)[name] * torch.nan}, "holds NaN")


def test_packed_bytes_are_not_handed_out_as_weights(tmp_path):
    path = architecture_checkpoint(tmp_path, "llama", {})
    with loaded_model(path, quantization="mxfp8") as served:
        assert served.get_weights_by_name(NORM, 2) == [1.0, 1.0]
        with pytest.raises(ValueError, match=r"k_proj\.weight is packed"):
            served.get_weights_by_name(K_PROJ, 2)


@pytest.mark.parametrize("quantized", [False, True], ids=["bf16", "mxfp8"])
@pytest.mark.parametrize("whole_model", [True, False])
def test_a_stack_of_the_wrong_size(model, quantized, whole_model):
    name = "model.layers.0.mlp.experts.down_proj"
    with loaded_model(model, quantization="mxfp8") as served:
        for shape, cause in [((4, 256, 128), "stacks 4 experts"), ((8, 256, 96), "needs")]:
            stack = {name: torch.ones(shape, dtype=torch.bfloat16)}
            sent = quantize_weights(stack) if quantized else stack
            check_refused(served, sent, cause, ranks=RankScope(whole_model=whole_model))


def test_weights_that_a_wrapper_has_hidden_from_the_model(model, monkeypatch):
    monkeypatch.setenv("MXFP8_IGNORE", "experts")
    with loaded_model(model, quantization="mxfp8") as served:
        block = served.model.layers[0].mlp
        block.experts = torch.nn.ModuleDict({"base_layer": block.experts})  # as LoRA does
        check_refused(served, tensors_of(model), r"layers\.0\.mlp\.experts.* is no weight")


def test_comparing_sees_shards_single_numbers_and_extras(tmp_path):
    path = architecture_checkpoint(tmp_path / "a", "llama", {"attention_bias": True})
    good = {**tensors_of(path), **{f"{ATTENTION}.{kv}_scale": torch.tensor(0.5) for kv in "kv"}}
    with loaded_model(save(tmp_path / "start", good, path), quantization="mxfp8") as served:

        def found(changes):
            tensors = {name: t for name, t in {**good, **changes}.items() if t is not None}
            return differences(served, save(tmp_path / "b", tensors))

        assert found({}) is None
        assert found({f"{ATTENTION}.k_proj.bias": None}).endswith(f"lacks {ATTENTION}.k_proj.bias")
        assert "differ" in found({f"{ATTENTION}.k_scale": torch.tensor(7.0)})
        assert "lacks" in found({f"{ATTENTION}.k_scale": None})
        assert "is no weight" in found({f"{ATTENTION}.q_norm.weight": good[NORM]})


NEW_ROPE = {"rope_parameters": {"rope_type": "llama3", "factor": 8.0, "rope_theta": 5e5}}
BY_LAYER = {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e6}}}


@pytest.mark.parametrize(
    ("started", "new", "differs"),
    [
        (NEW_ROPE, {"rope_theta": 500000, "rope_scaling": {"type": "llama3", "factor": 8}}, None),
        (NEW_ROPE, {"rope_theta": 5e5, "rope_scaling": None}, "rope_type"),
        (NEW_ROPE, {"rope_theta": 5e5, "rope_scaling": {"type": "yarn", "factor": 8}}, "yarn"),
        (BY_LAYER, {"rope_parameters": {"full_attention": {"rope_theta": 1e4}}}, "rope_theta"),
        ({"num_experts": 8}, {"text_config": {"num_local_experts": 4}}, "num_experts"),
        ({"n_group": 8}, {"n_group": 4}, "n_group"),
        ({"n_group": 8}, {"use_cache": False}, None),
    ],
)
def test_configs_of_another_architecture(started, new, differs):
    with pytest.raises(ValueError, match=differs) if differs else nullcontext():
        Architecture(started).check_config(new, "config.json")


def test_transposed_stacks_and_biases_update_or_are_refused(tmp_path):
    path, flags = gpt_oss_checkpoint(tmp_path / "a"), {"attention_backend": "triton"}
    new = {name: 1.5 * t if ".experts." in name else t for name, t in tensors_of(path).items()}
    fresh, _ = load(save(tmp_path / "b", new, path), quantization="mxfp8", **flags)
    bias = "model.layers.1.mlp.experts.down_proj_bias"
    with loaded_model(path, quantization="mxfp8", **flags) as model:
        check_refused(model, {**new, bias: new[bias] * torch.nan}, "down_proj_bias")
        q = quantize(new[stack := "model.layers.1.mlp.experts.gate_up_proj"])  # along its N
        check_refused(model, {stack: q.data, f"{stack}_scale": q.scales}, "experts")
        update(model, new)
        check_same(state(model), fresh)
        assert differences(model, tmp_path / "b") is None
