import pytest

from mxfp8_kernels.core import device
from support import interpreter
from support.targets import DTYPES, INTERPRETED, PLANS, SLOW_PLANS


@pytest.fixture(autouse=True)
def always_poisoned(poisoned_outputs):
    pass


@pytest.fixture(autouse=True)
def interpreter_as_gpu(monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(device, "describe", lambda _: device.Device("cuda", "interpreter", 89))
        interpreter.mend_bfloat16(monkeypatch)


@pytest.fixture(
    params=[*PLANS, *(pytest.param(p, marks=pytest.mark.slow) for p in SLOW_PLANS)], ids="/".join
)
def plan(request):
    return request.param


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param
