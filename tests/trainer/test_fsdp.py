"""Two FSDP2 ranks on the CPU, which run this file as a script, against one rank."""

import os
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from mxfp8_plugin.trainer import fake_quantize, fake_quantize_weight, quantize_weights
from support import zoo

IDS = torch.randint(3, 250, (2, 12), generator=torch.Generator().manual_seed(0))
CASES = {
    "prepared first": {},
    "sharded first, by projection": {"late": True},
    "cached and checkpointed": {"cached": True, "checkpointed": True},
    "mixed precision": {"dtype": torch.bfloat16},
}


def train(rank=None, late=False, cached=False, checkpointed=False, dtype=None):
    """Two steps. Without a rank, one process takes both ranks' rows in turn."""
    model = zoo.build("qwen2_moe").train()
    if checkpointed:
        model.gradient_checkpointing_enable()
    handle = None if late else fake_quantize(model)
    if rank is not None:
        mesh, layers = init_device_mesh("cpu", (2,)), model.model.layers
        inner = [m for layer in layers for m in (layer.self_attn.k_proj, layer.mlp.experts)]
        for module in (*inner * late, *layers, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    handle, results = handle or fake_quantize(model), []
    rows = IDS if rank is None else IDS[rank : rank + 1]
    optimizer = torch.optim.SGD(model.parameters(), lr=2**-7)
    with handle.cached() if cached else nullcontext():
        for _ in range(2):
            optimizer.zero_grad()
            losses = [_backward(model, ids[None], rank, dtype) for ids in rows]
            grads = {name: _whole(p.grad) for name, p in model.named_parameters()}
            results.append((losses, grads))
            # Both sides take exactly the same step, because rounding would amplify a last bit.
            for parameter in model.parameters():
                parameter.grad = parameter.detach().sign()
            optimizer.step()
    return results


def _backward(model, ids, rank, dtype):
    cast = {n: p.to(dtype) for n, p in model.named_parameters()} if rank is None and dtype else {}
    options = {"labels": ids, "use_cache": False}
    loss = (
        torch.func.functional_call(model, cast, ids, options).loss
        if cast
        else model(ids, **options).loss
    )
    (loss / 2 if rank is None else loss).backward()
    return loss.item()


def _whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor.clone()


@torch.no_grad()
def check_sharded_weights():
    """The cache follows `load_state_dict`, and no function takes a shard for a whole weight."""
    models = [zoo.build("llama", seed) for seed in (0, 1)]
    handle, _ = (fake_quantize(model) for model in models)
    for model in models:
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)), reshard_after_forward=True)
    ours, other = models
    with handle.cached():
        assert not torch.equal(ours(IDS).logits, other(IDS).logits)
        ours.load_state_dict(other.state_dict())
        assert torch.equal(ours(IDS).logits, other(IDS).logits)
    with pytest.raises(ValueError, match="cannot quantize a DTensor"):
        fake_quantize_weight(ours.model.layers[0].mlp.up_proj.weight)
    with pytest.raises(ValueError, match=r"embed_tokens\.weight is sharded"):
        list(quantize_weights(ours.named_parameters()))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fsdp")
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    commands = ([sys.executable, __file__, str(rank), folder] for rank in range(2))
    processes = [subprocess.Popen(command, env=env) for command in commands]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_give_one_ranks_loss_and_gradients(ranks, case):
    alone = train(dtype=CASES[case].get("dtype"))
    assert alone[0][0] != alone[1][0]
    for rank, results in enumerate(ranks):
        for ((loss,), grads), (losses, want) in zip(results[case], alone, strict=True):
            assert loss == pytest.approx(losses[rank], rel=1e-6)
            torch.testing.assert_close(grads, want)


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    dist.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=2)
    results = {case: train(rank, **options) for case, options in CASES.items()}
    check_sharded_weights()
    torch.save(results, folder / f"{rank}.pt")
    dist.destroy_process_group()
