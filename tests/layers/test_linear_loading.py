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
from mxfp8_plugin.integration.monitoring.report import summarize
from support.layers import encoded, finish, live, on_rank, send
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
@pytest.mark.parametrize("serialized", [False, True])
def test_each_rank_keeps_its_columns(model, compute, rank, serialized):
    w = weights(64, 3072)
    with on_rank(model, rank, tp_size=2) as config:
        layer = RowParallelLinear(3072, 64, bias=False, quant_config=config, prefix="down_proj")
        send(layer, "weight", encoded(w) if serialized else w)
        finish(layer)
    assert torch.equal(live(layer), fresh(w.chunk(2, dim=1)[rank], compute))
    assert layer.quant_method.weights[0].got_floats != serialized


def test_a_serialized_shard_that_splits_a_block_is_decoded_exactly(model):
    w = weights(64, 704)
    with on_rank(model, 1, tp_size=4) as config:
        layer = RowParallelLinear(704, 64, bias=False, quant_config=config, prefix="down_proj")
        send(layer, "weight", encoded(w))
    assert torch.equal(layer.weight.float(), quantize(w).dequantize()[:, 176:352])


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


def test_one_shard_changes_only_its_rows(model, compute):
    old, key = weights(192, 64), weights(32, 64, seed=5)
    with on_rank(model) as config:
        layer = qkv(config)
        send(layer, "weight", old)
        send(layer, "weight", encoded(key), "k")
    assert torch.equal(live(layer), fresh(torch.cat([old[:128], key, old[160:]]), compute))


def poisoned(value):
    w = weights(32, 64, seed=4)
    w[31, 63] = value
    return w


def with_nan_element():
    tensor = encoded(weights(32, 64))
    tensor.elements.view(torch.uint8)[31, 63] = 0xFF
    return tensor


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (poisoned(torch.nan), "qkv_proj shard k holds NaN"),
        (poisoned(-torch.inf), "qkv_proj shard k holds NaN, Inf"),
        (weights(31, 64), r"qkv_proj shard k.*\[31, 64\]"),
        (weights(64, 64), r"qkv_proj shard k.*\[64, 64\]"),
        (weights(32, 32), r"qkv_proj shard k.*\[32, 32\]"),
        (torch.ones(32, 64, dtype=torch.int8), "torch.int8"),
        (quantize(weights(32, 64)).data, "shard k is torch.float8_e4m3fn"),
        (with_nan_element(), "a weight: an element is NaN"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_tensor_is_named_and_changes_nothing(model, compute, tensor, message):
    w = weights(192, 64)
    with on_rank(model) as config:
        layer = qkv(config)
        for shard, part in zip("qkv", w.split([128, 32, 32]), strict=True):
            send(layer, "weight", part, shard)
        with pytest.raises(ValueError, match=message):
            send(layer, "weight", tensor, "k")
        finish(layer)
    assert torch.equal(live(layer), fresh(w, compute))


@pytest.mark.parametrize("rows", [96, 120, 160])
def test_the_first_tensor_must_fit_the_model_too(model, rows):
    with on_rank(model) as config:
        layer = MergedColumnParallelLinear(64, [128, 128], bias=False, quant_config=config)
        with pytest.raises(ValueError, match=r"the model needs \[128, 64\]"):
            send(layer, "weight", weights(rows, 64), 1)


def test_a_size_that_sglang_rounded_up_is_padded_with_zeros(model, compute):
    w = weights(128, 128)[:120, :120]
    with on_rank(model) as config:
        config.state.unpadded_sizes = {120}
        layer = RowParallelLinear(128, 120, bias=False, quant_config=config)
        send(layer, "weight", w)
        finish(layer)
    assert torch.equal(live(layer), fresh(torch.nn.functional.pad(w, (0, 8)), compute))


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
    line = summarize(torch.nn.Sequential(*layers)).line("", "exact", "CPU")
    assert "1 whose K per rank is no multiple of 32, such as 0" in line
    assert "1 ignored, such as 3" in line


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
