"""A prepared trainer's 16-bit layers, whose forward pass runs the server's FP8 GEMMs on Hopper."""

import copy
from contextlib import nullcontext

import pytest
import torch

from mxfp8_kernels import linear, pack, quantize
from mxfp8_kernels.core import device
from mxfp8_kernels.formats import COMPUTE_MODES
from mxfp8_plugin.trainer import fake_quantize
from support import straight_through, zoo
from support.targets import DEVICE


def error(got, want):
    return ((got.float() - want).norm() / want.norm()).item()


@pytest.mark.parametrize("compute", COMPUTE_MODES)
@pytest.mark.parametrize("how", ["plainly", "cached", "compiled"])
def test_a_linear_layer_and_its_gradients(compute, how):
    model = zoo.build("qwen2_moe").to(DEVICE, torch.bfloat16)
    layer, handle = model.model.layers[0].self_attn.q_proj, fake_quantize(model, compute=compute)
    layer.bias.data.normal_()
    x = torch.randn(300, 128, device=DEVICE, dtype=torch.bfloat16, requires_grad=True)
    inputs = x, layer.weight, layer.bias
    wide = [each.detach().float().requires_grad_() for each in inputs]
    want = straight_through.linear(*wide, compute)
    grad = torch.randn_like(want).bfloat16()
    torch.compiler.reset()
    layer(x)  # the first pass chooses the mode, which cannot be compiled
    run = torch.compile(layer, backend="aot_eager", fullgraph=True) if how == "compiled" else layer
    with handle.cached() if how == "cached" else nullcontext():
        got = run(x)
        grads = torch.autograd.grad(got, inputs, grad)
    wanted = torch.autograd.grad(want, wide, grad.float())
    assert max(map(error, (got, *grads), (want, *wanted))) < 5e-3


@pytest.mark.parametrize("name", ["qwen2_moe", "gpt_oss"])
@pytest.mark.parametrize("tokens", [1, 300])
def test_experts_and_their_gradients(name, tokens):
    model = zoo.build(name).to(DEVICE, torch.bfloat16)
    wide = straight_through.prepared(copy.deepcopy(model).float(), "folded")
    fake_quantize(model)
    x = torch.randn(tokens, 128, device=DEVICE, dtype=torch.bfloat16) / 4
    weights, ids = torch.rand(tokens, 4, device=DEVICE).topk(2)

    def run(model, x):
        y = (experts := model.model.layers[0].mlp.experts)(x.requires_grad_(), ids, weights)
        return y, *torch.autograd.grad(y.float().square().sum(), [x, *experts.parameters()])

    # A last-bit difference in the first GEMM's result changes how the second one's input rounds.
    assert max(map(error, run(model, x.clone()), run(wide, x.float()))) < 4e-2


@pytest.mark.skipif(device.describe(DEVICE).sm != 90, reason="needs Hopper")
def test_the_gemm_reads_the_weights_of_this_step_and_gives_the_servers_bits():
    model = zoo.build("qwen3", hidden_size=4096, intermediate_size=8192, num_hidden_layers=1)
    fake_quantize(model.to(DEVICE, torch.bfloat16))
    layer = model.model.layers[0].mlp.up_proj
    x = torch.randn(8, 4096, device=DEVICE, dtype=torch.bfloat16)
    versions = [torch.randn_like(layer.weight) for _ in range(4)]
    want, got = [linear(x, pack(quantize(weight))) for weight in versions], []
    layer(x)
    # A graph's replay leaves no time between the launches, in which a race would hide.
    with torch.no_grad(), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for weight in versions:
            layer.weight.copy_(weight)
            got.append(layer(x))
    for _ in range(20):
        graph.replay()
        assert all(map(torch.equal, got, want))
