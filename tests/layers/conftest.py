import pytest

from support.models import seeded_checkpoint


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return seeded_checkpoint(tmp_path_factory.mktemp("model"), "moe")


@pytest.fixture(params=["exact", "folded"])
def compute(request, monkeypatch):
    monkeypatch.setenv("MXFP8_COMPUTE", request.param)
    return request.param
