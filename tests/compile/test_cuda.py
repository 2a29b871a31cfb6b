"""The CUDA library, built without a GPU."""

import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import triton

from mxfp8_kernels.cuda import build, library
from mxfp8_kernels.hopper_tiles import KERNELS

CUOBJDUMP = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "cuobjdump"
EMPTY = {"a.cu": 'extern "C" int answer() { return 42; }'}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "sglang-mxfp8"


def test_every_gemm_multiplies_fp8_from_asynchronous_copies():
    path = library.library_file(torch.bfloat16)
    environment = {"PATH": str(CUOBJDUMP.parent)}  # it calls nvdisasm
    sass = subprocess.check_output([CUOBJDUMP, "-sass", path], text=True, env=environment)
    kernels = re.findall(r"dense_gemm_kernelILi(\d)ELi(\d+)ELb(\d)E(.*?)\.{10}", sass, re.DOTALL)
    assert {tuple(map(int, kernel[:3])) for kernel in kernels} == set(KERNELS)
    for _, width, _, code in kernels:
        assert "UTMALDG" in code and "UTMASTG" in code and "ACQBULK" in code
        products = re.findall(r"QGMMA\.64x(\d+)x32\.F32\.E4M3\.E4M3.*?;", code)
        assert set(products) == {width}
        # The compiler may serialize them, and then each one ends a group.
        assert len(re.findall(r"QGMMA.*gsb0", code)) * 4 == len(products)
        first, last = code.index("QGMMA"), code.rindex("QGMMA")
        assert not re.search(r"\b(LDL|STL)\b", code[first:last])
    if not torch.cuda.is_available():
        with pytest.raises(build.BuildError, match=f"{path.name} cannot run"):
            library.load.__wrapped__(torch.bfloat16)


def test_a_library_is_built_once_and_again_when_its_source_changes(cache, monkeypatch, caplog):
    with ThreadPoolExecutor(2) as ranks:
        paths = set(ranks.map(lambda _: build.build("x", EMPTY), range(2)))
    assert len(paths) == caplog.text.count("Building") == 1
    monkeypatch.setattr(build, "find_nvcc", lambda: None)
    assert {build.build("x", EMPTY)} == paths
    with pytest.raises(build.BuildError, match="nvcc is neither"):
        build.build("x", {"a.cu": EMPTY["a.cu"] + " "})


def test_a_failed_build_says_why_and_leaves_no_library(cache):
    with pytest.raises(build.BuildError, match="nonsense"):
        build.build("x", {"a.cu": "nonsense"})
    assert [path.suffix for path in cache.iterdir()] == [".lock"]


def test_having_nowhere_to_build_is_a_build_error(tmp_path, monkeypatch):
    def homeless():
        raise RuntimeError("Could not determine home directory.")

    monkeypatch.setattr(Path, "home", homeless)
    for folder in ("", "/proc/nowhere", "/" + "x" * 300):
        monkeypatch.setenv("XDG_CACHE_HOME", folder)
        with pytest.raises(build.BuildError, match="set XDG_CACHE_HOME"):
            build.build("x", EMPTY)
