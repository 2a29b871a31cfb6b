import pytest


@pytest.fixture(params=["exact", "folded"])
def compute(request, monkeypatch):
    monkeypatch.setenv("MXFP8_COMPUTE", request.param)
    return request.param


@pytest.fixture
def weight_only(monkeypatch):
    monkeypatch.setenv("MXFP8_COMPUTE", "weight-only")
