"""`mxfp8 eval drift` on small seeded models, against the same figures worked out the slow way."""

import itertools
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from mxfp8_evals.accuracy import drift, pretrained, ranking, simulation
from mxfp8_kernels import quantize
from mxfp8_plugin.checkpoint.layer_names import expert_parts, linear_parts
from mxfp8_plugin.checkpoint.patterns import Patterns
from mxfp8_plugin.cli.main import main
from mxfp8_plugin.policy.rules import Layer, Policy
from support import dialects
from support.dialects import edit_json, edit_tensors
from support.models import ARCHITECTURES, architecture_checkpoint, seeded_checkpoint
from support.tokenizer import add_tokenizer

TEXT = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz0123456789 \n", k=600))
KINDS = {**ARCHITECTURES, "granitemoe": ({"num_local_experts": 4}, 6)}
CPU = torch.device("cpu")


@pytest.fixture
def evaluate(tmp_path, model, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    add_tokenizer(shutil.copytree(model, "model"))
    (tmp_path / "text").write_text(TEXT)

    def run(*flags, status=0):
        command = ["eval", "drift", "--model", "model", "--text", "text", "--device", "cpu"]
        assert main([*command, "--tokens", "512", "--context", "32", *flags, "--json"]) == status
        return json.loads(capsys.readouterr().out)

    return run


def load(folder):
    source = pretrained.unquantized(folder)
    model, names = pretrained.model(source, CPU), simulation.chosen(source.stored, Patterns())
    return model, simulation.layers(model, names)


@torch.no_grad()
def test_the_figures_are_those_of_the_second_half(evaluate):
    with torch.enable_grad():
        result = evaluate()
    ids = torch.tensor(pretrained.tokenizer("model")(TEXT).input_ids[256:512]).view(8, 32)
    model = AutoModelForCausalLM.from_pretrained("model", dtype=torch.float32)
    before = model(ids, labels=ids)
    for name, weight in model.named_parameters():
        if "_proj" in name:
            weight.copy_(quantize(weight).dequantize(torch.float32))
    after = model(ids, labels=ids)
    p, q = (out.logits[:, :-1].flatten(0, 1).log_softmax(-1) for out in (before, after))
    kl = F.kl_div(q, p, log_target=True, reduction="batchmean").item()
    figures = result["modes"]["weight-only"]
    assert figures["kl"] == pytest.approx(kl, rel=1e-3)
    assert figures["top1_agreement"] == pytest.approx((p.argmax(1) == q.argmax(1)).float().mean())
    assert figures["perplexity"] == pytest.approx(after.loss.exp().item(), rel=1e-4)
    assert result["unquantized_perplexity"] == pytest.approx(before.loss.exp().item(), rel=1e-4)
    exact, folded = (result["modes"][mode]["kl"] for mode in ("exact", "folded"))
    assert min(exact, folded) > 1.3 * kl  # their activations are rounded too


def test_the_suggestion_fits_helps_and_can_be_set(evaluate, monkeypatch):
    result = evaluate("--budget", "30%")
    suggested, costs = result["suggested"], {r["name"]: r["extra_bytes"] for r in result["layers"]}
    assert costs["layers.0.self_attn.o_proj"] == 256 * (512 - 4)  # a float32 scale for each row
    assert suggested["extra_bytes"] == sum(map(costs.get, suggested["ignore"]))
    assert 0 < suggested["extra_bytes"] <= 0.3 * sum(costs.values())
    assert suggested["kl_gain"] > 2 * suggested["kl_gain_standard_error"]
    variable = drift.render(result).rpartition("MXFP8_IGNORE=")[2]

    monkeypatch.setenv("MXFP8_IGNORE", variable)
    again = evaluate("--budget", "0MB")
    assert again["modes"]["folded"]["kl"] == suggested["kl"]
    assert "No layer fits" in drift.render(again) and variable in drift.render(again)


def test_estimates_match_quantizing_each_layer_alone(tmp_path):
    """With one prediction a window, where no two tokens' errors meet and the method is exact."""
    model, layers = load(seeded_checkpoint(tmp_path, "dense"))
    ids = torch.randint(512, (512, 2), generator=torch.Generator().manual_seed(0))
    truth, measured = model(ids).logits[:, :-1].flatten(0, 1).log_softmax(-1), []
    for layer in layers:
        with simulation.quantized([layer], "folded"):
            own = model(ids).logits[:, :-1].flatten(0, 1).log_softmax(-1)
        measured.append(F.kl_div(own, truth, log_target=True, reduction="batchmean").item())
    assert max(measured) > 5 * min(measured)
    assert ranking.harms(model, layers, "folded", ids) == pytest.approx(measured, rel=0.15)


def test_the_knapsack_finds_the_best_set():
    draw = random.Random(0)
    for _ in range(30):
        values, costs = [draw.random() for _ in range(7)], draw.choices(range(6, 60, 6), k=7)
        budget = draw.randrange(sum(costs) + 20)
        sets = (s for n in range(8) for s in itertools.combinations(range(7), n))
        fitting = [s for s in sets if sum(costs[i] for i in s) <= budget]
        best = max(fitting, key=lambda s: sum(values[i] for i in s))
        assert ranking.best_within(values, costs, budget) == list(best)
    assert ranking.best_within([1, 2], [10**9 + 1, 10**9], 2 * 10**9) == [1]


@pytest.mark.parametrize("kind", KINDS)
def test_it_finds_the_layers_that_a_server_quantizes(tmp_path, kind):
    sizes, count = KINDS[kind]
    model, layers = load(architecture_checkpoint(tmp_path, kind, sizes))
    harms = ranking.harms(model, layers, "exact", torch.arange(3, 35).view(2, 16))
    assert len(layers) == count and min(harms) > 0


def test_each_name_ignores_its_own_served_layer_alone(model):
    served = {}
    for block in ("model.layers.0", "model.layers.1"):
        served[f"{block}.mlp.experts"] = expert_parts(f"{block}.mlp.experts", 8)
        for name in (f"{block}.self_attn.qkv_proj", f"{block}.self_attn.o_proj"):
            served[name] = linear_parts(name, {})
    for layer in load(model)[1]:
        policy = Policy(ignore=Patterns.of_parts([layer.name]))
        kept = [name for name in served if not policy.decide(Layer(name, served[name])).quantized]
        assert kept == [f"model.{layer.name}"]


def test_text_as_windows_saves_it(evaluate, tmp_path):
    clean = evaluate("--tokens", "128")
    (tmp_path / "text").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    assert evaluate("--tokens", "128") == clean


def test_special_tokens_in_the_text_are_text(evaluate, tmp_path):
    (tmp_path / "text").write_text("<|endoftext|>" * 10)
    assert evaluate()["measured_tokens"] == 64


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"fine\ncaf\xe9\n", "text, line 2 is not UTF-8"),
        (TEXT.encode("utf-16-le"), "NUL bytes"),
        (b"short", "has 5 tokens, and 128 are needed"),
    ],
    ids=["latin-1", "utf-16", "short"],
)
def test_bad_text_is_refused(evaluate, tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    assert message in evaluate(status=1)["error"]


def test_bad_settings_are_refused(evaluate, model, monkeypatch):
    assert "--context" in evaluate("--context", "256", status=1)["error"]
    assert "no tokenizer" in evaluate("--model", str(model), status=1)["error"]
    for pattern, message in (("nothing", "matches no tensor"), ("q_proj", "served as one layer")):
        monkeypatch.setenv("MXFP8_IGNORE", pattern)
        assert message in evaluate(status=1)["error"]


def test_a_checkpoint_with_a_hole_or_nan_gives_no_figures(evaluate):
    tensors = load_file("model/model.safetensors")
    norm = tensors.pop("model.norm.weight")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    for extra, message in (({}, "lacks model.norm"), ({"model.norm.weight": norm / 0}, "NaN")):
        save_file(tensors | extra, "model/model.safetensors")
        assert message in evaluate(status=1)["error"]


def test_the_tensors_say_whether_a_checkpoint_is_quantized(evaluate, tmp_path):
    clean = evaluate("--tokens", "128")
    stale = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    edit_json(tmp_path / "model" / "config.json", lambda config: config.update(stale))
    assert evaluate("--tokens", "128") == clean
    dialects.write(tmp_path / "model", tmp_path / "stored", dialects.EXAMPLES["mxfp8"])
    assert "quantized already" in evaluate("--model", "stored", status=1)["error"]


def test_a_layer_whose_inputs_folding_damages_is_named_and_cured(evaluate, tmp_path):
    """Its huge inputs meet zero weights, so no weight shows the harm."""
    columns, layer = [3, 70, 140, 200], "model.layers.1"

    def damage(tensors):
        tensors[f"{layer}.input_layernorm.weight"][columns] = 2.0**18
        for part in "qkv":
            tensors[f"{layer}.self_attn.{part}_proj.weight"][:, columns] = 0

    clean = evaluate("--budget", "0%")
    assert clean["damaged_by_folding"] == {} and clean["suggested"]["ignore"] == []
    edit_tensors(tmp_path / "model", damage)
    result = evaluate("--budget", "0%")
    assert [*result["damaged_by_folding"]] == ["layers.1.self_attn.qkv_proj"]
    assert result["suggested"]["ignore"] == ["layers.1.self_attn.qkv_proj"]
    exact, folded = (result["modes"][mode]["kl"] for mode in ("exact", "folded"))
    assert result["suggested"]["kl"] < exact < folded / 1.5
    assert "whatever the budget" in drift.render(result)


def test_a_converted_checkpoint_is_judged_against_its_original(evaluate, mxfp8):
    online = evaluate()["modes"]
    mxfp8("quantize", "model", "good", "--dialect", "modelopt")
    result = evaluate("--model", "good", "--against", "model")
    assert result["modes"] == online and result["kl_excess"] == 0

    def damage(tensors):
        tensors["model.layers.0.self_attn.o_proj.weight_scale"] += 1

    edit_tensors(shutil.copytree(Path("good"), Path("bad")), damage)
    result = evaluate("--model", "bad", "--against", "model")
    assert result["online"] == online["folded"]
    assert result["kl_excess"] > max(online["folded"]["kl"], 2 * result["kl_excess_standard_error"])
    assert "no clear difference" not in drift.render(result)

    add_tokenizer(seeded_checkpoint(Path("other"), "dense"))
    for flags, message in [
        (("--model", "good", "--against", "other"), "other is not the original of good"),
        (("--model", "good", "--against", "bad"), "--against bad is quantized"),
        (("--against", "model"), "holds no quantized weight"),
        (("--model", "good", "--against", "model", "--budget", "1%"), "--budget needs"),
    ]:
        assert message in evaluate(*flags, status=1)["error"]


def test_quantize_keeps_the_layers_that_drift_suggests(evaluate, mxfp8):
    suggested = evaluate("--budget", "30%")["suggested"]
    text = "--text", "text", "--tokens", "512", "--context", "32"
    report = mxfp8("quantize", "model", "out", *text, "--budget", "30%")
    assert report["kept_by_budget"] == [f"model.{name}" for name in suggested["ignore"]] != []
    got = evaluate("--model", "out", "--against", "model")["modes"]["folded"]
    assert got["kl"] == suggested["kl"]
    assert "needs --text" in mxfp8("quantize", "model", "new", "--budget", "5%", status=1)["error"]
