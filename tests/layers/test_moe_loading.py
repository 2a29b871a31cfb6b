import inspect
from dataclasses import fields

import pytest
import torch
import torch.nn.functional as F
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe as upstream_moe
from sglang.srt.layers.moe.token_dispatcher import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

from mxfp8_kernels import pack, quantize
from support.layers import encoded, finish, live, on_rank, send
from support.numerics import activations, halves, mixture, randn, routes, swiglu, weights

GATE, UP, DOWN = weights(4, 128, 64), weights(4, 128, 64, seed=5), weights(4, 64, 128, seed=9)


def experts(config, intermediate=128, **options):
    return FusedMoE(4, 64, intermediate, 0, 2, quant_config=config, prefix="mlp.experts", **options)


def load(layer, serialized=False, count=4):
    for expert in range(count):
        for name, shard, w in [("w13", "w1", GATE), ("w13", "w3", UP), ("w2", "w2", DOWN)]:
            if shard == "w3" and not layer.moe_runner_config.is_gated:
                continue
            key, tensor = f"{name}_weight", encoded(w[expert]) if serialized else w[expert]
            send(layer, key, tensor, key, shard_id=shard, expert_id=expert)
    finish(layer)


def apply(layer, x, chosen):
    dispatched = StandardDispatchOutput(x, None, StandardTopKOutput(*chosen, None))
    return layer.quant_method.apply(layer, dispatched).hidden_states


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("ep_size", [1, 2])
@pytest.mark.parametrize("serialized", [False, True])
def test_each_rank_keeps_its_share(model, compute, rank, ep_size, serialized):
    with on_rank(model, rank, tp_size=2, ep_size=ep_size) as config:
        layer = experts(config)
        load(layer, serialized)
    gate, up = (w.chunk(2, dim=0 if ep_size == 2 else 1)[rank] for w in (GATE, UP))
    down = DOWN.chunk(2, dim=0 if ep_size == 2 else 2)[rank]
    for index, w in enumerate([torch.cat([gate, up], dim=1), down]):
        assert torch.equal(live(layer, index), pack(quantize(w), compute).dequantize())


@pytest.mark.parametrize("ep_size", [1, 2])
def test_a_rank_quantizes_only_what_it_keeps(model, monkeypatch, ep_size):
    sizes = []
    monkeypatch.setattr(
        "mxfp8_plugin.weights.live.quantize", lambda w: sizes.append(w.numel()) or quantize(w)
    )
    with on_rank(model, 1, tp_size=2, ep_size=ep_size) as config:
        load(experts(config))
    assert 2 * sum(sizes) == GATE.numel() + UP.numel() + DOWN.numel()


def test_a_missing_expert_stops_start_up(model):
    with on_rank(model) as config, pytest.raises(ValueError, match="local expert 3, row 0"):
        load(experts(config), count=3)


def test_routed_scaling_is_applied_as_sglangs_kernel_would(model, monkeypatch):
    monkeypatch.setenv("MXFP8_COMPUTE", "weight-only")
    with on_rank(model) as config:
        layer = experts(config, routed_scaling_factor=2.5, activation="gelu")
        load(layer)
    x, chosen = activations(8, 64, torch.bfloat16), routes(8, 4, 2)
    y = apply(layer, x, chosen)
    want = 2.5 * mixture(
        x, live(layer, 0), live(layer, 1), *chosen, halves(lambda gate, up: F.gelu(gate) * up)
    )
    assert (y - want).norm() < 1e-2 * want.norm()


def upstream(name, *arguments):
    """SGLang's own formula, without its compiler."""
    return lambda x: inspect.unwrap(getattr(upstream_moe, name))(x, *arguments)


ALPHA = {"gemm1_alpha": 1.7, "gemm1_clamp_limit": 0.75}
HONOURED = {
    "relu2": ({"activation": "relu2", "is_gated": False}, lambda x: x.relu().square()),
    "ungated": ({"is_gated": False}, F.silu),
    "gelu_tanh": (
        {"activation": "gelu_tanh"},
        halves(lambda g, u: F.gelu(g, approximate="tanh") * u),
    ),
    "alpha": (
        {**ALPHA, "gemm1_beta": 1.0, "gate_up_interleaved": False},
        upstream("swiglu_no_interleaved_with_alpha_and_limit", 1.7, 0.75),
    ),
    "clamp": ({"gemm1_clamp_limit": 0.5}, upstream("_swiglu_silu_clamp_mul", 0.5)),
    "limit": (
        {"swiglu_limit": 0.5},
        halves(lambda g, u: F.silu(g.clamp(max=0.5)) * u.clamp(-0.5, 0.5)),
    ),
    "on input": ({"apply_router_weight_on_input": True}, swiglu),
    "shared": ({"num_fused_shared_experts": 1}, swiglu),
}


@pytest.mark.parametrize("name", HONOURED)
def test_an_option_is_honoured(model, monkeypatch, name):
    monkeypatch.setenv("MXFP8_COMPUTE", "weight-only")
    options, formula = HONOURED[name]
    with on_rank(model) as config:
        layer = experts(config, **options)
        load(layer)
    x, chosen = activations(8, 64, torch.bfloat16), routes(8, 4, 2)
    w13 = torch.cat([GATE, UP], 1) if options.get("is_gated", True) else GATE
    stacks = (quantize(w).dequantize() for w in (w13, DOWN))
    want = mixture(x, *stacks, *chosen, formula, on_input=name == "on input")
    assert (apply(layer, x, chosen) - want).norm() < 1e-2 * want.norm()


@pytest.mark.parametrize("tp_size", [1, 2])
def test_interleaved_stacks_with_biases_add_up_over_ranks(model, monkeypatch, tp_size):
    """As GPT-OSS has them. Its own loader gives the second bias to the first rank only."""
    monkeypatch.setenv("MXFP8_COMPUTE", "weight-only")
    w13, biases = torch.cat([GATE, UP], 1), (randn(4, 256), 0.1 * randn(4, 64))
    x, chosen, total = activations(8, 64, torch.bfloat16), routes(8, 4, 2), 0
    for rank in range(tp_size):
        with on_rank(model, rank, tp_size=tp_size) as config:
            layer = experts(config, with_bias=True, use_weight_loader_fused=True, **ALPHA)
            for shard, w, bias in [("w13", w13, biases[0]), ("w2", DOWN, biases[1] * (rank == 0))]:
                for key, tensor in [(f"{shard}_weight", w), (f"{shard}_weight_bias", bias)]:
                    with pytest.raises(ValueError, match="but the model needs"):
                        send(layer, key, tensor[:, :-32], key, shard_id=shard)
                    send(layer, key, tensor, key, shard_id=shard)
            finish(layer)
        total += apply(layer, x, chosen).double()
    stacks = (quantize(w).dequantize() for w in (w13, DOWN))
    formula = upstream("swiglu_gpt_oss_sigmoid_alpha", 1.7, 0.75)
    want = mixture(x, *stacks, *chosen, formula, biases=biases)
    assert (total - want).norm() < 1e-2 * want.norm()


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "situ"},
        {"no_combine": True},
        {"gemm1_alpha": 1.7},
        {"gemm1_beta": 1.0},
        {"gemm1_clamp_limit": 7.0, "swiglu_limit": 7.0},
        {"swiglu_limit": 7.0, "activation": "gelu"},
        {"with_bias": True},
        {"apply_router_weight_on_input": True, "with_bias": True},
        {"use_weight_loader_fused": True},
    ],
    ids=" ".join,
)
def test_an_option_that_is_not_implemented_is_refused_by_name(model, options):
    with on_rank(model) as config, pytest.raises(ValueError, match=r"mlp\.experts") as refusal:
        experts(config, **options)
    assert all(f"{name}={value!r}" in str(refusal.value) for name, value in options.items())


def test_every_field_of_the_runners_config_has_been_looked_at():
    read = {"activation", "is_gated", "apply_router_weight_on_input", "routed_scaling_factor"}
    read |= {"gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "swiglu_limit"}
    read |= {"gate_up_interleaved", "no_combine", "no_combine_keep_router_weight"}
    read |= {"no_combine_rows"}  # like the one before, it acts only with no_combine
    sizes = {"num_experts", "num_local_experts", "num_fused_shared_experts", "top_k"}
    sizes |= {"hidden_size", "intermediate_size_per_partition", "params_dtype"}
    of_other_runners = {"layer", "layer_id", "runner_backend", "routing_method_type", "inplace"}
    of_other_runners |= {"use_tp_all_gather_activation", "silu_mul_keep_fp32"}
    assert {field.name for field in fields(MoeRunnerConfig)} <= read | sizes | of_other_runners


def test_experts_whose_shard_splits_a_block_stay_unquantized(model):
    with on_rank(model, tp_size=2) as config:
        layer = experts(config, intermediate=96)
    assert type(layer.quant_method) is UnquantizedFusedMoEMethod
    assert layer.w2_weight.shape == (4, 64, 48)
