"""A backend is one record and one call of `register`, and the server learns the rest from it."""

from collections import Counter
from unittest import mock

import pytest
import torch

from mxfp8_kernels import fused_moe, linear, pack, quantize
from mxfp8_kernels.backends import cutlass, hopper, hopper_w8a16, registry
from mxfp8_kernels.backends.base import KINDS, Alias, Backend, DenseGemm
from mxfp8_kernels.backends.reference import REFERENCE, ReferenceGrouped
from mxfp8_kernels.core import layouts
from mxfp8_kernels.core.device import imagine
from mxfp8_kernels.host import self_check, warm_up
from support.numerics import activations, routes, weights, worst_row_error
from support.scaled import swizzled

CPU, HOPPER = imagine("cpu"), imagine("sm90")


@pytest.fixture
def calls():
    """Registers the backend "toy", with swizzled scales, and counts the calls of its GEMMs."""
    counts = Counter()

    class Dense(DenseGemm):
        def variant(self, rows, weight, dtype):
            return rows >= 100

        def gemm(self, x, weight, bias, dtype):
            counts["dense"] += 1
            return torch.nn.functional.linear(x.values, weight.dequantize()).to(dtype) + bias

    class Grouped(ReferenceGrouped):
        fuses_activation = takes_unsorted = False

        def gemm(self, x, projection, routing, dtype):
            counts["grouped"] += 1
            assert routing.ids is None and projection.activation is None
            return super().gemm(x, projection, routing, dtype)

    toy = Backend(
        name="toy",
        aliases=(Alias("toy_moe", lambda device: device.kind == "cpu", kinds=("MoE",)),),
        why_not=lambda device, compute, shape: None if compute == "exact" else "it is a toy",
        quantizer=REFERENCE.quantizer,
        dense=Dense(),
        grouped=Grouped(),
        layouts={"exact": layouts.Swizzled()},
    )
    with mock.patch.dict(registry.BACKENDS), mock.patch.dict(layouts._DECLARED):
        registry.register(toy)
        yield counts


def test_a_new_backend_runs_a_linear_layer_and_a_moe(calls):
    stacks = [quantize(weights(*shape)) for shape in [(96, 64), (4, 128, 96), (4, 96, 64)]]
    x, bias = activations(1, 64, torch.bfloat16), torch.ones(96)

    def run(backend):
        dense, w13, w2 = (pack(q, "auto", backend) for q in stacks)
        return w13, fused_moe(linear(x, dense, bias), w13, w2, *routes(1, 4, 2))

    (w13, got), (_, want) = run("toy_moe"), run("reference")
    assert calls == {"dense": 1, "grouped": 2}
    assert w13.backend == "toy" and torch.equal(w13.scales, swizzled(stacks[1].scales))
    assert worst_row_error(got, want) <= 0.08


def test_a_new_backend_is_offered_refused_warmed_up_and_checked(calls):
    assert "toy_moe" in registry.flag_values("MoE")
    assert "toy_moe" not in registry.flag_values("dense") + registry.flag_values("MoE", True)
    with pytest.raises(ValueError, match="it is a toy"):
        registry.select(CPU, "folded", "toy")
    with pytest.raises(ValueError, match="no kernels for this device"):
        registry.select(HOPPER, "exact", "toy_moe")
    packed = pack(quantize(weights(32, 32)), "exact", "toy")
    assert warm_up.dense_row_counts(packed, torch.bfloat16) == [1, 100, 257]
    assert not self_check.has_been_run(CPU, "toy")
    with pytest.raises(ValueError, match="already a backend named 'toy'"):
        registry.register(registry.BACKENDS["toy"])


def test_what_the_flags_accept():
    both = ("auto", "triton", "cutlass", "deep_gemm")
    dense = ("flashinfer_cutedsl", "flashinfer_cutlass", "flashinfer_trtllm")
    moe = ("marlin", "flashinfer_trtllm", "flashinfer_trtllm_routed")
    assert registry.flag_values("dense") == (*both, *dense)
    assert registry.flag_values("MoE") == (*both, *moe)
    assert registry.flag_values(deterministic=True) == ("auto", "triton")
    others = filter(registry.runs_other_formats, registry.flag_values())
    assert list(others) == ["auto", "triton", "marlin"]
    assert registry.implied_compute("auto", "marlin") == "weight-only"
    assert registry.implied_compute(*registry.flag_values("dense")) is None


@pytest.mark.parametrize(
    ("device", "deterministic", "backend"),
    [(CPU, True, "reference"), (HOPPER, True, "batch-invariant"), (HOPPER, False, "triton")],
)
def test_what_serves_a_flag_value(device, deterministic, backend):
    assert registry.serving_backend(device, "triton", deterministic) == backend


def test_backends_that_share_an_alias_agree_on_its_meaning():
    aliases = [alias for backend in registry.BACKENDS.values() for alias in backend.aliases]
    meanings = {(alias.value, alias.kinds, alias.compute) for alias in aliases}
    assert len(meanings) == len({alias.value for alias in aliases})


@pytest.mark.parametrize("built", [False, True])
def test_only_backends_that_fall_back_report_missing_kernels(monkeypatch, built):
    for module in (cutlass, hopper, hopper_w8a16):
        monkeypatch.setattr(module, "has_cuda_kernels", lambda _: built)
    for module in (cutlass, hopper_w8a16):
        monkeypatch.setattr(module, "has_cutlass_kernels", lambda _: built)
    missing = {
        (name, kind): note
        for name, backend in registry.BACKENDS.items()
        for kind in KINDS
        if (note := backend.part_for(kind).missing_kernels(torch.bfloat16))
    }
    notes = {"dense": cutlass.NO_CUDA_KERNELS, "MoE": cutlass.NO_CUTLASS_KERNELS}
    falling_back = () if built else ("auto", "cuda-a16")
    assert missing == {(name, kind): notes[kind] for name in falling_back for kind in KINDS}
