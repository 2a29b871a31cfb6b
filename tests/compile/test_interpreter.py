import os
import subprocess
import sys
from pathlib import Path


def test_triton_kernels_pass_the_op_tests_in_the_interpreter():
    """Checks indexing and masks without a GPU. Triton reads the switch at import: a new process."""
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", str(Path(__file__).parents[1] / "ops")],
        env={**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert result.returncode == 0, result.stdout[-4000:]
