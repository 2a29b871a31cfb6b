"""Quantized experts behind DeepEP's two layouts, in SGLang's own layer and model classes."""

from contextlib import contextmanager

import pytest
import torch
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config

from mxfp8_kernels import quantize
from support import zoo
from support.deepep import in_place_of_deepep
from support.host_kernels import Unpinned
from support.layers import finish, on_rank, send
from support.numerics import mixture, randn, routes, weights, worst_row_error
from support.runner import error, reference_logprobs, running, served_logprobs
from support.zoo import TOLERANCE

FORMS = ["normal", "low_latency"]
STACKS = {"w1": weights(8, 64, 128), "w3": weights(8, 64, 128, seed=5)}
STACKS["w2"] = weights(8, 128, 64, seed=9)
pytestmark = pytest.mark.usefixtures("weight_only")


@contextmanager
def built(model, form, rank=0, flags=(), **options):
    flags = {"tp_size": 4, "moe_a2a_backend": "deepep", **dict(flags)}
    with on_rank(model, rank, **flags) as config, in_place_of_deepep(form, rank):
        initialize_moe_config()
        yield DeepEPMoE(8, 3, 128, 64, 0, quant_config=config, prefix="mlp.experts", **options)


@pytest.mark.parametrize("form", FORMS)
def test_the_ranks_shares_add_up_to_the_plain_layer(model, form):
    x, (topk_weights, ids) = randn(21, 128), routes(21, 6, 3)  # so the last rank gets no token
    shares = []
    for rank in range(4):
        with built(model, form, rank, routed_scaling_factor=2.5) as layer:
            for shard, stack in STACKS.items():
                name = "w2_weight" if shard == "w2" else "w13_weight"
                for expert, matrix in enumerate(stack):
                    send(layer, name, matrix, name, shard, expert)
            finish(layer)
            received = layer.dispatcher.dispatch(x, StandardTopKOutput(topk_weights, ids, None))
            shares.append(layer.dispatcher.combine(layer.run_moe_core(received)))
    gate, up, down = (quantize(stack).dequantize() for stack in STACKS.values())
    want = mixture(x, torch.cat([gate, up], 1), down, topk_weights, ids)
    assert worst_row_error(sum(shares), want) < 1e-5
    assert [bool(share.any()) for share in shares] == [True, True, True, False]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["qwen3_moe", "glm4_moe", "deepseek_v3", "minimax_m3"])
def test_a_model_applies_its_routed_scaling_once(tmp_path, name, form):
    model = zoo.build(name)
    path = zoo.save(model, name, tmp_path, served="float32")
    flags = {"quantization": "mxfp8", "dtype": "float32", "moe_a2a_backend": "deepep"}
    with Unpinned(), in_place_of_deepep(form), running(path, **flags) as runner:
        assert any(isinstance(module, DeepEPMoE) for module in runner.model.modules())
        assert error(served_logprobs(runner), reference_logprobs(zoo.rounded(model))) < TOLERANCE


@pytest.mark.parametrize(
    ("flags", "options", "message"),
    [
        ({"deepep_dispatcher_output_dtype": "fp8"}, {}, "--deepep-dispatcher-output-dtype fp8"),
        ({"enable_single_batch_overlap": True}, {}, "--enable-single-batch-overlap"),
        ({}, {"params_dtype": torch.float16}, "--dtype bfloat16"),
        ({}, {"apply_router_weight_on_input": True}, "multiply the experts' input"),
    ],
)
def test_what_would_break_its_contract_is_refused(model, flags, options, message):
    with pytest.raises(ValueError, match=rf"mlp\.experts: .*{message}"):
        built(model, "normal", flags=flags, **options).__enter__()
