import pytest
import torch

from mxfp8_kernels import device
from support.targets import DTYPES, INTERPRETED, PLANS


@pytest.fixture(autouse=True)
def poisoned_outputs(monkeypatch):
    """Fill every new buffer with 0xFF, which is NaN in each float type and -1 in each index."""
    empty = torch.empty

    def poisoned(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        if tensor.numel():
            tensor.view(-1).view(torch.uint8).fill_(0xFF)
        return tensor

    monkeypatch.setattr(torch, "empty", poisoned)


@pytest.fixture(autouse=True)
def interpreter_as_gpu(monkeypatch):
    if INTERPRETED:
        monkeypatch.setattr(device, "describe", lambda _: device.Device("cuda", "interpreter", 89))


@pytest.fixture(params=PLANS, ids="/".join)
def plan(request):
    return request.param


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param
