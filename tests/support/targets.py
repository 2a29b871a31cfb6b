"""Where tests run: the GPU if there is one, else the CPU, or Triton's interpreter on request.

With TEST_AS=sm80, sm86 or sm89, a newer GPU runs the instructions and tiles of that architecture.
"""

import importlib.util
import os
from dataclasses import replace

import pytest
import torch

from mxfp8_kernels.backends.registry import BACKENDS
from mxfp8_kernels.core import device
from mxfp8_kernels.formats import COMPUTE_MODES

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
ON_GPU = torch.cuda.is_available() and not INTERPRETED
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
_HAS_SAVER = ON_GPU and importlib.util.find_spec("torch_memory_saver") is not None
MEMORY_SAVER = ["--enable-memory-saver"] * _HAS_SAVER

if ON_GPU and (older := os.environ.get("TEST_AS")):
    os.environ["TRITON_OVERRIDE_ARCH"] = older
    _real, _describe = device.describe(DEVICE), device.describe
    _older = replace(device.imagine(older), sm_count=_real.sm_count)
    device.describe = lambda where: _older if where.type == "cuda" else _describe(where)

if INTERPRETED:
    PLANS = [("folded", "triton"), ("weight-only", "triton")]
    SLOW_PLANS = [("exact", "triton"), ("exact", "triton-mx"), ("weight-only", "triton-a16")]
    DTYPES = [torch.float16]
else:
    PLANS = [
        (compute, name)
        for compute in COMPUTE_MODES
        for name, backend in BACKENDS.items()
        if backend.why_not(device.describe(DEVICE), compute, (16, 32)) is None
        and name not in (("reference", "batch-invariant") if ON_GPU else ())
    ]
    SLOW_PLANS = []
    DTYPES = [torch.bfloat16, torch.float16]


def slow_on_cpu(test):
    return test if ON_GPU else pytest.mark.slow(test)


def slow_if_interpreted(test):
    return pytest.mark.slow(test) if INTERPRETED else test


def launches(names, slow):
    return [pytest.param(name, marks=[pytest.mark.slow] * (name == slow)) for name in names]
