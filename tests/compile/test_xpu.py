import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from mxfp8_kernels.core import device


@pytest.mark.slow
def test_weight_only_kernels_compile_for_intels_matrix_engines(tmp_path):
    """Intel's Triton replaces the other, so it gets a folder and a process of its own."""
    install = ["-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path]
    subprocess.run([sys.executable, *install, "triton-xpu==3.3.0b1"], check=True)
    here = Path(__file__).parent
    path = os.pathsep.join(map(str, [tmp_path, here.parent, here.parents[1] / "kernels"]))
    output = subprocess.check_output(
        [sys.executable, here / "compile_for_xpu.py"], env={**os.environ, "PYTHONPATH": path}
    )
    kernels = json.loads(output.splitlines()[-1])
    assert {"_dense_kernel", "_grouped_kernel", "_route_kernel"} < {name for name, *_ in kernels}
    for name, size, shared, uses_matrix_engine in kernels:
        assert size > 0 and shared <= device.imagine("xpu").shared_memory, name
        assert uses_matrix_engine == (name in ("_dense_kernel", "_grouped_kernel")), name
