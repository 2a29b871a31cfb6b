import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("which", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_triton_kernels_pass_the_op_tests_in_the_interpreter(which):
    """Checks indexing and masks without a GPU. Triton reads the switch at import: a new process."""
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-qx", "-m", which, Path(__file__).parents[1] / "ops"],
        env={**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=1800,
    )
    assert result.returncode == 0, result.stdout[-4000:]
