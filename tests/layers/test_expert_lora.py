"""LoRA on quantized experts, through SGLang's runner, adapter pool and hooks."""

from contextlib import contextmanager

import pytest
from sglang.srt.lora.lora_registry import LoRARef

from mxfp8_plugin.integration.layers.method import quantized_layers
from support import zoo
from support.additions import add_adapter
from support.host_kernels import experts_lora_kernels
from support.layers import differences, update
from support.runner import error, reference_logprobs, running, served_logprobs
from support.updates import tensors_of
from support.zoo import TOLERANCE

TARGETS = "gate_proj", "up_proj", "down_proj"
FLAGS = {"quantization": "mxfp8", "dtype": "float32", "lora_target_modules": set(TARGETS)}
FLAGS |= {"enable_lora": True, "max_lora_rank": 16, "lora_backend": "torch_native"}
pytestmark = pytest.mark.usefixtures("weight_only")


@contextmanager
def with_adapter(path, adapter):
    """Yields the runner, and for each sequence the adapter that it asks for."""
    paths = [LoRARef(lora_name="a", lora_path=str(adapter), pinned=False)]
    with experts_lora_kernels(), running(path, lora_paths=paths, **FLAGS) as runner:
        yield runner, [*runner.lora_manager.loras, None] * 4


# GLM-4 MoE has a routed scaling factor. MiniMax-M3 has GPT-OSS's SwiGLU, but not its row order.
@pytest.mark.parametrize("name", ["qwen3_moe", "glm4_moe", "minimax_m3"])
def test_an_adapter_changes_only_the_requests_that_ask_for_it(tmp_path, name):
    model = zoo.build(name)
    path, base = zoo.save(model, name, tmp_path / "bf16", served="float32"), zoo.rounded(model)
    adapted = reference_logprobs(
        add_adapter(base, tmp_path / "adapter", TARGETS, only_experts=True)
    )
    with with_adapter(path, tmp_path / "adapter") as (runner, adapters):
        mixed, without = served_logprobs(runner, adapters=adapters), served_logprobs(runner)
    plain = reference_logprobs(base)
    assert error(mixed[::2], adapted[::2]) < TOLERANCE < error(adapted, plain) / 1000
    assert max(error(mixed[1::2], plain[1::2]), error(without, plain)) < TOLERANCE


def test_an_update_reaches_experts_that_lora_wraps(tmp_path):
    old, model = zoo.build("qwen3_moe", seed=1), zoo.build("qwen3_moe")
    path = zoo.save(model, "qwen3_moe", tmp_path / "new")
    adapted = reference_logprobs(add_adapter(zoo.rounded(model), tmp_path / "adapter", TARGETS))
    started = with_adapter(zoo.save(old, "qwen3_moe", tmp_path / "old"), tmp_path / "adapter")
    with started as (runner, adapters):
        experts = runner.model.model.layers[0].mlp.experts
        with pytest.raises(ValueError, match="reads it directly"):
            experts.w13_weight.float()
        assert len(list(quantized_layers(runner.model))) == zoo.KINDS["qwen3_moe"].layers
        # SGLang does this before it captures CUDA graphs.
        runner.lora_manager.lora_backend.init_cuda_graph_moe_buffers(4, 2, None, experts)
        update(runner.model, tensors_of(path))
        assert differences(runner.model, path) is None
        assert error(served_logprobs(runner, adapters=adapters)[::2], adapted[::2]) < TOLERANCE
