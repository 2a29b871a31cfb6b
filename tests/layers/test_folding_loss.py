"""A served layer that folding would damage."""

import shutil

import pytest
import torch
from sglang.srt.model_loader.loader import ShardedStateLoader

from mxfp8_kernels import quantize
from mxfp8_plugin.integration.monitoring.report import summarize
from mxfp8_plugin.integration.updates.transaction import Refused
from mxfp8_plugin.trainer import fake_quantize, quantize_weights
from support import zoo
from support.additions import LARGE_COLUMNS, rescaled
from support.layers import differences, load, loaded_model, served_weights, update
from support.models import convert
from support.replies import typical_distance
from support.runner import reference_logprobs, running, served_logprobs
from support.updates import tensors_of

LAYER = "model.layers.1"


@pytest.fixture(autouse=True)
def folded(monkeypatch):
    monkeypatch.setenv("MXFP8_COMPUTE", "folded")


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_it_is_served_with_its_block_scales(tmp_path, monkeypatch, kind, caplog):
    model = rescaled(zoo.build(kind))
    path, truth = zoo.save(model, kind, tmp_path / "bf16"), reference_logprobs(model)
    first = f"{LAYER}.mlp.{'gate_up_proj' if kind == 'llama' else 'experts'}"

    def distance():
        with running(path, quantization="mxfp8") as runner:
            unfolded = summarize(runner.model).unfolded
            return typical_distance(served_logprobs(runner), truth), unfolded

    served, unfolded = distance()
    assert unfolded == [f"{LAYER}.self_attn.qkv_proj", first]
    assert "It is served in exact compute" in caplog.text
    with monkeypatch.context() as patch:
        patch.setattr("mxfp8_kernels.ops.folding.MAX_LOSS", 2.0)
        damaged, _ = distance()
    monkeypatch.setenv("MXFP8_COMPUTE", "exact")
    exact, _ = distance()
    assert served < 1.15 * exact and damaged > 1.5 * exact


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_prepared_trainer_keeps_its_block_scales_too(tmp_path, monkeypatch, kind):
    model = rescaled(zoo.build(kind))
    path = zoo.save(model, kind, tmp_path, served="float32")
    with running(path, quantization="mxfp8", dtype="float32") as runner:
        served = served_logprobs(runner)

    def distance():
        handle = fake_quantize(model)
        got = reference_logprobs(model)
        handle.remove()
        return typical_distance(got, served)

    kept = distance()
    monkeypatch.setattr("mxfp8_kernels.ops.folding.MAX_LOSS", 2.0)
    assert kept < distance() / 100


def test_every_part_of_such_a_layer_keeps_its_values_by_every_route(tmp_path):
    model = zoo.build("llama")
    attention = model.model.layers[1].self_attn
    # Too little to count, but folding loses bits of it.
    attention.q_proj.weight.data[0, 32:64] *= 2.0**-13
    attention.v_proj.weight.data[:, LARGE_COLUMNS] *= 2.0**18  # which arrives after q_proj
    path, name = zoo.save(model, "llama", tmp_path / "bf16"), f"{LAYER}.self_attn.qkv_proj.weight"
    parts = attention.q_proj, attention.k_proj, attention.v_proj
    want = quantize(torch.cat([part.weight for part in parts])).dequantize()
    (state := tmp_path / "state").mkdir()
    shutil.copy(path / "config.json", state)
    with loaded_model(path, quantization="mxfp8") as served:
        assert torch.equal(served_weights(served)[0][name], want)
        update(served, tensors_of(path))
        assert torch.equal(served_weights(served)[0][name], want)
        ShardedStateLoader.save_model(served, str(state))
    for got, _ in (
        load(convert(path, tmp_path / "mxfp8")),
        load(state, load_format="sharded_state", quantization="mxfp8"),
    ):
        assert torch.equal(got[name], want)


@pytest.mark.parametrize("quantized", [False, True], ids=["bf16", "mxfp8"])
@pytest.mark.parametrize("rows", [slice(None), slice(5, 6)], ids=["all rows", "one row"])
@pytest.mark.parametrize("module", ["self_attn.k_proj", "mlp.experts.3.down_proj"])
def test_an_update_that_would_cross_the_bound_is_refused(model, module, rows, quantized):
    name, sent = f"{LAYER}.{module}.weight", {n: 2 * t for n, t in tensors_of(model).items()}
    sent[name][rows, 40] *= 2.0**24
    with loaded_model(model, quantization="mxfp8") as served:
        with pytest.raises(Refused, match=f"{name}.* is served folded, but folding would change"):
            update(served, quantize_weights(sent) if quantized else sent)
        assert differences(served, model) is None
