import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mxfp8_kernels import fused_moe, linear, pack, quantize
from mxfp8_kernels.backends.registry import select
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.tiles import selection
from support.numerics import weights

CPU = Device("cpu", "CPU")


def gpu(sm):
    return Device("cuda", "a GPU", sm, 132, (227 if sm in (90, 100) else 99) * 1024)


@pytest.mark.parametrize(
    ("device", "plan"),
    [
        (CPU, ("exact", "reference")),
        (gpu(80), ("weight-only", "triton-a16")),
        (gpu(86), ("weight-only", "triton-a16")),
        (Device("xpu", "Arc"), ("weight-only", "triton-a16")),
        (gpu(89), ("folded", "triton")),
        (gpu(90), ("folded", "auto")),
        (gpu(100), ("exact", "triton-mx")),
        (gpu(121), ("exact", "triton-mx")),
    ],
)
def test_auto(device, plan):
    assert select(device, "auto", "auto", (64, 64)) == plan


@pytest.mark.parametrize(
    ("sm", "backend", "plan"),
    [
        (90, "marlin", ("weight-only", "cuda-a16")),
        (120, "marlin", ("weight-only", "triton-a16")),
        (80, "triton", ("weight-only", "triton")),
        (90, "deep_gemm", ("folded", "deep_gemm")),
        (103, "deep_gemm", ("exact", "deep_gemm")),
        (100, "cutlass", ("exact", "cutlass-mx")),
        (121, "cutlass", ("exact", "cutlass-mx")),
    ],
)
def test_a_named_backend(sm, backend, plan):
    assert select(gpu(sm), "auto", backend, (8, 128, 128)) == plan


def test_a_shape_that_deep_gemm_cannot_take_is_named():
    with pytest.raises(ValueError, match=r"multiples of 16 and 128, not \[64, 96\].*or triton"):
        select(gpu(90), "auto", "deep_gemm", (64, 96))


def test_auto_keeps_a_shape_that_the_libraries_refuse_on_triton():
    assert select(gpu(90), "auto", "auto", (130, 64)) == ("folded", "triton")


@pytest.mark.parametrize(
    ("device", "compute", "backend", "message"),
    [
        (gpu(75), "auto", "auto", r"not run on a GPU \(SM75\).*SM80, .*SM90"),
        (gpu(130), "exact", "triton", "SM130.*SM121"),
        (Device("rocm", "MI300X"), "auto", "auto", "MI300X.*NVIDIA"),
        (gpu(90), "fast", "auto", "'fast'; use auto, exact, folded, weight-only"),
        (gpu(90), "auto", "aiter", "'aiter'; use auto, triton, cutlass, deep_gemm, marlin"),
        (gpu(90), "folded", "marlin", "weight-only compute alone"),
        (gpu(120), "auto", "deep_gemm", "SM90, SM100 or SM103"),
        (
            Device("xpu", "Arc"),
            "exact",
            "auto",
            "weight-only with backend auto or triton or marlin$",
        ),
        (gpu(90), "exact", "cutlass", "folded compute only.*folded with backend auto or triton or"),
        (gpu(89), "auto", "cutlass", "Hopper.*folded with backend auto or triton;"),
        (gpu(80), "folded", "auto", "SM89.*exact with .*; compute weight-only with"),
        (CPU, "auto", "triton", "NVIDIA GPU.*auto or reference"),
    ],
)
def test_a_refusal_says_what_would_work(device, compute, backend, message):
    with pytest.raises(ValueError, match=message):
        select(device, compute, backend)


@pytest.mark.parametrize("sm", [89, 90, 120])
@pytest.mark.parametrize("op", ["dense", "grouped"])
def test_every_tile_fits_its_gpu(sm, op):
    for n, k in [(32, 32), (1536, 2048), (2560, 9728), (6144, 2560), (57344, 8192), (8192, 28672)]:
        for rows in (1, 16, 17, 100, 129, 700, 1025, 100_000):
            tile = selection.choose(gpu(sm), op, "folded", rows, n, k).tile
            assert tile.stages >= 2
            assert tile.shared_memory <= gpu(sm).shared_memory


@pytest.mark.parametrize("byte", [0x7F, 0xFF])
def test_pack_refuses_nan(byte):
    q = quantize(weights(4, 64))
    q.data.view(torch.uint8)[2, 40] = byte
    with pytest.raises(ValueError, match="element is NaN"):
        pack(q)
    with pytest.raises(ValueError, match="scale is NaN"):
        pack(quantize(torch.full((4, 64), torch.inf)))


def test_mismatched_arguments_are_named():
    dense, w13, w2 = (pack(quantize(weights(*s))) for s in [(8, 64), (2, 64, 64), (2, 64, 32)])
    x, ids, shares = torch.ones(3, 64), torch.zeros(3, 1).long(), torch.ones(3, 1)
    for call, message in [
        (lambda: linear(x[:, :32], dense), "K = 64"),
        (lambda: linear(x, dense, torch.ones(1)), r"bias must be \[8\]"),
        (lambda: linear(x.double(), dense), "float64"),
        (lambda: linear(x, w13), r"must be \[N, K\]"),
        (lambda: fused_moe(x, w13, w13, shares, ids), r"w2 \[experts, H, I\]"),
        (lambda: fused_moe(x, w13, w2, ids, shares), "topk_ids must be"),
        (lambda: fused_moe(x, w13, w2, shares, ids, activation="relu"), "'relu'; use silu, gelu"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_kernels_import_without_sglang():
    code = "import sys; sys.modules['sglang'] = None; import mxfp8_kernels"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_nothing_shadows_hugging_faces_kernels_package():
    root = Path(__file__).parents[2]
    for path in ("kernels/__init__.py", "tests/kernels", "evals/kernels.py", "evals/kernels"):
        assert not (root / path).exists()
