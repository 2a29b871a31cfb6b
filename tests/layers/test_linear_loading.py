import subprocess
import sys
from pathlib import Path

import pytest
import torch
from sglang.srt.layers.linear import (
    MergedColumnParallelLinear,
    QKVParallelLinear,
    ReplicatedLinear,
    RowParallelLinear,
)
from sglang.srt.layers.quantization.unquant import UnquantizedLinearMethod

from mxfp8_kernels import pack, quantize
from support.layers import finish, live, on_rank, send
from support.numerics import weights


def fresh(w, compute):
    return pack(quantize(w), compute).dequantize()


def qkv(config):
    return QKVParallelLinear(64, 32, 4, 1, bias=False, quant_config=config, prefix="attn.qkv_proj")


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("fused_on_disk", [False, True])
def test_each_rank_keeps_its_heads_and_the_shared_kv_head(model, compute, rank, fused_on_disk):
    w = weights(192, 64)
    with on_rank(model, rank, tp_size=2) as config:
        layer = qkv(config)
        if fused_on_disk:
            send(layer, "weight", w)
        else:
            for shard, part in zip("qkv", w.split([128, 32, 32]), strict=True):
                send(layer, "weight", part, shard)
        finish(layer)
    assert torch.equal(live(layer), fresh(torch.cat([w[:128].chunk(2)[rank], w[128:]]), compute))


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize("form", ["floats", "weight first", "scale first"])
def test_each_rank_keeps_its_columns(model, compute, rank, form):
    w = weights(64, 3072)
    q = quantize(w)
    halves = [("weight", q.data), ("weight_scale_inv", q.scales)]
    tensors = {"floats": [("weight", w)], "weight first": halves, "scale first": halves[::-1]}[form]
    with on_rank(model, rank, tp_size=2) as config:
        layer = RowParallelLinear(3072, 64, bias=False, quant_config=config, prefix="down_proj")
        for name, tensor in tensors:
            buffer = tensor.clone()
            send(layer, name, buffer)
            buffer.view(torch.uint8).zero_()  # senders reuse their buffers
        finish(layer)
    assert torch.equal(live(layer), fresh(w.chunk(2, dim=1)[rank], compute))


def test_updates_by_shard_stay_in_place_and_equal_fresh(model, compute):
    with on_rank(model) as config:
        layer = MergedColumnParallelLinear(128, [128, 128], bias=False, quant_config=config)
        addresses = [p.data_ptr() for p in layer.parameters()]
        a = weights(256, 128)
        for w in (a, 16 * a, a.float(), weights(256, 128, seed=9).half()):
            for shard in (1, 0):
                send(layer, "weight", w.chunk(2)[shard], shard)
            for _ in range(3):
                finish(layer)
            assert torch.equal(live(layer), fresh(w, compute))
    assert [p.data_ptr() for p in layer.parameters()] == addresses
    assert sum(p.nbytes for p in layer.parameters()) <= 0.52 * a.nbytes


def test_fp8_changes_nothing_until_its_scale_comes_and_then_only_its_rows(model, compute):
    old, key = weights(192, 64), weights(32, 64, seed=5)
    with on_rank(model) as config:
        layer = qkv(config)
        send(layer, "weight", old)
        send(layer, "weight", quantize(key).data, "k")
        assert torch.equal(live(layer), fresh(old, compute))
        send(layer, "weight_scale", quantize(key).scales.view(torch.float8_e8m0fnu), "k")
    assert torch.equal(live(layer), fresh(torch.cat([old[:128], key, old[160:]]), compute))


def poisoned(value):
    w = weights(32, 64, seed=4)
    w[31, 63] = value
    return w


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ([("weight", poisoned(torch.nan))], "qkv_proj shard k holds NaN"),
        ([("weight", poisoned(-torch.inf))], "qkv_proj shard k holds NaN, Inf"),
        ([("weight", weights(16, 64))], r"qkv_proj shard k.*\[16, 64\]"),
        ([("weight", weights(64, 64))], r"qkv_proj shard k.*\[64, 64\]"),
        ([("weight", weights(32, 32))], r"qkv_proj shard k.*\[32, 32\]"),
        ([("weight", torch.ones(32, 64, dtype=torch.int8))], "torch.int8"),
        ([("weight", quantize(weights(32, 64)).data)], "shard k came without its scales"),
        ([("weight_scale", quantize(weights(32, 64)).scales)], "without its FP8 weight"),
        (
            [
                ("weight", quantize(weights(32, 64)).data),
                ("weight_scale", quantize(poisoned(torch.nan)).scales),
            ],
            "shard k: a scale is NaN",
        ),
    ],
)
def test_a_bad_tensor_is_named_and_changes_nothing(model, compute, tensors, message):
    w = weights(192, 64)
    with on_rank(model) as config:
        layer = qkv(config)
        for shard, part in zip("qkv", w.split([128, 32, 32]), strict=True):
            send(layer, "weight", part, shard)
        with pytest.raises(ValueError, match=message):
            for name, tensor in tensors:
                send(layer, name, tensor, "k")
            finish(layer)
        finish(layer)
    assert torch.equal(live(layer), fresh(w, compute))


def test_a_shard_that_never_came_stops_start_up(model):
    with on_rank(model) as config:
        layer = qkv(config)
        send(layer, "weight", weights(128, 64), "q")
        send(layer, "weight", weights(32, 64), "v")
        with pytest.raises(ValueError, match=r"attn\.qkv_proj got no weights, from row 128"):
            finish(layer)


def test_layers_that_stay_unquantized(model, monkeypatch):
    monkeypatch.setenv("MXFP8_IGNORE", "visual")
    with on_rank(model, tp_size=4) as config:
        layers = [
            RowParallelLinear(704, 64, quant_config=config, prefix="mlp.down_proj"),
            ReplicatedLinear(64, 8, quant_config=config, prefix="mlp.gate"),
            ReplicatedLinear(64, 8, quant_config=config, prefix="mlp.router.proj"),
            ReplicatedLinear(64, 8, quant_config=config, prefix="visual.fc1"),
        ]
    for layer in layers:
        assert type(layer.quant_method) is UnquantizedLinearMethod
        assert layer.weight.dtype == torch.bfloat16
    assert "no multiple of 32, such as mlp.down_proj" in config.summary.line("exact", "CPU")


_PEAK_MEMORY = """
import re, sys
from sglang.srt.layers.linear import ReplicatedLinear
from support.layers import *

def mebibytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1024

with on_rank(sys.argv[1]) as config:
    w = torch.randn(4096, 4096)
    send(ReplicatedLinear(4096, 8, quant_config=config), "weight", w[:8])
    open("/proc/self/clear_refs", "w").write("5")
    before = mebibytes("VmRSS")
    layers = [ReplicatedLinear(4096, 4096, bias=False, quant_config=config) for _ in range(16)]
    for layer in layers:
        send(layer, "weight", w)
        finish(layer)
        layer(w[:1])
    print(mebibytes("VmHWM") - before)
"""


def test_loading_peaks_at_the_8_bit_model_plus_one_layer(model):
    command = [sys.executable, "-c", _PEAK_MEMORY, str(model)]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert 256 < float(result.stdout.splitlines()[-1]) < 264 + 32
