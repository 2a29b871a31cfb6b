"""DeepSeek-V3 and its kin: latent attention, routed scaling, shared experts, prediction heads."""

import pytest
import torch
from safetensors.torch import save_file

from mxfp8_kernels import quantize
from mxfp8_kernels.core.device import Device
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.layers.method import quantized_layers
from mxfp8_plugin.integration.loading.finalize import finalize_layers
from mxfp8_plugin.integration.updates.transaction import Refused
from mxfp8_plugin.trainer import quantize_weights
from support import zoo
from support.additions import add_prediction_head
from support.layers import load, loaded_model, update
from support.models import convert
from support.runner import (
    SEQUENCES,
    error,
    reference_logprobs,
    running,
    served_logprobs,
)
from support.updates import tensors_of
from support.zoo import TOLERANCE

MXFP8 = {"quantization": "mxfp8", "dtype": "float32"}
ATTENTION = "model.layers.0.self_attn"
pytestmark = pytest.mark.usefixtures("weight_only")


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    """With two layers of experts."""
    model = zoo.build("deepseek_v3", first_k_dense_replace=0)
    return model, zoo.save(model, "deepseek_v3", tmp_path_factory.mktemp("deepseek"))


def check(runner, model, kept="kv_b_proj"):
    want = reference_logprobs(zoo.rounded(model, kept))
    assert error(served_logprobs(runner), want) < TOLERANCE
    assert error(served_logprobs(runner, SEQUENCES[-1:]), want[-1:]) < TOLERANCE


def test_a_checkpoint_whose_kv_b_proj_is_mxfp8_has_it_decoded(deepseek, tmp_path):
    model, path = deepseek
    tensors = tensors_of(convert(path, tmp_path / "mxfp8"))
    for name in [name for name in tensors if "kv_b_proj" in name]:
        q = quantize(tensors[name])
        tensors.update({name: q.data, f"{name}_scale_inv": q.scales})
    for file in (tmp_path / "mxfp8").glob("model*"):
        file.unlink()
    save_file(tensors, tmp_path / "mxfp8" / "model.safetensors")
    with running(tmp_path / "mxfp8", dtype="float32") as runner:
        check(runner, model, kept="nothing")


@pytest.mark.parametrize("part", ["q_a_proj", "kv_a_proj_with_mqa"])
def test_half_of_the_joined_projections_waits_for_the_other(deepseek, monkeypatch, part):
    name, path = f"{ATTENTION}.{part}.weight", deepseek[1]
    with loaded_model(path, **MXFP8) as model:
        with pytest.raises(Refused, match=f"{name} holds NaN"):
            update(model, {name: tensors_of(path)[name] * torch.nan})
        assert not update(model, {name: 2 * tensors_of(path)[name]}).written
        with pytest.raises(ValueError, match=f"{name} came without .*_proj.*, which it is joined"):
            model.mxfp8_state.stream.finish()
    monkeypatch.setenv("MXFP8_IGNORE", part)
    with pytest.raises(ValueError, match=f"{part} is ignored but"):
        load(path, **MXFP8)


@pytest.mark.parametrize("at_a_time", [1, 10, 1000])
def test_a_trainers_push_reaches_the_absorbed_weights(deepseek, tmp_path, at_a_time):
    other = zoo.build("deepseek_v3", seed=1, first_k_dense_replace=0)
    pushed = quantize_weights(tensors_of(zoo.save(other, "deepseek_v3", tmp_path)))
    with running(deepseek[1], **MXFP8) as runner:
        pushed, name = dict(pushed), f"{ATTENTION}.kv_a_proj_with_mqa.weight"
        half = {key: pushed[key] for key in pushed if key.startswith(f"{ATTENTION}.q_a_proj")}
        with pytest.raises(Refused, match="NaN"):  # and nothing of it may stay behind
            update(runner.model, {**half, name: torch.full(pushed[name].shape, torch.nan)})
        for first in range(0, len(pushed), at_a_time):
            update(runner.model, list(pushed.items())[first : first + at_a_time])
        runner.model.mxfp8_state.stream.finish()
        check(runner, other)


def test_routed_scaling_is_applied_once_in_quantized_and_plain_experts(deepseek, monkeypatch):
    monkeypatch.setenv("MXFP8_IGNORE", "layers.1.mlp.experts")
    with running(deepseek[1], **MXFP8) as runner:
        check(runner, deepseek[0], kept=r"kv_b_proj|layers\.1\.mlp\.experts")


def test_on_cuda_the_model_leaves_routed_scaling_to_us(deepseek, monkeypatch):
    get = compat.get
    monkeypatch.setattr(compat, "get", lambda key: (lambda: True) if key == "is_cuda" else get(key))
    with running(deepseek[1], **MXFP8) as runner, monkeypatch.context() as patch:
        for layer in runner.model.model.layers:  # as its code for CUDA does
            patch.setattr(layer.mlp, "routed_scaling_factor", 1.0)
        check(runner, deepseek[0])


def test_where_nobody_knows_who_scales_the_experts_are_refused(deepseek):
    with loaded_model(deepseek[1], **MXFP8) as model:
        model.mxfp8_state.device = Device("xpu", "an XPU")
        with pytest.raises(ValueError, match=r"0\.mlp\.experts: on an XPU.* routed scaling"):
            finalize_layers(model, model.quant_config)


@pytest.mark.parametrize(
    ("name", "option"), [("nemotron_h", "routed_scaling_factor=2.5"), ("minimax_m3", "gemm1_alpha")]
)
def test_plain_experts_that_the_cpu_would_get_wrong_are_refused(
    tmp_path, monkeypatch, name, option
):
    monkeypatch.setenv("MXFP8_IGNORE", "experts")
    path, flags = zoo.save(zoo.build(name), name, tmp_path), zoo.KINDS[name].flags
    with pytest.raises(ValueError, match=rf"\.experts stays unquantized.* ignore {option}"):
        load(path, **MXFP8, **flags)


@pytest.mark.parametrize("serialized", [False, True])
@pytest.mark.parametrize(
    "ignored", [None, "shared_experts", "shared_experts.down_proj", "layers.1.mlp.experts"]
)
def test_a_shared_expert_joins_the_routed_ones_only_in_their_format(
    deepseek, tmp_path, monkeypatch, ignored, serialized
):
    model, path = deepseek
    if serialized:
        path = convert(path, tmp_path / "mxfp8", *(["--ignore", ignored] if ignored else []))
    else:
        monkeypatch.setenv("MXFP8_IGNORE", ignored or "")
    with running(path, enforce_shared_experts_fusion=True, **MXFP8) as runner:
        assert runner.model.model.layers[0].mlp.experts.num_experts == (8 if ignored else 9)
        check(runner, model, kept=f"kv_b_proj|{ignored}")


def test_the_load_balancer_moves_an_experts_scales_with_it(deepseek, compute):
    with loaded_model(deepseek[1], **MXFP8) as model:
        weights = model.model.layers[1].mlp.experts.quant_method.weights
        before = [weight.packed().dequantize() for weight in weights]
        for tensor in model.routed_experts_weights_of_layer[1]:
            tensor.view(torch.uint8).copy_(tensor.view(torch.uint8).roll(1, 0))
        for weight, values in zip(weights, before, strict=True):
            assert torch.equal(weight.packed().dequantize(), values.roll(1, 0))


def test_an_update_is_refused_though_the_model_hides_the_loaders_error(tmp_path):
    path = zoo.save(zoo.build("minimax_m3"), "minimax_m3", tmp_path)
    with loaded_model(path, **MXFP8) as model:
        for name in (f"{ATTENTION}.o_proj.weight", "model.norm.weight"):
            with pytest.raises(Refused, match="NaN"):
                update(model, {name: tensors_of(path)[name] * torch.nan})


@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe"])
@pytest.mark.parametrize("stored", ["online", "mxfp8", "bfloat16"])
def test_a_prediction_head_is_served_as_it_is_stored(tmp_path, name, stored):
    path = add_prediction_head(zoo.save(zoo.build(name), name, tmp_path / "bf16"))
    upstream, _ = load(path, draft=True)
    flags = {"speculative_draft_model_quantization": "mxfp8"} if stored == "online" else {}
    if stored != "online":
        path = convert(path, tmp_path / "mxfp8", *["--ignore", "layers.2"] * (stored == "bfloat16"))
    values, quantized = load(path, draft=True, **flags)
    assert ("model.decoder.mlp.experts" in quantized) == bool(quantized) == (stored != "bfloat16")
    for key in (key for key in upstream if "embed_tokens" not in key and "lm_head" not in key):
        is_rounded = key.rpartition(".")[0] in quantized and key.endswith("weight")
        want = quantize(upstream[key]).dequantize() if is_rounded else upstream[key]
        assert torch.equal(values[key], want), key
    with loaded_model(path, draft=True, **flags) as draft:
        assert draft.lm_head.weight.dtype == torch.bfloat16
        assert all("decoder" in layer for layer, _, _ in quantized_layers(draft))
