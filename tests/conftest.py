import json
import shutil

import pytest
import torch

from support.models import seeded_checkpoint


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A small bf16 MoE checkpoint, not to be changed."""
    return seeded_checkpoint(tmp_path_factory.mktemp("model"), "moe")


@pytest.fixture
def source(model, tmp_path):
    """A copy of that to change."""
    return shutil.copytree(model, tmp_path / "source")


@pytest.fixture
def mxfp8(capsys):
    """Runs `quantize` or `inspect`, and returns what it prints as JSON."""
    from mxfp8_plugin.cli.main import main
    from support.targets import DEVICE

    threads = torch.get_num_threads()

    def run(*arguments, status=0):
        capsys.readouterr()
        got = main([*map(str, arguments), "--device", str(DEVICE), "--json"])
        result = json.loads(capsys.readouterr().out)
        assert status in (got, None), result
        return result

    yield run
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def release_gpu_memory():
    """Test processes share the GPU with each other and with their servers."""
    yield
    torch.cuda.empty_cache()


@pytest.fixture
def poisoned_outputs(monkeypatch):
    """Fill every new buffer with 0xFF, which is NaN in each float type and -1 in each index."""
    empty = torch.empty

    def poisoned(*args, **kwargs):
        tensor = empty(*args, **kwargs)
        if tensor.numel():
            tensor.view(-1).view(torch.uint8).fill_(0xFF)
        return tensor

    monkeypatch.setattr(torch, "empty", poisoned)
