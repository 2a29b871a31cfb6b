"""The FlashInfer backends on a pretended Blackwell, with plain torch for the library's kernels."""

from types import SimpleNamespace

import flashinfer
import pytest
import torch
from sglang.srt.layers.linear import QKVParallelLinear
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.moe_runner import flashinfer_trtllm
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod
from sglang.srt.layers.quantization.fp8_utils import Mxfp8DenseGemmBackend
from torch import nn

from mxfp8_kernels import pack, quantize, reference
from mxfp8_kernels.backends import flashinfer as ours
from mxfp8_kernels.core import device
from mxfp8_kernels.core.operands import SWIGLU, Activation, Experts
from mxfp8_kernels.host import Plan, moe_forward, select, self_check
from mxfp8_kernels.ops import packing
from mxfp8_plugin.integration.layers import method
from mxfp8_plugin.runtime import planning
from mxfp8_plugin.runtime.state import ModelState
from support.flashinfer_on_cpu import FlashInferOnCpu, block_scale_interleave
from support.layers import encoded, finish, on_rank, send
from support.numerics import activations, as_bytes, routes, weights, worst_row_error

FAMILIES = ["cutedsl", "cutlass", "trtllm"]


@pytest.fixture
def library(monkeypatch):
    stand_in = FlashInferOnCpu()
    monkeypatch.setattr(ours, "library", lambda: stand_in)
    planning._failure.cache_clear()
    yield stand_in
    planning._failure.cache_clear()


@pytest.fixture
def on(model, library, monkeypatch):
    """`on_rank`, with the plugin choosing kernels as on another GPU."""
    for module in (flashinfer, flashinfer.quantization.fp4_quantization):
        monkeypatch.setattr(module, "block_scale_interleave", block_scale_interleave)

    def enter(arch, **flags):
        gpu = device.imagine(arch)
        monkeypatch.setattr(ModelState, "device", property(lambda _: gpu))
        monkeypatch.setattr(packing, "select", lambda _, *request: select(gpu, *request))
        return on_rank(model, **flags)

    return enter


def qkv(config, k=512, head=96):
    return QKVParallelLinear(k, head, 4, 1, bias=False, quant_config=config, prefix="qkv_proj")


def send_qkv(layer, w, form=lambda w: w):
    for shard, part in zip("qkv", w.split([len(w) // 6 * n for n in (4, 1, 1)]), strict=True):
        send(layer, "weight", form(part), shard)


def experts(config, intermediate=128, **options):
    return FusedMoE(
        6, 256, intermediate, 0, 2, quant_config=config, prefix="mlp.experts", **options
    )


def send_experts(layer, w13, w2, form=lambda w: w):
    for expert in (2, 0, 5, 1, 4, 3):
        halves = w13[expert].chunk(2) if layer.moe_runner_config.is_gated else [w13[expert]]
        for shard, part in [*zip(("w1", "w3"), halves, strict=False), ("w2", w2[expert])]:
            name = "w2_weight" if shard == "w2" else "w13_weight"
            send(layer, name, form(part), name, shard_id=shard, expert_id=expert)


def backends(layer):
    return [weight.packed().backend for weight in layer.quant_method.weights]


def stored(layer):
    return [as_bytes(parameter).flatten().clone() for parameter in layer.parameters()]


def holding(**tensors):
    """A layer as SGLang's own method leaves it after loading."""
    layer = nn.Module()
    for name, w in tensors.items():
        q = quantize(w)
        setattr(layer, name, nn.Parameter(q.data, requires_grad=False))
        setattr(layer, f"{name}_scale_inv", nn.Parameter(q.scales, requires_grad=False))
    return layer


def assert_same(got, want):
    for ours_, theirs in zip(got, want, strict=True):
        assert torch.equal(ours_, as_bytes(theirs).flatten())


@pytest.mark.parametrize("family", FAMILIES)
def test_dense_bytes_are_those_that_sglang_prepares(on, family):
    w = weights(576, 512)  # not whole tiles of 128 rows, and k and v start inside one
    with on("sm100", fp8_gemm_runner_backend=f"flashinfer_{family}") as config:
        send_qkv(layer := qkv(config), w)
    theirs, backend = holding(weight=w), Mxfp8DenseGemmBackend(f"flashinfer_{family}")
    stock = SimpleNamespace(use_mxfp8=True, mxfp8_dense_backend=backend)
    Fp8LinearMethod._process_mxfp8_linear_weight_scale(stock, theirs)
    scales = getattr(theirs, f"weight_scale_inv_{'shuffled' if family == 'trtllm' else 'swizzled'}")
    assert backends(layer) == [f"flashinfer-{family}"]
    assert_same(stored(layer), [theirs.weight, scales])


@pytest.mark.parametrize("gated", [True, False])
def test_experts_bytes_are_those_that_sglang_prepares(on, gated):
    w13, w2 = weights(6, 256 if gated else 128, 256), weights(6, 256, 128, seed=1)
    options = {} if gated else {"is_gated": False, "activation": "relu2"}
    with on("sm100") as config:
        send_experts(layer := experts(config, **options), w13, w2)
    # For this runner SGLang's loader puts up before gate.
    theirs = holding(w13_weight=w13.roll(128, 1), w2_weight=w2)
    theirs.moe_runner_config = SimpleNamespace(is_gated=gated)
    flashinfer_trtllm.align_mxfp8_moe_weights_for_flashinfer_trtllm(theirs)
    assert_same(stored(layer), theirs.parameters())


@pytest.mark.parametrize(
    ("arch", "flag", "dense", "moe"),
    [
        ("sm100", "auto", "flashinfer-cutedsl", "flashinfer-trtllm"),
        ("sm103", "flashinfer_trtllm", "flashinfer-trtllm", "flashinfer-trtllm"),
        ("sm100", "triton", "triton-mx", "triton-mx"),
        ("sm120", "auto", "flashinfer-cutlass", "triton-mx"),
    ],
)
def test_what_serves(on, arch, flag, dense, moe):
    with on(arch, fp8_gemm_runner_backend=flag, moe_runner_backend=flag) as config:
        assert (backends(qkv(config))[0], backends(experts(config))[1]) == (dense, moe)
        assert not config.state.fallbacks


@pytest.mark.parametrize("family", FAMILIES)
def test_a_linear_layer_is_right_and_a_b_a_equals_fresh(on, library, family):
    a, b, x = weights(576, 512), weights(576, 512, seed=7), activations(5, 512, torch.bfloat16)
    with on("sm100", fp8_gemm_runner_backend=f"flashinfer_{family}") as config:
        layer, seen = qkv(config), []
        for w, form in [(a, torch.clone), (b, encoded), (a, encoded)]:
            send_qkv(layer, w, form)
            finish(layer)
            want = reference.quantize(x).dequantize().double() @ quantize(w).dequantize().double().T
            assert worst_row_error(layer(x)[0], want) <= 5e-3
            seen.append((stored(layer), [p.data_ptr() for p in layer.parameters()]))
    assert_same(seen[0][0], seen[2][0])
    assert seen[0][1] == seen[1][1] == seen[2][1]


@pytest.mark.parametrize("flag", ["auto", "flashinfer_trtllm", "flashinfer_trtllm_routed"])
def test_experts_are_right_and_a_b_a_equals_fresh(on, library, flag):
    a, b = ((weights(6, 256, 256, seed=s), weights(6, 256, 128, seed=s + 1)) for s in (0, 2))
    x, (shares, ids) = activations(9, 256, torch.bfloat16), routes(9, 6, 2)
    with on("sm100", moe_runner_backend=flag) as config:
        layer, seen = experts(config, routed_scaling_factor=2.0), []
        library.calls.clear()
        for stacks, form in [(a, torch.clone), (b, encoded), (a, encoded)]:
            send_experts(layer, *stacks, form)
            plain = Experts(*(pack(quantize(w), "exact", "reference") for w in stacks), scale=2.0)
            got = layer.quant_method._forward(layer, x, shares, ids)
            assert worst_row_error(got, moe_forward(x, plain, shares, ids)) <= 0.04
            seen.append(stored(layer))
    assert library.calls == {"MoE": 3}
    assert_same(seen[0], seen[2])


@pytest.mark.parametrize(
    "activation",
    [
        Activation("gelu"),
        Activation("relu2", gated=False),
        SWIGLU._replace(alpha=1.702, up_offset=1.0, gate_limit=0.5, up_limit=0.5),
    ],
    ids=["gelu", "relu2", "clamped"],
)
def test_each_activation_reaches_the_kernel(library, activation):
    plan = Plan("exact", "flashinfer-trtllm")
    self_check.check(torch.device("cpu"), plan, "MoE", torch.bfloat16, activation)
    assert library.calls["MoE"]


@pytest.mark.parametrize("build", [qkv, experts])
def test_a_failed_check_falls_to_triton_only_under_auto(on, library, caplog, build):
    library.is_wrong = True
    with on("sm100") as config:
        assert set(backends(build(config)) + backends(build(config))) == {"triton-mx"}
        (line,) = config.state.fallbacks
    assert "failed its self-check" in line and caplog.text.count(line) == 1
    flags = dict.fromkeys(["fp8_gemm_runner_backend", "moe_runner_backend"], "flashinfer_trtllm")
    with on("sm100", **flags) as config, pytest.raises(ValueError, match=r"off by .* auto, Triton"):
        build(config)


def test_a_check_that_fails_on_another_rank_moves_this_one_to_triton(on, monkeypatch):
    monkeypatch.setattr(method, "_from_all_ranks", lambda own: [own, "rank 1 ran out of memory"])
    with on("sm100") as config:
        assert backends(qkv(config)) == ["triton-mx"]
        assert "rank 1 ran out of memory" in config.state.fallbacks[0]


def test_a_library_that_cannot_build_falls_to_triton(on, library):
    def fail(*args, **kwargs):
        raise RuntimeError("ninja failed")

    library.mm_mxfp8 = fail
    with on("sm100") as config:
        assert backends(qkv(config)) == ["triton-mx"]
        assert "ninja failed" in config.state.fallbacks[0]


def test_shapes_that_it_lacks_go_to_triton_and_are_reported(on):
    flags = dict.fromkeys(["fp8_gemm_runner_backend", "moe_runner_backend"], "flashinfer_trtllm")
    with on("sm100", **flags) as config:
        assert set(backends(qkv(config, k=384)) + backends(experts(config, 96))) == {"triton-mx"}
        dense, moe = config.state.fallbacks
    assert "not [576, 384]" in dense and "not 256 and 96" in moe


@pytest.mark.parametrize("field", ["fp8_gemm_runner_backend", "moe_runner_backend"])
def test_on_hopper_the_flags_get_an_error_that_names_what_to_use(on, field):
    with (
        on("sm90", **{field: "flashinfer_trtllm"}) as config,
        pytest.raises(ValueError, match=r"needs Blackwell .* folded with backend auto or triton"),
    ):
        config.state.check_device(torch.bfloat16)
