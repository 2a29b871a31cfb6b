"""The CUTLASS collective GEMMs without a GPU: their SASS, and their set-up code run on the host."""

import ctypes
import re
import subprocess
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton

from mxfp8_kernels import quantize
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.operands import Operand
from mxfp8_kernels.core.packed import PackedTensor
from mxfp8_kernels.cuda import abi, toolchain
from mxfp8_kernels.cuda.cutlass import block_scaled, blockwise, collective
from mxfp8_kernels.cuda.jit import build_with_headers
from mxfp8_kernels.formats import E4M3
from support.numerics import activations, decode, weights, worst_row_error
from support.scaled import EDGES, block_scaled_case, blockwise_case, ends_of, swizzled

TOOLS = Path(triton.__file__).parent / "backends" / "nvidia" / "bin"
BF16, FP16 = torch.bfloat16, torch.float16
LIBRARIES = [(part, sm) for part in (block_scaled, blockwise) for sm in part.RECIPE.widths]
INSTRUCTIONS = {
    (blockwise, 90): r"QGMMA\.64x128x32\.F32\.E4M3\.E4M3",
    (blockwise, 100): r"UTCQMMA.*idesc\[\w+\], !?UP",
    (blockwise, 120): r"QMMA\.16832\.F32\.E4M3\.E4M3",
    (block_scaled, 100): r"UTCQMMA.*idesc\[\w+\], tmem",  # where the scales are
    (block_scaled, 120): r"QMMA\.SF\.16832\.F32\.E4M3\.E4M3\.E8",
}


def named(value):
    return value.RECIPE.name if hasattr(value, "RECIPE") else str(value)


@pytest.fixture(scope="module", autouse=True)
def empty_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("built")))
        yield


def build_quickly(name, files, sm, level):
    """Optimizes the host's code less, which does not change the GPU's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVCC_APPEND_FLAGS", f"-O{level}")
        return build_with_headers(name, files, [], sm)


def library_of(path, prefix):
    functions = [
        getattr(ctypes.CDLL(path), f"{prefix}_{name}") for name in collective.Library._fields
    ]
    for function in functions:
        function.argtypes, function.restype = [ctypes.c_char_p], ctypes.c_char_p
    return collective.Library(*functions)


def measure(library, width, n=256, k=256, address=0):
    """Returns the library's error message or None, and the sizes that it reports."""
    sizes = collective.Sizes()
    pointers = address, *[0] * 7, ctypes.addressof(sizes), 0
    return library.measure(abi.COLLECTIVE.pack(*pointers, 3, 2, n, k, width, 0, 148)), sizes


def dump(option, path):
    command = [TOOLS / "cuobjdump", option, path]
    return subprocess.check_output(command, text=True, env={"PATH": str(TOOLS)})  # for nvdisasm


def check_machine_code(part, sm, dtype, path, widths):
    family, sass = collective.FAMILIES[sm], dump("-sass", path)
    assert set(re.findall(r"code for (\w+)", sass)) == {f"sm_{sm}a"}
    kernels = re.findall(r"Function : \S*device_kernel(.*?)\.{10}", sass, re.DOTALL)
    assert len(kernels) == len(widths) == len(re.findall(r"Function : \S*set_up_kernel", sass))
    for code in kernels:
        mmas = list(re.finditer(INSTRUCTIONS[part, family], code))
        assert mmas and "UTMASTG" in code
        # Loads in flight are waited for before their descriptors are replaced.
        assert re.search("CMDFLUSH (CCTL )+LDG", " ".join(re.findall(r"UTMA([A-Z]+)", code)))
        assert ("F2FP.BF16.F32" if dtype == BF16 else "F2FP.F16.F32") in code
        if family == 90:  # if the compiler serialized the WGMMAs, each would end a commit group
            assert len(re.findall(r"QGMMA.*gsb0", code)) * 4 == len(mmas)
        assert not re.search(r"\b(LDL|STL)\b", code[mmas[0].start() : mmas[-1].end()])
    usage = re.findall(r"STACK:(\d+) SHARED:(\d+)", dump("-res-usage", path))
    assert len(usage) == 2 * len(widths) and all(int(stack) <= 128 for stack, _ in usage)
    # CUDA reserves 1 KiB for itself, outside the limit.
    static = max(0, max(int(shared) for _, shared in usage) - 1024)
    for width in widths:
        failure, sizes = measure(library_of(path, "mxfp8"), width)
        assert (
            not failure and 0 < sizes.shared_memory + static <= (99 if family == 120 else 227) << 10
        )


@pytest.mark.parametrize("sm", [100, 120])
def test_the_narrowest_mxfp8_kernel_compiles(sm):
    widths = block_scaled.RECIPE.widths[sm][:1]
    path = build_quickly("narrow", block_scaled.RECIPE.sources(sm, widths), sm, 0)
    check_machine_code(block_scaled, sm, BF16, path, widths)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "sm", "dtype"),
    [
        *((part, sm, BF16) for part, sm in LIBRARIES),
        *((part, sm, FP16) for part in (block_scaled, blockwise) for sm in (103, 121)),
        (blockwise, 90, FP16),
    ],
    ids=named,
)
def test_every_library_compiles(part, sm, dtype):
    path = part.library_file(sm, dtype)
    check_machine_code(part, sm, dtype, path, part.RECIPE.widths[collective.FAMILIES[sm]])
    if not torch.cuda.is_available():
        with pytest.raises(toolchain.BuildError, match=r"\.so cannot run"):
            part.load(sm, dtype)


@cache
def host_file():
    files, exports = {}, ""
    for part, sm in LIBRARIES:
        name, template, widths = part.RECIPE
        files |= part.RECIPE.sources(sm, widths[sm])
        kernels = ", ".join(f"mxfp8::{template}<{sm}, {width}>" for width in widths[sm])
        exports += f"ON_HOST({name}_{sm}, {kernels})\n"
    files["library.cu"] = Path(__file__).with_name("collective_on_host.cu").read_text()
    return build_quickly("host", files | {"libraries.h": exports}, 90, 1)


def on_host(part, sm):
    return library_of(host_file(), f"{part.RECIPE.name}_{sm}")


@pytest.fixture
def sm(request, monkeypatch):
    """Makes CPU tensors pass for that GPU's, with the host's library in place of its own."""
    pretended = SimpleNamespace(describe=lambda _: Device("cuda", "host", request.param, 148))
    for module in (collective, block_scaled, blockwise):
        monkeypatch.setattr(module, "device", pretended)
    monkeypatch.setattr(collective, "current_stream", lambda _: 0)
    for part in (block_scaled, blockwise):
        monkeypatch.setattr(part, "load", lambda sm, _, part=part: on_host(part, sm))
    return request.param


@pytest.mark.parametrize("sm", [100, 120], indirect=True)
@pytest.mark.parametrize("gathered", [False, True])
@pytest.mark.parametrize(
    ("counts", "n", "k"),
    [
        (EDGES, 136, 160),
        ([1], 8, 32),
        ([0, 0], 128, 128),
        ([128, 128, 0, 127, 1, 130], 264, 1184),
        ([0, 2, 0, 0, 1] * 60, 16, 2080),
    ],
)
def test_cutlass_finds_every_block_scale(sm, counts, n, k, gathered, poisoned_outputs):
    x, weight, ends, gather, want = block_scaled_case(counts, n, k, gathered)
    y = block_scaled.grouped_gemm(x, weight, ends, BF16, gather)
    assert worst_row_error(y[: len(want)], want) <= 5e-3
    assert len(y) == len(want) + 5 and y[len(want) :].isnan().all()


@pytest.mark.parametrize("sm", [90, 100, 120], indirect=True)
@pytest.mark.parametrize(("counts", "n", "k"), [(EDGES, 256, 384), ([0, 2, 1] * 99, 136, 128)])
def test_cutlass_finds_every_blockwise_scale(sm, counts, n, k, poisoned_outputs):
    x, weight, want = blockwise_case(counts, 128 if sm == 120 and n % 128 else n, k)
    assert worst_row_error(blockwise.grouped_gemm(x, weight, ends_of(counts), BF16), want) <= 5e-3


@pytest.mark.parametrize("sm", [100], indirect=True)
@pytest.mark.parametrize("gathered", [False, True])
def test_offsets_past_two_billion(sm, gathered):
    """Only the last expert and the last rows are ever touched, so the rest takes no memory."""
    rows, experts, n = 1 << 19, 128, 4352
    x, w = quantize(activations(3, n, BF16)), quantize(weights(1, n, n))

    def ending_in(last, count):
        whole = torch.empty((count, *last.shape[1:]), dtype=last.dtype)
        whole[-len(last) :] = last
        return whole

    data, scales = ending_in(w.data, experts), ending_in(swizzled(w.scales), experts)
    y = block_scaled.grouped_gemm(
        Operand(ending_in(x.data, rows), ending_in(x.scales, rows)),
        PackedTensor(data, scales, "exact", "cutlass"),
        ends_of([0] * (experts - 2) + [0 if gathered else rows - 3, 3]),
        BF16,
        torch.arange(rows - 3, rows, dtype=torch.int32) if gathered else None,
    )
    assert worst_row_error(y[-3:], decode(x) @ decode(w)[0].T) <= 5e-3


@pytest.mark.parametrize(("part", "family"), LIBRARIES, ids=named)
def test_a_shape_is_refused_when_cutlass_cannot_implement_it(part, family):
    library, gpu = on_host(part, family), Device("cuda", "host", family)
    for width in part.RECIPE.widths[family]:
        for n, k in [(n, 256) for n in (4, 8, 100, 128, 136, 192)] + [(128, 8), (128, 136)]:
            assert bool(measure(library, width, n, k)[0]) == bool(part.why_not(gpu, (n, k)))
        assert b"aligned" in measure(library, width, address=8)[0]
    assert b"no kernel" in measure(library, 7)[0]


@pytest.mark.parametrize("sm", [100], indirect=True)
def test_plain_weight_scales_are_refused_and_no_rows_are_not(sm):
    x, weight, ends, _, _ = block_scaled_case([0, 0], 128, 128, False)
    plain = PackedTensor(weight.data, weight.scales.view(2, 128, 4), "exact", "cutlass")
    with pytest.raises(ValueError, match=r"weight's scales must be contiguous \[2, 1, 1, 32, 4, 4"):
        block_scaled.grouped_gemm(x, plain, ends, BF16)
    none = Operand(torch.empty((0, 128), dtype=E4M3), x.scales[:0])
    assert block_scaled.grouped_gemm(none, weight, ends, BF16).shape == (0, 128)


def test_few_tokens_take_the_narrow_tile():
    cases = [(100, 8), (103, 64 * 128), (100, 64 * 128 + 1), (121, 8), (120, 1 << 20)]
    widths = [block_scaled.RECIPE.width(sm, rows, 128) for sm, rows in cases]
    assert widths == [64, 64, 128, 32, 128]


def test_other_gpus_and_types_are_refused():
    for gpu in (Device("cuda", "H100", 90), Device("cuda", "Thor", 110), Device("rocm", "MI300")):
        assert block_scaled.why_not(gpu, None) == "it needs SM100, SM103, SM120 or SM121"
    assert "multiple of 128" in blockwise.why_not(Device("cuda", "H100", 90), (2, 128, 160))
    with pytest.raises(
        toolchain.BuildError, match="no blockwise GEMM for SM89: it needs SM90, SM100"
    ):
        blockwise.library_file(89, BF16)
    with pytest.raises(toolchain.BuildError, match=r"not torch\.float32"):
        block_scaled.library_file(100, torch.float32)
