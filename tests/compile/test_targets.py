"""The real launchers, compiled for each GPU without one."""

import random
import re
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from mxfp8_kernels import (
    device,
    fold,
    fused_moe,
    linear,
    per_token_group_quant,
    quantize,
    tuning,
    warm_up,
)
from mxfp8_kernels.backends.selection import BACKENDS, select
from mxfp8_kernels.formats import COMPUTE_MODES, Norm
from mxfp8_kernels.quantization import allocate

SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 103: 227, 120: 99, 121: 99}
META = torch.device("meta")


@pytest.fixture
def imagined(sm, monkeypatch):
    gpu = device.Device("cuda", "imagined", sm, 132, SHARED_KIB[sm] * 1024)
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm{sm}",
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", sm, 32),
    )
    monkeypatch.setattr(device, "describe", lambda _: gpu)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    return gpu


@pytest.fixture
def compiled(imagined, monkeypatch):
    """Every kernel that the test launches, compiled for `sm` and not run."""
    kernels = []
    run = JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernels.append(run(self, *args, grid=grid, warmup=True, **options))

    monkeypatch.setattr(JITFunction, "run", compile_only)
    yield kernels
    assert kernels
    for kernel in kernels:
        assert kernel.metadata.shared <= imagined.shared_memory, kernel.name
        assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == kernel.metadata.launch_pdl


def packed(compute, *shape):
    return allocate(shape, select(device.describe(META), compute, "triton"), META)


def tokens(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=META)


def matrix_instructions(kernels):
    """Per GEMM kernel, its matrix instructions in one string."""
    gemms = [k for k in kernels if k.name in ("_dense_kernel", "_grouped_kernel")]
    assert gemms
    pattern = r"(?:wgmma\.mma_async|mma\.sync|tcgen05\.mma)\S*"
    return [" ".join(set(re.findall(pattern, k.asm["ptx"]))) for k in gemms]


MATRIX_INSTRUCTION = {90: "wgmma", 100: "tcgen05", 103: "tcgen05"}


def intended(sm, compute):
    operands = "e4m3" if compute == "folded" else "bf16"
    if sm in (100, 103):  # these name a family of types
        operands = "f8f6f4" if compute == "folded" else "f16"
    return MATRIX_INSTRUCTION.get(sm, r"mma\.sync") + ".*" + operands


@pytest.mark.parametrize(
    ("sm", "compute"),
    [(sm, mode) for sm in SHARED_KIB for mode in COMPUTE_MODES if sm >= 89 or mode != "folded"],
)
def test_layers_use_the_intended_tensor_cores(compiled, sm, compute):
    for rows in (3, 2000):
        linear(tokens(rows, 1024), packed(compute, 3072, 1024), tokens(3072))
        choices = tokens(rows, 2, dtype=torch.float32), tokens(rows, 2, dtype=torch.int32)
        experts = packed(compute, 8, 512, 1024), packed(compute, 8, 1024, 256)
        fused_moe(tokens(rows, 1024), *experts, *choices)
    for found in matrix_instructions(compiled):
        assert re.search(intended(sm, compute), found)


@pytest.mark.parametrize("sm", [80, 89, 90, 100, 120])
def test_quantizers_convert_in_hardware_from_hopper_on(sm, compiled):
    fold(quantize(tokens(64, 256)))
    per_token_group_quant(tokens(64, 256))
    for kernel in compiled:
        assert ("cvt.rn.satfinite.e4m3x2.f32" in kernel.asm["ptx"]) == (sm >= 90)


@pytest.mark.parametrize("sm", [90])
@pytest.mark.parametrize("k", [2560, 16384, 1120])
@pytest.mark.parametrize("rows", [1, 4096])
def test_hopper_gemms_load_16_bytes_at_a_time_asynchronously(compiled, rows, k):
    assert tuning.choose(device.describe(META), "dense", "folded", rows, 4096, k).tile.stages > 2
    linear(tokens(rows, k), packed("folded", 4096, k))
    (gemm,) = [kernel for kernel in compiled if kernel.name == "_dense_kernel"]
    copies = re.findall(
        r"cp\.async\.c[ag]\.shared\.global \[.*?\], \[.*?\], (\w+)", gemm.asm["ptx"]
    )
    assert set(copies) == {"0x10"}


@pytest.mark.parametrize("sm", [89, 90])
def test_the_fused_norm_compiles(compiled, sm):
    x = tokens(3, 2560)
    BACKENDS["triton"].normalized(x, Norm(tokens(2560), 1e-6, tokens(3, 2560), tokens(3, 2560)))
    assert "rsqrt" in compiled[0].asm["ptx"]


@pytest.mark.parametrize("sm", [90])
@pytest.mark.parametrize("compute", ["folded", "weight-only"])
@pytest.mark.parametrize(("n", "k"), [(1536, 2048), (256, 7168), (14336, 8704)])
@pytest.mark.parametrize(("experts", "top_k"), [(128, 8), (10, 3)])
def test_warming_up_leaves_nothing_to_compile(imagined, monkeypatch, compute, n, k, experts, top_k):
    variants = set()
    monkeypatch.setattr(triton.runtime.driver.active, "get_current_device", lambda: "none compiled")
    hook = lambda *, key, fn, **_: variants.add((fn.name, key)) or True  # noqa: E731
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", hook)  # True skips the compiler
    dense = packed(compute, n, k)
    stacks = packed(compute, experts, n, k), packed(compute, experts, k, n // 2)

    def run(row_counts, token_counts):
        for rows in row_counts:
            linear(tokens(rows, k), dense)
        for count in token_counts:
            fused_moe(tokens(count, k), *stacks, *warm_up.even_routes(count, experts, top_k, META))

    run(
        warm_up.dense_row_counts(dense, torch.bfloat16),
        warm_up.expert_token_counts(experts, top_k, 20000),
    )
    known, rng = set(variants), random.Random(0)
    sizes = [int(20000 ** rng.random()) for _ in range(150)]
    run(sizes, sizes)
    assert variants == known and len(known) > 8
