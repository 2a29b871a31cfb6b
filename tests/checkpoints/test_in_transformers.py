"""What `mxfp8 quantize` writes loads rightly in transformers, or one of the two refuses it."""

import pytest
import torch
import transformers

from mxfp8_kernels import quantize
from support import more_models, zoo
from support.models import SIZES

MIXTRAL_LIKE = ["qwen3_moe", "mixtral", "qwen3_5_moe"]
WHOLE_STACKS = ["granitemoe", "gpt_oss", "llama4", "qwen3_vl_moe"]
TOWER = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}


def saved(name, folder):
    if name == "gemma3_vision":
        text = {**SIZES, "head_dim": 32}
        config = transformers.Gemma3Config(
            text_config=text, vision_config=TOWER, mm_tokens_per_image=4
        )
        model = zoo.seeded(transformers.Gemma3ForConditionalGeneration, config)
    else:
        model = more_models.build(name)
    return model, more_models.save(model, name, folder)


def loaded(model, folder, dialect):
    config = transformers.CompressedTensorsConfig(dequantize=True)
    options = {"quantization_config": config} if dialect == "compressed-tensors" else {}
    return type(model).from_pretrained(folder, **options).state_dict()


def is_for_transformers(report):
    assert ("transformers" in report["loads_in"]) != ("transformers" in report["does_not_load_in"])
    return "transformers" in report["loads_in"]


def check_right(model, got, kept):
    kept += r"|vis|projector|in_proj_[ab]\b"
    want, rounded = model.state_dict(), zoo.rounded(model, kept).state_dict()
    for name, tensor in want.items():
        is_rounded = "in_proj_qkv" in name or "in_proj_z" in name
        expected = quantize(tensor).dequantize() if is_rounded else rounded[name]
        assert torch.equal(got[name].float(), expected), name


@pytest.fixture(autouse=True)
def dequantized_as_on_a_cpu(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)


@pytest.mark.parametrize("dialect", ["mxfp8", "compressed-tensors"])
@pytest.mark.parametrize("name", ["llama", "qwen2_5_vl", "gemma3_vision", "qwen3_5"])
def test_dense_models_and_their_towers(mxfp8, tmp_path, name, dialect):
    model, path = saved(name, tmp_path / "bf16")
    assert is_for_transformers(mxfp8("quantize", path, tmp_path / "out", "--dialect", dialect))
    check_right(model, loaded(model, tmp_path / "out", dialect), "nothing")


@pytest.mark.parametrize("name", MIXTRAL_LIKE)
def test_experts_that_transformers_stacks_as_it_loads(mxfp8, tmp_path, name):
    model, path = saved(name, tmp_path / "bf16")
    assert is_for_transformers(mxfp8("quantize", path, tmp_path / "out"))
    check_right(model, loaded(model, tmp_path / "out", "mxfp8"), "nothing")
    dialect = "compressed-tensors"
    assert not is_for_transformers(
        mxfp8("quantize", path, tmp_path / "other", "--dialect", dialect)
    )
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        loaded(model, tmp_path / "other", dialect)


@pytest.mark.parametrize("name", WHOLE_STACKS)
def test_whole_stacks_never_load_without_their_scales(mxfp8, tmp_path, name):
    model, path = saved(name, tmp_path / "bf16")
    assert not is_for_transformers(mxfp8("quantize", path, tmp_path / "out"))
    with pytest.raises(ValueError, match="scale_fmt"):
        loaded(model, tmp_path / "out", "mxfp8")
    if name == "llama4":
        return
    arguments = "quantize", path, tmp_path / "other", "--dialect", "compressed-tensors"
    assert "--ignore experts" in mxfp8(*arguments, status=1)["error"]
    if name != "gpt_oss":  # which has nothing else to quantize
        mxfp8(*arguments, "--ignore", "experts")
        check_right(model, loaded(model, tmp_path / "other", arguments[-1]), r"\.experts\.")


def test_llama_4_in_compressed_tensors_has_its_experts_one_by_one(mxfp8, tmp_path):
    model, path = saved("llama4", tmp_path / "bf16")
    arguments = "quantize", path, tmp_path / "out", "--dialect", "compressed-tensors"
    assert "quantize all experts" in mxfp8(*arguments, "--keep-last", "1", status=1)["error"]
    assert is_for_transformers(mxfp8(*arguments))
    name = "language_model.model.layers.1.feed_forward.experts"
    got = loaded(model, tmp_path / "out", arguments[-1])[f"{name}.3.up_proj.weight"]
    want = model.state_dict()[f"{name}.gate_up_proj"][3, :, 96:].T
    assert torch.equal(got.float(), quantize(want).dequantize())


def test_modelopt_stops_transformers_and_never_loads_without_its_scales(mxfp8, tmp_path):
    model, path = saved("llama", tmp_path / "bf16")
    assert not is_for_transformers(
        mxfp8("quantize", path, tmp_path / "out", "--dialect", "modelopt")
    )
    with pytest.raises(ValueError, match="scale_fmt"):
        loaded(model, tmp_path / "out", "modelopt")


@pytest.mark.parametrize("dialect", ["mxfp8", "modelopt"])
@pytest.mark.parametrize("name", ["qwen2_5_vl", *MIXTRAL_LIKE, *WHOLE_STACKS])
def test_dequantized_checkpoints_load_whatever_form_their_experts_had(
    mxfp8, tmp_path, name, dialect
):
    model, path = saved(name, tmp_path / "bf16")
    mxfp8("quantize", path, tmp_path / "out", "--dialect", dialect)
    mxfp8("dequantize", tmp_path / "out", tmp_path / "back")
    kept = "self_attn" if name == "gpt_oss" else "nothing"
    check_right(model, loaded(model, tmp_path / "back", None), kept)
