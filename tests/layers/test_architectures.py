"""Model classes whose naming or loading is unusual, against what SGLang alone loads for them."""

import pytest
import torch

from mxfp8_kernels import quantize, reference
from mxfp8_plugin.integration.layers.method import quantized_layers
from mxfp8_plugin.integration.loading.warm_up import warm_up
from support.layers import load, loaded_model, served_weights
from support.models import ARCHITECTURES, architecture_checkpoint, convert, gpt_oss_checkpoint


def check(served, upstream):
    values, quantized = served
    for name, want in upstream.items():
        if name.rpartition(".")[0] in quantized and name.endswith("weight"):
            want = quantize(want).dequantize()
        assert torch.equal(values[name], want), name
    return quantized


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_online_and_converted_hold_the_upstream_weights_quantized(tmp_path, kind):
    sizes, count = ARCHITECTURES[kind]
    path = architecture_checkpoint(tmp_path / "bf16", kind, sizes)
    upstream, _ = load(path)
    online = check(load(path, quantization="mxfp8"), upstream)
    assert len(online) == count
    assert check(load(convert(path, tmp_path / "mxfp8")), upstream) == online


@pytest.mark.parametrize("kind", ["gemma2", "persimmon"])
def test_layers_are_left_out_by_their_true_names(tmp_path, monkeypatch, kind):
    path = architecture_checkpoint(tmp_path / "bf16", kind, ARCHITECTURES[kind][0])
    upstream, _ = load(path)
    converted = check(load(convert(path, tmp_path / "mxfp8", "--keep-first", "1")), upstream)
    monkeypatch.setenv("MXFP8_IGNORE", "layers.0")
    assert check(load(path, quantization="mxfp8"), upstream) == converted
    assert sorted(name.split(".")[2] for name in converted) == ["1"] * 4


def test_a_layer_whose_stored_name_is_unknown_follows_what_arrives(tmp_path, monkeypatch):
    path = architecture_checkpoint(tmp_path / "bf16", "phi3", {})
    monkeypatch.setattr("mxfp8_plugin.policy.coverage.Coverage._find", lambda *_: [])
    quantized = check(load(convert(path, tmp_path / "mxfp8", "--ignore", "mlp")), load(path)[0])
    assert {name.rpartition(".")[2] for name in quantized} == {"qkv_proj", "o_proj"}


def test_experts_that_the_model_restacks_stay_unquantized(tmp_path):
    sizes = {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 64,
        "head_dim": 32,
    }
    path = architecture_checkpoint(tmp_path, "afmoe", sizes)
    with loaded_model(path, quantization="mxfp8") as model:
        assert model.model.layers[1].mlp.w1.dtype == torch.bfloat16
        assert "model.layers.1.self_attn.o_proj" in served_weights(model)[1]


def test_gpt_oss_loads_its_transposed_stacks_and_biases(tmp_path):
    path, flags = gpt_oss_checkpoint(tmp_path), {"attention_backend": "triton"}
    upstream, _ = load(path, moe_runner_backend="triton", **flags)
    assert upstream["model.layers.1.mlp.experts.w2_weight_bias"].all()
    assert "model.layers.1.mlp.experts" in check(
        load(path, quantization="mxfp8", **flags), upstream
    )


def test_a_layer_whose_loader_the_model_replaces_stays_unquantized(tmp_path, monkeypatch):
    from sglang.srt.models.llama import LlamaMLP

    def build(self, *args, build=LlamaMLP.__init__, **kwargs):
        build(self, *args, **kwargs)
        self.down_proj.weight.weight_loader = lambda param, tensor: param.data.copy_(tensor)

    monkeypatch.setattr(LlamaMLP, "__init__", build)
    path = architecture_checkpoint(tmp_path, "llama", {})
    assert len(check(load(path, quantization="mxfp8"), load(path)[0])) == 6


WITH_EXPERTS = {
    # It tells top_k to its router only.
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "num_key_value_heads": 4},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64},
}


@pytest.mark.parametrize("kind", [*ARCHITECTURES, *WITH_EXPERTS])
def test_the_gpus_warm_up_runs_every_kind_of_layer(tmp_path, monkeypatch, kind):
    monkeypatch.setenv("MXFP8_COMPUTE", "folded")
    path = architecture_checkpoint(tmp_path, kind, WITH_EXPERTS.get(kind) or ARCHITECTURES[kind][0])
    ran, matmul = set(), reference.matmul
    monkeypatch.setattr(reference, "matmul", lambda x, w, *e: ran.add(w.shape) or matmul(x, w, *e))
    with loaded_model(path, quantization="mxfp8") as model:
        warm_up(model, torch.bfloat16, "cpu")
        methods = [method for _, _, method in quantized_layers(model)]
        assert ran == {weight.packed().shape for method in methods for weight in method.weights}
