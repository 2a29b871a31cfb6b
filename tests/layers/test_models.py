"""Each architecture of docs/models.md through SGLang's runner, against transformers in float32."""

import copy
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.model_loader.loader import ShardedStateLoader

from mxfp8_kernels import quantize
from mxfp8_kernels.core.operands import Activation
from mxfp8_plugin.integration.layers.method import quantized_layers
from mxfp8_plugin.trainer import fake_quantize
from support import zoo
from support.layers import differences, loaded_model, update
from support.models import convert
from support.replies import typical_distance
from support.runner import (
    SEQUENCES,
    error,
    reference_logprobs,
    running,
    served_logprobs,
)
from support.updates import tensors_of
from support.zoo import TOLERANCE

# The options that each one's experts must have, and so be shown to need.
OPTIONS = {
    "gpt_oss": {"interleaved", "alpha", "gate_limit", "up_limit", "up_offset"},
    "minimax_m3": {"alpha", "gate_limit", "up_limit", "up_offset"},
    "nemotron_h": {"function", "routed scaling"},
    **dict.fromkeys(("deepseek_v3", "deepseek_v3-full_q", "glm4_moe"), {"routed scaling"}),  # noqa: RUF024
}


@pytest.fixture(scope="module", params=zoo.KINDS)
def case(request, tmp_path_factory):
    name, model = request.param, zoo.build(request.param)
    return SimpleNamespace(
        name=name,
        model=model,
        path=zoo.save(model, name, tmp_path_factory.mktemp(name), served="float32"),
        flags={"dtype": "float32", **zoo.KINDS[name].flags},
        want=reference_logprobs(zoo.rounded(model)),
    )


@contextmanager
def values_replaced(tensor, values):
    before = tensor.data.clone()
    tensor.data.copy_(values)
    yield
    tensor.data.copy_(before)


@contextmanager
def scales_dropped(weight):
    values = weight.packed().dequantize().flatten(0, -2)
    weight.live.receive("bare elements", range(len(values)), quantize(values).data.float())
    yield
    weight.live.receive("as before", range(len(values)), values)


def errors(model):
    """Every way to lose one scale, bias or option of a quantized layer."""
    for name, layer, method in quantized_layers(model):
        for weight in method.weights:
            yield name, "scales", scales_dropped(weight)
        for key, bias in layer.named_parameters():
            if key.endswith("bias"):
                yield name, "bias", values_replaced(bias, 0)
        if method.kind != "MoE":
            continue
        for option, default in Activation._field_defaults.items():
            if option != "gated" and getattr(method.activation, option) != default:
                without = method.activation._replace(**{option: default})
                yield name, option, mock.patch.object(method, "activation", without)
        if layer.moe_runner_config.routed_scaling_factor not in (None, 1):
            twice_or_never = not method.applies_routed_scaling
            failure = mock.patch.object(method, "applies_routed_scaling", twice_or_never)
            yield name, "routed scaling", failure


def test_online_matches_and_would_not_with_anything_dropped(case, weight_only):
    with running(case.path, quantization="mxfp8", **case.flags) as runner:
        assert len(list(quantized_layers(runner.model))) == zoo.KINDS[case.name].layers
        dropped = set()
        for layer, what, failure in errors(runner.model):
            with failure:
                got = served_logprobs(runner, SEQUENCES[2:3])
            assert not error(got, case.want[2:3]) < 30 * TOLERANCE, (layer, what)
            dropped.add(what)
        served = served_logprobs(runner)
    assert error(served, case.want) < TOLERANCE
    fake_quantize(trainer := copy.deepcopy(case.model), compute="weight-only")
    assert error(served, reference_logprobs(trainer)) < TOLERANCE
    assert dropped - {"bias"} == {"scales", *OPTIONS.get(case.name, ())}
    assert ("bias" in dropped) == (
        case.name in ("qwen2", "qwen3", "phi", "qwen2_moe", "glm4_moe", "gpt_oss")
    )


def test_serialized_matches(case, weight_only, tmp_path, caplog):
    want, layers = case.want, zoo.KINDS[case.name].layers
    with running(convert(case.path, tmp_path / "mxfp8"), **case.flags) as runner:
        assert len(list(quantized_layers(runner.model))) == layers
        assert error(served_logprobs(runner), want) < TOLERANCE
    assert "quantized as it loaded" not in caplog.text


def check_near(name, model, path, **flags):
    """Rounding activations as well as weights should add as much again, in squares."""
    truth = reference_logprobs(model)
    weights_alone = typical_distance(reference_logprobs(zoo.rounded(model)), truth)
    with running(path, quantization="mxfp8", **zoo.KINDS[name].flags, **flags) as runner:
        assert weights_alone < typical_distance(served_logprobs(runner), truth) < 2 * weights_alone


def test_folded_in_bfloat16_is_near(case, tmp_path, monkeypatch):
    monkeypatch.setenv("MXFP8_COMPUTE", "folded")
    check_near(case.name, case.model, zoo.save(case.model, case.name, tmp_path))


@pytest.mark.parametrize("name", ["qwen2", "qwen3_moe", "gpt_oss"])
def test_a_prepared_trainer_rounds_activations_as_the_server_does(tmp_path, compute, name):
    """By the median, because a last bit now and then changes how an activation rounds."""
    model = zoo.build(name)
    path = zoo.save(model, name, tmp_path, served="float32")
    with running(path, quantization="mxfp8", dtype="float32", **zoo.KINDS[name].flags) as runner:
        served = served_logprobs(runner)
    weights_alone = typical_distance(reference_logprobs(zoo.rounded(model)), served)
    fake_quantize(model, compute=compute)
    assert typical_distance(reference_logprobs(model), served) < weights_alone / 100


@pytest.mark.parametrize("name", ["qwen2", "qwen3_moe", "deepseek_v3"])
def test_float16_is_near(tmp_path, compute, name):
    model = zoo.build(name, dtype=torch.float16)
    check_near(name, model, zoo.save(model, name, tmp_path, torch.float16), dtype="float16")


def test_an_update_and_then_sharded_state_match(case, weight_only, tmp_path):
    other = zoo.save(zoo.build(case.name, seed=1), case.name, tmp_path, served="float32")
    with running(other, quantization="mxfp8", **case.flags) as runner:
        assert "differ" in differences(runner.model, case.path)
        update(runner.model, tensors_of(case.path))
        assert differences(runner.model, case.path) is None
        updated = served_logprobs(runner)
        ShardedStateLoader.save_model(runner.model, str(other))
    assert error(updated, case.want) < TOLERANCE
    with running(other, quantization="mxfp8", load_format="sharded_state", **case.flags) as runner:
        assert len(list(quantized_layers(runner.model))) == zoo.KINDS[case.name].layers
        assert torch.equal(served_logprobs(runner), updated)


def test_mambas_convolution_and_derived_decay_update_and_compare(tmp_path):
    """Its kernels need a GPU, so this only loads."""
    sizes = {"mamba_num_heads": 16, "mamba_head_dim": 32, "ssm_state_size": 32}
    sizes["layers_block_type"] = ["mamba", "mlp", "attention", "moe"]
    first, second = (
        zoo.save(zoo.build("nemotron_h", seed, **sizes), "nemotron_h", tmp_path / str(seed))
        for seed in (0, 1)
    )
    with loaded_model(first, quantization="mxfp8", disable_radix_cache=True) as model:
        assert differences(model, first) is None
        update(model, tensors_of(second))
        assert differences(model, second) is None
        model.model.layers[0].mixer.A.data[3] *= 1.001
        assert "A_log" in differences(model, second)
