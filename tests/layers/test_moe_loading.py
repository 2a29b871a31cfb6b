import pytest
import torch
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardDispatchOutput
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod

from mxfp8_kernels import pack, quantize
from mxfp8_plugin.integration import compat
from support.layers import encoded, finish, live, on_rank, send
from support.numerics import activations, mixture, routes, weights

GATE, UP, DOWN = weights(4, 128, 64), weights(4, 128, 64, seed=5), weights(4, 64, 128, seed=9)


def experts(config, intermediate=128, **options):
    return FusedMoE(4, 64, intermediate, 0, 2, quant_config=config, prefix="mlp.experts", **options)


def load(layer, serialized=False, count=4):
    for expert in range(count):
        for name, shard, w in [("w13", "w1", GATE), ("w13", "w3", UP), ("w2", "w2", DOWN)]:
            key, tensor = f"{name}_weight", encoded(w[expert]) if serialized else w[expert]
            send(layer, key, tensor, key, shard_id=shard, expert_id=expert)
    finish(layer)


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


def test_a_missing_expert_stops_start_up(model):
    with on_rank(model) as config, pytest.raises(ValueError, match="local expert 3, row 0"):
        load(experts(config), count=3)


@pytest.mark.parametrize(("cuda", "factor"), [(True, 2.5), (False, 1.0)])
def test_routed_scaling_is_applied_where_sglangs_kernel_would(model, monkeypatch, cuda, factor):
    monkeypatch.setenv("MXFP8_COMPUTE", "weight-only")
    with on_rank(model) as config, monkeypatch.context() as patch:
        get = compat.get
        patch.setattr(compat, "get", lambda key: (lambda: cuda) if key == "is_cuda" else get(key))
        layer = experts(config, routed_scaling_factor=2.5, activation="gelu")
        load(layer)
    x, chosen = activations(8, 64, torch.bfloat16), routes(8, 4, 2)
    dispatched = StandardDispatchOutput(x, None, StandardTopKOutput(*chosen, None))
    y = layer.quant_method.apply(layer, dispatched).hidden_states
    want = factor * mixture(x, live(layer, 0), live(layer, 1), *chosen, "gelu")
    assert (y - want).norm() < 1e-2 * want.norm()


@pytest.mark.parametrize(
    "option",
    [
        {"activation": "relu2"},
        {"is_gated": False},
        {"apply_router_weight_on_input": True},
        {"no_combine": True},
        {"gemm1_alpha": 1.7},
        {"gemm1_clamp_limit": 7.0},
        {"swiglu_limit": 7.0},
        {"with_bias": True},
        {"use_weight_loader_fused": True},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_is_not_implemented_is_refused_by_name(model, option):
    with (
        on_rank(model) as config,
        pytest.raises(ValueError, match=f"experts.*{next(iter(option))}"),
    ):
        experts(config, **option)


def test_experts_whose_shard_splits_a_block_stay_unquantized(model):
    with on_rank(model, tp_size=2) as config:
        layer = experts(config, intermediate=96)
    assert type(layer.quant_method) is UnquantizedFusedMoEMethod
    assert layer.w2_weight.shape == (4, 64, 48)
