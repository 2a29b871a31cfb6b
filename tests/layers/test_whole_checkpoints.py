"""Start-up, a reload, `quantize` and `inspect` agree on what a whole checkpoint is."""

import json
import random
import re
import shutil
from contextlib import closing

import pytest
import torch
from safetensors.torch import load_file, save_file
from sglang.srt.models.llama import LlamaMLP

from mxfp8_plugin.checkpoint.completeness import missing_tensors
from mxfp8_plugin.checkpoint.manifest import read_manifest
from mxfp8_plugin.checkpoint.mapped import MappedCheckpoint
from mxfp8_plugin.integration.updates.transaction import Refused, UpdateSource
from support import dialects, more_models, zoo
from support.additions import add_prediction_head
from support.layers import load, loaded_model, release_and_resume, served_weights, update
from support.models import convert
from support.updates import save, tensors_of

INDEX = "model.safetensors.index.json"


def sharded(source, folder, with_index):
    """In three files, with a weight and its scales in different ones."""
    folder.mkdir()
    shutil.copy(source / "config.json", folder)
    tensors = tensors_of(source)
    files = {name: f"model-{i % 3 + 1:05}-of-00003.safetensors" for i, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: t for name, t in tensors.items() if files[name] == file}, folder / file)
    if with_index:
        (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    return folder


def edit(file, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    change(tensors)
    save_file(tensors, file)


def other_values(tensor):
    return tensor.view(torch.uint8).flip(-1).view(tensor.dtype).flip(0).contiguous()


def remove_tensor(rng, folder, file, name):
    edit(file, lambda tensors: tensors.pop(name))
    if (folder / INDEX).exists() and rng.random() < 0.5:
        dialects.edit_json(folder / INDEX, lambda index: index["weight_map"].pop(name))
    return re.escape(name.removesuffix("_scale_inv"))


def remove_file(rng, folder, file, name):
    file.unlink()
    return f"{file.name} is missing|number {int(file.name[6:11])} of the series"


def repeat_tensor(rng, folder, file, name):
    tensor, alike = load_file(file)[name].clone(), rng.random() < 0.5
    other = rng.choice([path for path in sorted(folder.glob("model-*")) if path != file])
    edit(other, lambda tensors: tensors.update({name: tensor if alike else other_values(tensor)}))
    return None if alike else re.escape(name)


def repeat_file(rng, folder, file, name):
    copy = rng.choice(["z-old.safetensors", f"{file.stem} (1).safetensors", "a.safetensors"])
    save_file({name: other_values(t) for name, t in load_file(file).items()}, folder / copy)


def outcomes(mxfp8, folder, good, scratch, flags):
    """By entry point, its error or else the weights that it leads to."""

    def served(path):
        try:
            return load(path, **flags)[0]
        except ValueError as error:
            return str(error)

    def reloaded():
        with loaded_model(good, "dummy", **flags) as model:
            try:
                with closing(MappedCheckpoint(folder)) as checkpoint:
                    update(model, {}, checkpoint=checkpoint, source=UpdateSource.DISK)
            except (Refused, ValueError) as error:
                return str(error)
            return served_weights(model)[0]

    found = {"start-up": served(folder), "reload": reloaded()}
    found["inspect"] = " ".join(mxfp8("inspect", folder, status=None)["faults"]) or None
    if "quantization_config" not in (folder / "config.json").read_text():
        found["quantize"] = mxfp8("quantize", folder, scratch, status=None).get("error") or served(
            scratch
        )
    return found


def check_right(got, want, where):
    assert got is None or not isinstance(got, str), (where, got)
    assert got is None or all(torch.equal(got[name], want[name]) for name in want), where


KINDS = ["llama-tied", "qwen3", "qwen3_moe", "deepseek_v3", "granitemoe", "gpt_oss", "qwen3_5"]


@pytest.mark.parametrize("kind", KINDS)
def test_one_tensor_or_file_removed_or_repeated(mxfp8, tmp_path, kind):
    rng, flags = random.Random(kind), {"quantization": "mxfp8", **more_models.flags(kind)}
    bf16 = more_models.save(more_models.build(kind), kind, tmp_path / "bf16")
    sources = [bf16, convert(bf16, tmp_path / "mxfp8")]
    with more_models.buildable():
        want, _ = load(bf16, **flags)
        for step, damage in enumerate(
            [remove_file, repeat_file, repeat_tensor, *[remove_tensor] * 4]
        ):
            source = rng.choice(sources)
            folder = sharded(source, tmp_path / str(step), with_index=rng.random() < 0.5)
            file = rng.choice(sorted(folder.glob("model-*")))
            name = rng.choice([name for name in sorted(load_file(file)) if "visual" not in name])
            cause = damage(rng, folder, file, name)
            for entry, got in outcomes(
                mxfp8, folder, source, tmp_path / f"{step}-out", flags
            ).items():
                if cause is None:
                    check_right(got, want, (entry, name))
                else:
                    assert isinstance(got, str) and re.search(cause, got), (entry, cause, got)


@pytest.mark.parametrize("kind", ["deepseek_v3", "mixtral", "nemotron_h", "qwen2_moe", "llama4"])
def test_the_headers_alone_miss_no_tensor(tmp_path, kind):
    path = more_models.save(more_models.build(kind), kind, tmp_path)
    config, shapes = read_manifest(path).config, read_manifest(path).shapes()
    assert missing_tensors(config, shapes) == ([], [], True)
    for name in shapes:
        missing = missing_tensors(config, {n: shape for n, shape in shapes.items() if n != name})
        role = name.rpartition(".")[2].replace("gate_up", "gate")
        assert any(
            found == name or found.startswith(role) for found in [*missing[0], *missing[1]]
        ), name


def without(pattern):
    return lambda tensors: [tensors.pop(n) for n in list(tensors) if re.search(pattern, n)]


@pytest.mark.parametrize("known", [True, False], ids=["known to transformers", "unknown"])
@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("lm_head", r"lm_head\.weight"),
        ("embed_tokens", "embed"),
        (r"layers\.1\.", r"layers\.1\.|layer 1"),
        (r"1\.mlp\.experts\.7\.", r"layers\.1\.mlp\.experts\.7"),
    ],
)
def test_a_part_of_the_model_is_missing(
    mxfp8, model, source, tmp_path, monkeypatch, pattern, cause, known
):
    if not known:
        monkeypatch.setattr("mxfp8_plugin.checkpoint.skeleton._build", lambda _: None)
    dialects.edit_tensors(source, without(pattern))
    found = outcomes(mxfp8, source, model, tmp_path / "out", {"quantization": "mxfp8"})
    assert [entry for entry, got in found.items() if not re.search(f"lacks.*({cause})", got)] == []


@pytest.mark.parametrize("kind", ["llama", "llama-tied"])
def test_an_index_may_list_a_head_that_no_file_holds_only_if_it_is_tied(mxfp8, tmp_path, kind):
    path = zoo.save(zoo.build(kind), kind, tmp_path)
    dialects.edit_tensors(path, without("lm_head"))
    names = dict.fromkeys([*tensors_of(path), "lm_head.weight"], "model.safetensors")
    (path / INDEX).write_text(json.dumps({"weight_map": names}))
    errors = mxfp8("inspect", path, status=int(kind == "llama"))["faults"]
    assert ["lm_head.weight is listed" in failure for failure in errors] == [True] * (
        kind == "llama"
    )


def test_a_tied_head_that_sglangs_class_builds_apart_gets_the_embedding(source):
    dialects.edit_tensors(source, without("lm_head"))
    dialects.edit_json(
        source / "config.json", lambda config: config.update(tie_word_embeddings=True)
    )
    with loaded_model(source, quantization="mxfp8") as served:
        embedding = tensors_of(source)[name := "model.embed_tokens.weight"]
        assert torch.equal(served.lm_head.weight, embedding)
        update(served, {name: 2 * embedding})
        assert torch.equal(served.lm_head.weight, 2 * embedding)


def test_vectors_that_only_sglang_has_keep_their_values_and_a_matrix_stops(tmp_path, monkeypatch):
    path, extras = zoo.save(zoo.build("llama"), "llama", tmp_path), {}

    def build(self, *args, build=LlamaMLP.__init__, **kwargs):
        build(self, *args, **kwargs)
        for name, values in extras.items():
            self.register_parameter(name, torch.nn.Parameter(values.clone(), False))

    monkeypatch.setattr(LlamaMLP, "__init__", build)
    extras.update(gain=torch.full((8,), 3.0), bias=torch.randn(8))
    for load_format in ("auto", "dummy"):
        with loaded_model(path, load_format, quantization="mxfp8") as served:
            mlp = served.model.layers[1].mlp
            assert load_format == "dummy" or ((mlp.gain == 3).all() and (mlp.bias == 0).all())
            release_and_resume(served)
            update(served, tensors_of(path))
            assert (mlp.gain == 3).all() and (mlp.bias == 0).all()
            update(served, {}, checkpoint=MappedCheckpoint(path))
    extras.update(table=torch.ones(8, 8))
    with pytest.raises(ValueError, match=r"got no weights: .* lacks model\.layers\.0\.mlp\.table"):
        load(path, quantization="mxfp8")


def test_a_reload_needs_no_tower_and_start_up_does(mxfp8, tmp_path):
    path = more_models.save(more_models.build("qwen3_vl"), "qwen3_vl", tmp_path / "whole")
    text = save(
        tmp_path / "text", {n: t for n, t in tensors_of(path).items() if "visual" not in n}, path
    )
    assert "the language model is whole" in mxfp8("inspect", text)["notes"][0]
    with loaded_model(path, quantization="mxfp8") as served:
        assert update(served, {}, checkpoint=MappedCheckpoint(text)).is_complete
    with pytest.raises(ValueError, match=r"lacks model\.visual"):
        load(text, quantization="mxfp8")


def test_a_draft_file_that_the_index_does_not_list_belongs(mxfp8, tmp_path):
    path = add_prediction_head(zoo.save(zoo.build("glm4_moe"), "glm4_moe", tmp_path / "bf16"))
    want, _ = load(convert(path, tmp_path / "together"), draft=True)
    save_file(
        {n: t for n, t in tensors_of(path).items() if "layers.2." in n}, path / "mtp.safetensors"
    )
    dialects.edit_tensors(path, without(r"layers\.2\."))
    names = dict.fromkeys(tensors_of(path), "model.safetensors")
    (path / INDEX).write_text(json.dumps({"weight_map": names}))
    got, quantized = load(convert(path, tmp_path / "apart"), draft=True)
    assert quantized and all(torch.equal(got[name], want[name]) for name in want)


def test_two_models_in_one_folder_are_refused(mxfp8, source, tmp_path):
    shutil.copytree(sharded(source, tmp_path / "shards", False), source, dirs_exist_ok=True)
    assert "which is the model" in mxfp8("inspect", source, status=1)["faults"][0]


def test_a_file_replaced_during_start_up_stops_it(source, monkeypatch):
    from sglang.srt.models.qwen3_moe import Qwen3MoeForCausalLM as Model

    def load_and_replace(self, weights, original=Model.load_weights):
        original(self, weights)
        shutil.copy(source / "model.safetensors", source / "new").replace(
            source / "model.safetensors"
        )

    monkeypatch.setattr(Model, "load_weights", load_and_replace)
    with pytest.raises(ValueError, match=r"model\.safetensors changed while"):
        load(source, quantization="mxfp8")
