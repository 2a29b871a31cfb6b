import pytest
import torch

from support.models import seeded_checkpoint


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A small bf16 MoE checkpoint, not to be changed."""
    return seeded_checkpoint(tmp_path_factory.mktemp("model"), "moe")


@pytest.fixture(autouse=True)
def release_gpu_memory():
    """Test processes share the GPU with each other and with their servers."""
    yield
    torch.cuda.empty_cache()
