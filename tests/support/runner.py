"""SGLang's real ModelRunner in this process: its model class, KV cache and attention backend."""

import importlib
import os
import tempfile
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.distributed import bootstrap, parallel_state
from sglang.srt.runtime_context import SpawnRanks, publish, reset_context

from mxfp8_plugin.integration.startup import cpu
from support.host_kernels import host_kernels
from support.layers import resolved_arguments
from support.targets import ON_GPU

# SGLang's own driver of a runner without a scheduler, which 1.0.1 renamed.
_DRIVER = "model_batch" if importlib.util.find_spec("sglang.benchmark.model_batch") else "one_batch"
driver = importlib.import_module(f"sglang.benchmark.{_DRIVER}")

_TOKENS = torch.randint(3, 250, (8, 48), generator=torch.Generator().manual_seed(0)).tolist()
_DECODED = 3
# The last tokens of each are decoded, and the others prefilled.
SEQUENCES = [tokens[: 6 + 6 * i] for i, tokens in enumerate(_TOKENS)]


@contextmanager
def running(path, **flags):
    if ON_GPU:
        pytest.skip("SGLang picks its CUDA operators wherever it sees a GPU")
    flags = {"max_total_tokens": 512, "max_running_requests": 8, **flags}
    arguments = resolved_arguments(path, **flags)
    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, gpu_id=0))
    with ExitStack() as stack:
        meeting = f"file://{stack.enter_context(tempfile.TemporaryDirectory())}/meet"
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": meeting}
        stack.enter_context(mock.patch.dict(os.environ, loopback))
        stack.enter_context(mock.patch.object(driver, "get_tokenizer"))
        stack.enter_context(mock.patch.object(driver, "suppress_other_loggers"))
        stack.enter_context(mock.patch("gc.collect"))  # most of a small model's start-up
        stack.enter_context(host_kernels())
        try:
            cpu._patch_worker(1)
            driver._init_process_global_configs()
            yield driver.load_model(arguments, SimpleNamespace(nccl_port=0), 0, 0)[0].torch_runner
        finally:
            getattr(driver, "_SERVED_MODEL_SCOPE", ExitStack()).close()
            torch.set_default_dtype(torch.float32)
            parallel_state.destroy_model_parallel()
            parallel_state.destroy_distributed_environment()
            bootstrap.reset_parallel_initialised()
            reset_context()


def served_logprobs(runner, sequences=SEQUENCES, adapters=()):
    """[sequences, steps, vocabulary], after the prefill and after each step of decoding."""
    runner.req_to_token_pool.clear()
    runner.token_to_kv_pool_allocator.clear()
    prompts = [sequence[:-_DECODED] for sequence in sequences]
    requests = driver.prepare_synthetic_inputs_for_latency_test(len(prompts), 0, prompts)
    for request in requests:
        request.rid = str(request.rid)  # as in a server
    for request, adapter in zip(requests, adapters, strict=False):
        request.lora_id = adapter
    with mock.patch.object(runner, "sample"):
        _, logits, batch = driver.extend(requests, runner)
        steps = [logits.clone()]
        for tokens in zip(*(sequence[-_DECODED:] for sequence in sequences), strict=True):
            steps.append(driver.decode(torch.tensor(tokens), batch, runner)[1].clone())
    return torch.stack(steps, 1).float().log_softmax(-1)


def error(got, want):
    return (got - want).abs().max().item()


@torch.no_grad()
def reference_logprobs(model, sequences=SEQUENCES):
    """The same from a model of transformers."""
    logits = [model(torch.tensor([s])).logits[0, -_DECODED - 1 :] for s in sequences]
    return torch.stack(logits).float().log_softmax(-1)
