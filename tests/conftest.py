import pytest
import torch


@pytest.fixture(autouse=True)
def release_gpu_memory():
    """Test processes share the GPU with each other and with their servers."""
    yield
    torch.cuda.empty_cache()
