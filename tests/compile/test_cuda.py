"""The CUDA and CUTLASS libraries, built without a GPU."""

import json
import os
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import triton

from mxfp8_kernels.backends.cutlass import CUTLASS
from mxfp8_kernels.cuda import jit, toolchain
from mxfp8_kernels.cuda.hopper import gemv_library, library
from mxfp8_kernels.cuda.hopper import grouped_library as cutlass
from mxfp8_kernels.tiles import hopper_grouped
from mxfp8_kernels.tiles.hopper_dense import KERNELS, kernels_for
from mxfp8_plugin.cli.main import main
from support.fork import ahead_on_path
from support.wheel import install_wheel

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
EMPTY = {"a.cu": 'extern "C" int answer() { return 42; }'}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "sglang-mxfp8"


def machine_code(path):
    environment = {"PATH": str(CUOBJDUMP.parent)}  # it calls nvdisasm
    return subprocess.check_output([CUOBJDUMP, "-sass", path], text=True, env=environment)


# As in an image with no CUDA toolkit: only programs that pip installed are found.
WITHOUT_TOOLKIT = """
import shutil, sys
which = shutil.which
shutil.which = lambda name: which(name) if name.startswith(sys.prefix) else None
from mxfp8_plugin.cli.main import main
import mxfp8_kernels
assert mxfp8_kernels.__file__.startswith(sys.argv[1])
sys.exit(main(["build", "--dtype", "bfloat16", "--json"]))
"""


@pytest.fixture(scope="module", params=["wheel", pytest.param("toolkit", marks=pytest.mark.slow)])
def built(request, tmp_path_factory):
    """The files that `mxfp8 build` makes, from a wheel with pip's nvcc, or with the toolkit's."""
    folder = tmp_path_factory.mktemp("built")
    command = [Path(sys.executable).with_name("mxfp8"), "build", "--dtype", "bfloat16", "--json"]
    env = {**os.environ, "XDG_CACHE_HOME": str(folder)}
    if request.param == "wheel":
        site = install_wheel(folder)
        command, env = [sys.executable, "-c", WITHOUT_TOOLKIT, site], env | ahead_on_path(site)
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert (f"with {sys.prefix}" in result.stderr) == (request.param == "wheel")
    return [Path(name) for name in json.loads(result.stdout)["files"]]


def test_what_was_built_ahead_is_found_without_a_compiler(built, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(built[0].parents[1]))
    monkeypatch.setattr(toolchain, "compilers", list)
    assert [part.library_file(torch.bfloat16) for part in (library, cutlass, gemv_library)] == built
    for part in (library, cutlass) if not torch.cuda.is_available() else ():
        with pytest.raises(toolchain.BuildError, match=r"\.so cannot run"):
            part.load.__wrapped__(torch.bfloat16, False)
    with pytest.raises(
        toolchain.BuildError, match=r"cutlass cannot run experts: nvcc.*mxfp8 build"
    ):
        CUTLASS.grouped.require_kernels(torch.float16)


def test_the_grouped_gemm_has_an_instruction_for_every_width(built):
    pattern = r"grouped_gemm_kernelILi(\d)ELi(\d)ELi(\d+)E(.*?)\.{10}"
    kernels = re.findall(pattern, machine_code(built[1]), re.DOTALL)
    assert {tuple(map(int, kernel[:3])) for kernel in kernels} == set(hopper_grouped.KERNELS)
    for _, slabs, widest, code in kernels:
        assert "UTMALDG" in code and "LDGSTS" in code and "ACQBULK" in code
        mmas = re.findall(r"QGMMA\.64x(\d+)x32\.F32\.E4M3\.E4M3", code)
        assert set(map(int, mmas)) == set(range(16, int(widest) + 1, 16))
        assert len(re.findall(r"QGMMA.*gsb0", code)) * 4 * int(slabs) == len(mmas)
        assert not re.search(r"\b(LDL|STL)\b", code[code.index("QGMMA") : code.rindex("QGMMA")])


def test_headers_are_part_of_the_key_and_missing_ones_are_named(tmp_path, monkeypatch, capsys):
    paths = []
    for index, answer in enumerate([1, 1, 2]):
        (tmp_path / str(index)).mkdir()
        (tmp_path / str(index) / "a.h").write_text(f"int answer = {answer};")
        paths.append(jit.build("x", {"a.cu": "#include <a.h>"}, headers=tmp_path / str(index)))
    assert paths[0] == paths[1] != paths[2]
    monkeypatch.setenv("CUTLASS_PATH", str(tmp_path))
    assert main(["build"]) == 1
    assert f"{tmp_path}/include does not hold CUTLASS's headers" in capsys.readouterr().err


def test_every_dense_gemm_runs_fp8_wgmma_with_tma_and_pdl(built):
    sass = machine_code(built[0])
    kernels = re.findall(r"dense_gemm_kernelILi(\d)ELi(\d+)ELb(\d)E(.*?)\.{10}", sass, re.DOTALL)
    assert {tuple(map(int, kernel[:3])) for kernel in kernels} == set(KERNELS)
    for _, width, _, code in kernels:
        assert "UTMALDG" in code and "UTMASTG" in code and "ACQBULK" in code
        mmas = re.findall(r"QGMMA\.64x(\d+)x32\.F32\.E4M3\.E4M3.*?;", code)
        assert set(mmas) == {width}
        # If the compiler serialized the WGMMAs, each would end a commit group (gsb0).
        assert len(re.findall(r"QGMMA.*gsb0", code)) * 4 == len(mmas)
        first, last = code.index("QGMMA"), code.rindex("QGMMA")
        assert not re.search(r"\b(LDL|STL)\b", code[first:last])


def test_every_gemv_streams_its_weights_into_mmas_without_spilling(built):
    kernels = re.findall(
        r"Function : \w*?([a-z_]+_kernel)(.*?)\.{10}", machine_code(built[2]), re.S
    )
    assert len(kernels) == 4 + 2 * 2 + 6  # dense, both halves of the experts, and the router
    for _, code in kernels:
        assert "LDGSTS.E.BYPASS.128" in code and "ACQBULK" in code
        assert not re.search(r"desc\[UR\d*[13579]\]", code)  # a descriptor is an aligned pair
        assert not re.search(r"\b(LDL|STL)\b", code[code.index("HMMA") : code.rindex("HMMA")])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "suffix"), [("bfloat16", r"\.BF16 "), ("float16", " ")])
def test_the_weight_only_gemms_batch_wgmmas_with_weights_in_registers(capsys, dtype, suffix):
    assert main(["build", "--weight-only", "--dtype", dtype, "--json"]) == 0
    dense, grouped, _ = map(machine_code, json.loads(capsys.readouterr().out)["files"])
    kernels = re.findall(
        r"gemm_kernelILi(\d)ELi(\d+)EL[bi](\d+)E(.*?)\.{10}", dense + grouped, re.S
    )
    built = {tuple(map(int, kernel[:3])) for kernel in kernels}
    assert built == {*kernels_for(w8a16=True), *hopper_grouped.W8A16_KERNELS}
    for *_, code in kernels:
        mmas = re.findall(rf"HGMMA\.64x\d+x16\.F32{suffix}R\d+, R\d+, gdesc", code)
        assert len(mmas) == code.count("HGMMA") >= 2 * len(re.findall("HGMMA.*gsb0", code))
        assert not re.search(r"\b(LDL|STL)\b", code[code.index("HGMMA") : code.rindex("HGMMA")])


def test_a_library_is_built_once_and_again_when_its_source_changes(cache, monkeypatch, caplog):
    with ThreadPoolExecutor(2) as ranks:
        paths = set(ranks.map(lambda _: jit.build("x", EMPTY), range(2)))
    assert len(paths) == caplog.text.count("Building") == 1
    monkeypatch.setattr(toolchain, "compilers", list)
    assert {jit.build("x", EMPTY)} == paths
    with pytest.raises(toolchain.BuildError, match="nvcc is neither"):
        jit.build("x", {"a.cu": EMPTY["a.cu"] + " "})


def test_a_failed_build_says_why_and_leaves_no_library(cache):
    with pytest.raises(toolchain.BuildError, match="nonsense"):
        jit.build("x", {"a.cu": "nonsense"})
    assert [path.suffix for path in cache.iterdir()] == [".lock"]


def test_having_nowhere_to_build_is_a_build_error(tmp_path, monkeypatch):
    def homeless():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.setattr(Path, "home", homeless)
    for folder in ("", "/proc/nowhere", "/" + "x" * 300):
        monkeypatch.setenv("XDG_CACHE_HOME", folder)
        with pytest.raises(toolchain.BuildError, match="set XDG_CACHE_HOME"):
            jit.build("x", EMPTY)


def test_each_architecture_has_a_library_of_its_own():
    kernel = {"a.cu": "__global__ void kernel() {}"}
    for sm in (90, 120):
        sass = machine_code(jit.build("x", kernel, sm=sm))
        assert set(re.findall(r"code for (\w+)", sass)) == {f"sm_{sm}a"}


def test_the_first_compiler_that_is_new_enough_is_chosen(tmp_path, monkeypatch):
    paths = [str(tmp_path / version) for version in ("broken", "12.4", "12.5", "12.8")]
    for path in map(Path, paths):
        path.write_text(f"#!/bin/sh\necho Cuda compilation tools, release {path.name}, V0\n")
        path.chmod(0o755)
    monkeypatch.setattr(toolchain, "compilers", lambda: paths)
    assert [toolchain.find_nvcc(sm) for sm in (90, 100)] == paths[2:]
    with pytest.raises(toolchain.BuildError, match=r"12\.8 cannot build for SM121: .* 12\.9 or"):
        jit.build("x", EMPTY, sm=121)
    with pytest.raises(toolchain.BuildError, match="no CUDA kernels for SM80"):
        jit.build("x", EMPTY, sm=80)


def test_a_library_that_builds_in_the_background_is_waited_for(cache, caplog):
    def small(dtype):
        return jit.build("x", EMPTY)

    jit.build_in_background(small, torch.bfloat16)
    while not caplog.records:
        time.sleep(0.01)
    assert small(torch.bfloat16).is_file()
    assert [record.threadName != "MainThread" for record in caplog.records] == [True, True]
