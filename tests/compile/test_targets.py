"""The real launchers, compiled for each GPU without one."""

import random
import re
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from mxfp8_kernels import (
    PackedTensor,
    fold,
    fused_moe,
    grouped_gemm,
    linear,
    per_token_group_quant,
    quantize,
)
from mxfp8_kernels.backends import deep_gemm
from mxfp8_kernels.backends.registry import BACKENDS, default_compute, select
from mxfp8_kernels.core import device
from mxfp8_kernels.core.operands import Activation, Experts, Norm
from mxfp8_kernels.formats import COMPUTE_MODES
from mxfp8_kernels.host import KvSlots, Rotary, masked_experts, rotate, warm_up
from mxfp8_kernels.ops import folding, training
from mxfp8_kernels.ops.packing import allocate
from mxfp8_kernels.tiles import selection
from support.meta_weights import formats_on

META = torch.device("meta")
GELU = Activation("gelu")


@pytest.fixture
def imagined(sm, monkeypatch):
    gpu = device.imagine(f"sm{sm}")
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
        assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == bool(kernel.metadata.launch_pdl)


def packed(compute, *shape, backend="triton"):
    return allocate(shape, select(device.describe(META), compute, backend), META)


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
    if sm >= 100 and compute == "exact":
        operands = r"mxf8f6f4\.block_scale"
    return MATRIX_INSTRUCTION.get(sm, r"mma\.sync") + ".*" + operands


def run_layers(compute, backend, row_counts):
    for rows in row_counts:
        linear(tokens(rows, 1024), packed(compute, 3072, 1024, backend=backend), tokens(3072))
        choices = tokens(rows, 2, dtype=torch.float32), tokens(rows, 2, dtype=torch.int32)
        experts = (packed(compute, 8, *s, backend=backend) for s in [(512, 1024), (1024, 256)])
        fused_moe(tokens(rows, 1024), *experts, *choices)


def slow_unless(quick, *values):
    return pytest.param(*values, marks=[] if quick else [pytest.mark.slow])


@pytest.mark.parametrize(
    ("sm", "compute"),
    [
        slow_unless(sm == 90 or mode == default_compute(device.imagine(f"sm{sm}")), sm, mode)
        for sm in device.SERVED_SMS
        for mode in COMPUTE_MODES
        if sm >= 89 or mode != "folded"
    ],
)
def test_layers_use_the_intended_tensor_cores(compiled, sm, compute):
    if (sm, compute) == (121, "exact") and triton.__version__ < "3.8":
        pytest.skip("this Triton emulates block scales on SM121")
    run_layers(compute, "triton", (3, 2000))
    for found in matrix_instructions(compiled):
        assert re.search(intended(sm, compute), found)


@pytest.mark.parametrize("sm", [slow_unless(sm in (80, 86, 90), sm) for sm in device.SERVED_SMS])
def test_weight_only_layers_decode_in_registers(compiled, sm):
    run_layers("weight-only", "triton-a16", (3, 600, 2000))
    for found in matrix_instructions(compiled):
        assert re.search(intended(sm, "weight-only"), found)
    assert "_widen_kernel" in [kernel.name for kernel in compiled]
    assert_decoded_in_registers(compiled, sm)


@pytest.mark.parametrize("sm", [slow_unless(sm == 90, sm) for sm in device.SERVED_SMS])
def test_masked_experts_compile(compiled, sm):
    for compute in COMPUTE_MODES if sm >= 89 else ("exact", "weight-only"):
        experts = Experts(*(packed(compute, 6, *shape) for shape in [(512, 9216), (9216, 256)]))
        counts = tokens(6, dtype=torch.int32)
        masked_experts(tokens(6, 64, 9216), experts._replace(activation=GELU), counts, 4, 2)
    assert "_masked_rows_kernel" in [kernel.name for kernel in compiled]


def assert_decoded_in_registers(compiled, sm):
    for kernel in compiled if sm not in (100, 103) else ():  # which multiply from memory alone
        loop = re.search(r"scf\.for.*?scf\.yield", kernel.asm["ttgir"], re.DOTALL)
        assert not (loop and re.search(r"local_alloc .*xbf16", loop[0])), kernel.name


@pytest.mark.parametrize("sm", [slow_unless(sm in (80, 90), sm) for sm in device.SERVED_SMS])
def test_four_bit_weights_take_one_multiplication_in_registers(compiled, sm):
    for items, dtype, scales in (
        (2048, torch.uint8, torch.uint8),
        (512, torch.int32, torch.bfloat16),
    ):
        parts = tokens(4, 256, items, dtype=dtype), tokens(4, 256, 128, dtype=scales)
        weight = PackedTensor(*parts, "weight-only", "triton-a16")
        grouped_gemm(tokens(8, 4096), weight, tokens(4, dtype=torch.int32))
    gemms = [kernel for kernel in compiled if kernel.name == "_grouped_kernel"]
    assert len(gemms) == 2 and all("fma.rn.bf16x2" in kernel.asm["ttgir"] for kernel in gemms)
    assert_decoded_in_registers(gemms, sm)


@pytest.mark.parametrize("sm", [slow_unless(sm == 90, sm) for sm in device.SERVED_SMS])
def test_every_weight_only_format_compiles(compiled, sm):
    for weight, dtype in formats_on(META):
        for rows in (8, 2000):
            grouped_gemm(tokens(rows, 2880, dtype=dtype), weight, tokens(4, dtype=torch.int32))
    for found in matrix_instructions(compiled):
        assert re.search(MATRIX_INSTRUCTION.get(sm, r"mma\.sync") + ".*f16", found)


@pytest.mark.parametrize("sm", [100, 120])
def test_few_tokens_pay_for_sixteen_block_scaled_rows(compiled, sm):
    linear(tokens(3, 1120), packed("exact", 3000, 1120))
    (gemm,) = [kernel for kernel in compiled if kernel.name == "_dense_kernel"]
    assert re.search(intended(sm, "exact"), gemm.asm["ptx"])
    sums = re.findall(r"(?:dot_scaled|mma_scaled) .*<(\d+x\d+)xf32", gemm.asm["ttgir"])
    assert set(sums) == {"128x16"}


@pytest.mark.parametrize("sm", [90])
def test_hopper_can_emulate_block_scales(compiled, sm):
    linear(tokens(3, 1024), packed("exact", 3072, 1024, backend="triton-mx"))
    assert re.search("wgmma.*bf16", *matrix_instructions(compiled))


@pytest.mark.parametrize(("sm", "compute"), [(90, "folded"), (100, "exact")])
def test_the_kernels_around_deep_gemm_compile(compiled, monkeypatch, sm, compute):
    library = Mock(get_mk_alignment_for_contiguous_layout=lambda: 128)
    monkeypatch.setattr(deep_gemm, "library", lambda: library)
    run_layers(compute, "deep_gemm", [3])
    assert {"_group_scaled_kernel", "_pad_kernel", "_unpad_kernel"} < {k.name for k in compiled}
    recipes = {call.kwargs["recipe"] for call in library.method_calls}
    assert recipes == {(1, 1, 32) if sm == 100 else (1, 128, 128)}


@pytest.mark.parametrize("sm", [80, 89, 90, 100, 120])
def test_quantizers_convert_in_hardware_from_hopper_on(sm, compiled):
    q = quantize(tokens(64, 256))
    fold(q)
    folding.row_errors(q)
    per_token_group_quant(tokens(64, 256))
    training.folded_weight(tokens(64, 256))
    for steps in ((True, False), (False, True), (True, True)):
        training.rounded(tokens(64, 256), torch.bfloat16, *steps)
    for kernel in compiled:
        assert ("cvt.rn.satfinite.e4m3x2.f32" in kernel.asm["ptx"]) == (sm >= 90)


@pytest.mark.parametrize("sm", [90])
@pytest.mark.parametrize("k", [2560, 16384, 1120])
@pytest.mark.parametrize("rows", [1, 4096])
def test_hopper_gemms_load_16_bytes_at_a_time_asynchronously(compiled, rows, k):
    assert selection.choose(device.describe(META), "dense", "folded", rows, 4096, k).tile.stages > 2
    linear(tokens(rows, k), packed("folded", 4096, k))
    (gemm,) = [kernel for kernel in compiled if kernel.name == "_dense_kernel"]
    copies = re.findall(
        r"cp\.async\.c[ag]\.shared\.global \[.*?\], \[.*?\], (\w+)", gemm.asm["ptx"]
    )
    assert set(copies) == {"0x10"}


@pytest.mark.parametrize("sm", [89, 90])
def test_the_fused_norm_compiles(compiled, sm):
    x = tokens(3, 2560)
    norm = Norm(tokens(2560), 1e-6, tokens(3, 2560), tokens(3, 2560))
    BACKENDS["triton"].quantizer.normalized(x, norm)
    assert "rsqrt" in compiled[0].asm["ptx"]


@pytest.mark.parametrize("sm", [90])
@pytest.mark.parametrize(
    "plan",
    [
        ("folded", "triton"),
        ("weight-only", "triton"),
        ("weight-only", "triton-a16"),
        ("exact", "triton-mx"),
    ],
    ids="/".join,
)
@pytest.mark.parametrize(("n", "k"), [(1536, 2048), (256, 7168), (14336, 8704)])
@pytest.mark.parametrize(("experts", "top_k"), [(128, 8), (10, 3)])
def test_warming_up_leaves_nothing_to_compile(imagined, monkeypatch, plan, n, k, experts, top_k):
    variants = set()
    monkeypatch.setattr(triton.runtime.driver.active, "get_current_device", lambda: "none compiled")
    hook = lambda *, key, fn, **_: variants.add((fn.name, key)) or True  # noqa: E731
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", hook)  # True skips the compiler
    dense, *stacks = (
        packed(plan[0], *shape, backend=plan[1])
        for shape in [(n, k), (experts, n, k), (experts, k, n // 2)]
    )

    def run(row_counts, token_counts):
        for rows in row_counts:
            linear(tokens(rows, k), dense)
        for count in token_counts:
            fused_moe(tokens(count, k), *stacks, *warm_up.even_routes(count, experts, top_k, META))

    run(
        warm_up.dense_row_counts(dense, torch.bfloat16),
        warm_up.expert_token_counts(stacks[0], torch.bfloat16, top_k, 20000),
    )
    known, rng = set(variants), random.Random(0)
    sizes = [int(20000 ** rng.random()) for _ in range(150)]
    run(sizes, sizes)
    assert variants == known and len(known) > 8


@pytest.mark.parametrize("sm", [80, 89, 90])
@pytest.mark.parametrize("rotated", [128, 64])
def test_the_rotary_kernel_stores_whole_vectors(compiled, sm, rotated):
    rotary = Rotary(32, 4, tokens(50, rotated, dtype=torch.float32), (tokens(128), tokens(128)))
    slots = tokens(3, dtype=torch.int64)
    rotate(tokens(3, 40 * 128), slots, rotary, KvSlots(tokens(9, 4, 128), tokens(9, 4, 128), slots))
    (kernel,) = compiled
    # A thread has 8 bytes of each rotated half of a head, and 16 of the columns after them.
    want = {"st.global.v2.b32"} | ({"st.global.v4.b32"} if rotated < 128 else set())
    assert set(re.findall(r"st\.global\S*", kernel.asm["ptx"])) == want
