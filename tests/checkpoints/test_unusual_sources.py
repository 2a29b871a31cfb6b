"""Valid checkpoints that differ from a plain causal language model, and unusual hosts."""

import pytest
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from mxfp8_plugin.checkpoint.completeness import missing_tensors
from mxfp8_plugin.trainer import quantize_weights
from support.dialects import edit_json, edit_tensors


def without(folder, *words):
    def drop(tensors):
        for name in [name for name in tensors if any(word in name for word in words)]:
            del tensors[name]

    edit_tensors(folder, drop)


def test_an_embedding_model_needs_no_head(mxfp8, source, tmp_path):
    """Such checkpoints keep the architecture and the untied head of their base model's config."""
    without(source, "lm_head")
    assert "lacks lm_head.weight" in mxfp8("inspect", source, status=1)["faults"][0]
    (source / "modules.json").write_text("[]")
    (note,) = mxfp8("quantize", source, tmp_path / "out")["notes"]
    assert "lm_head.weight" in note and mxfp8("inspect", tmp_path / "out")["faults"] == []
    without(source, "model.norm")
    assert "model.norm.weight" in mxfp8("inspect", source, status=1)["faults"][0]


@pytest.mark.parametrize("architecture", ["DFlashDraftModel", "Qwen3MoeForCausalLMEagle3"])
def test_a_draft_needs_no_embedding_or_head(mxfp8, source, tmp_path, architecture):
    edit_json(source / "config.json", lambda config: config.update(architectures=[architecture]))
    without(source, "lm_head", "embed_tokens")
    assert mxfp8("quantize", source, tmp_path / "out")["quantized"]
    without(source, "layers.1.")
    assert "lacks layer 1" in mxfp8("inspect", source, status=1)["faults"][0]


def test_a_drafts_only_layer_needs_no_number():
    config = {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
    shapes = {"midlayer.mlp.up_proj.weight": (64, 32)}
    assert missing_tensors(config, shapes).language_model == []


def test_vision_experts_may_be_stored_among_the_text_experts():
    model_class = transformers.Ernie4_5_VLMoeForConditionalGeneration
    text = {"num_hidden_layers": 2, "moe_num_experts": 2, "moe_k": 1}
    config = model_class.config_class(
        text_config=text, vision_config={"depth": 1}, architectures=[model_class.__name__]
    )
    with torch.device("meta"):
        model = model_class(config)
    saved = revert_weight_conversion(model, model.state_dict())
    shapes = {name: tensor.shape for name, tensor in saved.items()}
    assert missing_tensors(config.to_dict(), shapes).nothing
    no_experts = {name: shape for name, shape in shapes.items() if ".experts." not in name}
    assert missing_tensors(config.to_dict(), no_experts).language_model


@pytest.mark.parametrize("leaf", ["in_proj_weight", "out_proj"])
def test_a_bare_parameter_is_not_taken_for_a_linear_layer(mxfp8, source, tmp_path, leaf):
    """No reader would pair it with its scales, so the output could not be loaded."""
    extra = {f"model.layers.0.mixer.{leaf}": torch.ones(32, 32, dtype=torch.bfloat16)}
    edit_tensors(source, lambda tensors: tensors.update(extra))
    mxfp8("quantize", source, tmp_path / "out")
    assert mxfp8("inspect", tmp_path / "out")["faults"] == []
    assert dict(quantize_weights(extra, config={})).keys() == extra.keys()


def test_the_converter_runs_on_a_host_with_an_intel_gpu(mxfp8, model, tmp_path, monkeypatch):
    monkeypatch.setattr("mxfp8_plugin.cli.console.chosen_device", lambda _: torch.device("xpu:0"))
    assert mxfp8("quantize", model, tmp_path / "out")["device"] == "cpu"


def test_a_nested_text_config_may_be_no_object(mxfp8, source):
    edit_json(source / "config.json", lambda c: c.update(text_config={"text_config": "base"}))
    assert mxfp8("inspect", source)["faults"] == []
