"""Models that treat a layer's weight as their own. Each serves, or stops with the layer named."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from sglang.srt.models.llama import LlamaForCausalLM, LlamaMLP

from mxfp8_plugin.integration.layers.method import quantized_layers
from support import zoo
from support.models import SIZES, convert
from support.runner import error, reference_logprobs, running, served_logprobs
from support.zoo import TOLERANCE

DOWN = r"model\.layers\.0\.mlp\.down_proj"
READ = rf"{DOWN}\.weight is quantized, but the model reads it directly.*MXFP8_IGNORE=down_proj"
pytestmark = pytest.mark.usefixtures("weight_only")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = zoo.build("llama")
    return model, zoo.save(model, "llama", tmp_path_factory.mktemp("llama"))


def logprobs(path, **flags):
    with running(path, quantization="mxfp8", dtype="float32", **flags) as runner:
        return served_logprobs(runner)


def check_serves(llama, kept):
    model, path = llama
    assert error(logprobs(path), reference_logprobs(zoo.rounded(model, kept))) < TOLERANCE


def after(monkeypatch, owner, name, then):
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda self, *a, **k: (original(self, *a, **k), then(self))[0])


def with_down_proj(monkeypatch, down):
    def forward(self, x, *args, **kwargs):
        return down(self.down_proj, self.act_fn(self.gate_up_proj(x)[0]))

    monkeypatch.setattr(LlamaMLP, "forward", forward)


@pytest.mark.parametrize("serialized", [False, True])
def test_an_architecture_that_only_transformers_knows_serves(tmp_path, serialized):
    config = transformers.SmolLM3Config(**SIZES, attention_bias=True)
    model = zoo.seeded(transformers.SmolLM3ForCausalLM, config)
    path = zoo.save(model, "smollm3", tmp_path / "bf16", served="float32")
    path = convert(path, tmp_path / "mxfp8") if serialized else path
    with running(path, quantization="mxfp8", dtype="float32") as runner:
        assert type(runner.model).__name__ == "TransformersForCausalLM"
        assert len(list(quantized_layers(runner.model))) == 14
        assert error(served_logprobs(runner), reference_logprobs(zoo.rounded(model))) < TOLERANCE


READERS = {
    "cast": lambda layer, x: F.linear(x, layer.weight.to(x.dtype)),
    "view of data": lambda layer, x: x @ layer.weight.data.t().float(),
    "product": lambda layer, x: F.linear(x, layer.weight),
    "copy": lambda layer, x: x @ torch.empty(layer.weight.shape).copy_(layer.weight).T,
    "address": lambda layer, x: (layer.weight.data_ptr(), layer(x)[0])[1],
}


@pytest.mark.parametrize("how", READERS)
def test_a_forward_pass_that_reads_the_weight_stops_and_the_advice_works(llama, monkeypatch, how):
    with_down_proj(monkeypatch, READERS[how])
    with pytest.raises(ValueError, match=READ):
        logprobs(llama[1])
    monkeypatch.setenv("MXFP8_IGNORE", "down_proj")
    check_serves(llama, kept="down_proj")


def test_a_weight_derived_after_loading_stops_start_up(llama, monkeypatch):
    def derive(model):
        model.absorbed = model.model.layers[0].mlp.down_proj.weight.unflatten(0, (4, -1)).float()

    after(monkeypatch, LlamaForCausalLM, "load_weights", derive)
    with pytest.raises(ValueError, match=READ), running(llama[1], quantization="mxfp8"):
        pass


@pytest.mark.parametrize("keep", [lambda w: w, lambda w: w.view(-1), lambda w: [w.data]])
def test_a_weight_kept_from_the_start_stops_start_up(llama, monkeypatch, keep):
    after(monkeypatch, LlamaMLP, "__init__", lambda m: setattr(m, "w", keep(m.down_proj.weight)))
    with pytest.raises(ValueError, match=READ), running(llama[1], quantization="mxfp8"):
        pass


def test_a_layer_cast_as_it_is_built_stays_unquantized(llama, monkeypatch):
    after(monkeypatch, LlamaMLP, "__init__", lambda mlp: mlp.down_proj.float())
    check_serves(llama, kept="down_proj")


def test_a_layer_cast_after_loading_stops_start_up(llama, monkeypatch):
    after(
        monkeypatch,
        LlamaForCausalLM,
        "load_weights",
        lambda m: m.model.layers[0].mlp.down_proj.float(),
    )
    with pytest.raises(ValueError, match=f"{DOWN} is quantized, but the model replaces or casts"):
        logprobs(llama[1])


def test_activations_cast_to_the_weights_type_name_the_layer(llama, monkeypatch):
    with_down_proj(monkeypatch, lambda layer, x: layer(x.to(layer.weight.dtype))[0])
    with pytest.raises(ValueError, match=f"{DOWN}: x is torch.float8_e4m3fn"):
        logprobs(llama[1])


def test_looking_at_a_weights_form_is_no_reading(llama, monkeypatch):
    def down(layer, x):
        weight = layer.weight
        assert (weight.dtype, weight.device) == (torch.float8_e4m3fn, x.device)
        assert weight.data.shape == (128, 256) and not weight.t().is_contiguous()
        return layer(x)[0]

    with_down_proj(monkeypatch, down)
    check_serves(llama, kept=None)
