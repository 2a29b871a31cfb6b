"""What the plugin does for GPUs that are not here: layouts under reload, and the self-check."""

import pytest
import torch
from sglang.srt.layers.linear import QKVParallelLinear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE

from mxfp8_kernels import quantize, reference
from mxfp8_kernels.backends.registry import Plan
from mxfp8_kernels.core import device
from mxfp8_kernels.core.packed import write_rows
from mxfp8_kernels.ops.packing import allocate, encode_rows
from support.layers import encoded, on_rank, send
from support.numerics import as_bytes, weights

PLANS = pytest.mark.parametrize(
    "plan",
    [
        Plan("exact", "triton-mx"),
        Plan("exact", "deep_gemm"),
        Plan("folded", "deep_gemm"),
        Plan("weight-only", "triton-a16"),
    ],
    ids="/".join,
)


def assert_as_fresh(weight, w):
    live = weight.packed()
    fresh = allocate(w.shape, Plan(live.compute, live.backend), w.device)
    write_rows(fresh, 0, encode_rows(quantize(w.flatten(0, -2)), fresh))
    assert torch.equal(as_bytes(live.data), as_bytes(fresh.data))
    assert torch.equal(live.scales, fresh.scales)


def qkv(config, plan, head):
    config.state.plan = lambda *_: plan
    return QKVParallelLinear(384, head, 16, 1, bias=False, quant_config=config, prefix="qkv_proj")


@PLANS
def test_one_shard_reloads_in_place(model, plan):
    head = 128 if plan.compute == "folded" else 96  # which starts k inside a tile of scales
    parts = [weights(rows, 384, seed=rows + i) for i, rows in enumerate([16 * head, head, head])]
    with on_rank(model) as config:
        layer = qkv(config, plan, head)
        (weight,) = layer.quant_method.weights
        for shard, part in zip("qkv", parts, strict=True):
            send(layer, "weight", part, shard)
        addresses = [parameter.data_ptr() for parameter in layer.parameters()]
        parts[1] = 16 * parts[1]
        assert not weight.live.holds("k", range(16 * head, 17 * head), parts[1])
        send(layer, "weight", encoded(parts[1]), "k")
        assert weight.live.holds("k", range(16 * head, 17 * head), parts[1])
    assert_as_fresh(weight, torch.cat(parts))
    assert addresses == [parameter.data_ptr() for parameter in layer.parameters()]


@PLANS
def test_experts_load_one_by_one(model, plan):
    stack = weights(3, 256, 256)
    with on_rank(model) as config:
        config.state.plan = lambda *_: plan
        layer = FusedMoE(3, 256, 128, 0, 2, quant_config=config, prefix="mlp.experts")
        for expert in (2, 0, 1):
            for shard, part in zip(("w1", "w3"), stack[expert].chunk(2), strict=True):
                send(layer, "w13_weight", part, "w13_weight", shard_id=shard, expert_id=expert)
    assert_as_fresh(layer.quant_method.weights[0], stack)


def test_a_shard_inside_deep_gemms_blocks_stops_start_up(model):
    with on_rank(model) as config, pytest.raises(ValueError, match="shard k: rows 1024 to 1088"):
        send(qkv(config, Plan("folded", "deep_gemm"), 64), "weight", weights(64, 384), "k")


def test_marlin_makes_every_layer_weight_only(model, monkeypatch):
    monkeypatch.setattr(device, "describe", lambda _: device.imagine("sm89"))
    with on_rank(model, moe_runner_backend="marlin") as config:
        assert (
            config.state.plan("dense", None)
            == config.state.plan("MoE", None)
            == ("weight-only", "triton-a16")
        )
    monkeypatch.setenv("MXFP8_COMPUTE", "folded")
    with (
        pytest.raises(ValueError, match="marlin means weight-only compute, but MXFP8_COMPUTE"),
        on_rank(model, moe_runner_backend="marlin"),
    ):
        pass


@pytest.mark.parametrize("kind", ["dense", "MoE"])
def test_kernels_that_have_never_run_serve_only_if_they_are_right(model, monkeypatch, caplog, kind):
    plans, matmul = [(kind, Plan("exact", "reference"))], reference.matmul
    caplog.set_level("INFO")
    with on_rank(model) as config:
        monkeypatch.setattr("mxfp8_kernels.host.self_check.has_been_run", lambda *_: False)
        config.state.check_kernels(plans)
        assert f"passed its self-check for {kind} layers" in caplog.text
        monkeypatch.setattr(reference, "matmul", lambda *arguments: matmul(*arguments).roll(1, 1))
        with pytest.raises(ValueError, match=f"will not serve {kind} layers .* is off by"):
            config.state.check_kernels(plans)
