"""The definition of a router's choice, against transformers' own routers."""

import pytest
import torch

from mxfp8_kernels import reference
from mxfp8_kernels.host import TopK
from support import zoo
from support.numerics import randn
from support.targets import INTERPRETED

pytestmark = pytest.mark.skipif(INTERPRETED, reason="nothing here runs a kernel")


def by_expert(weights, ids):
    return torch.zeros(len(ids), 40).scatter_(1, ids.long(), weights.float())


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("name", ["qwen3_moe", "deepseek_v3"])
def test_the_choice_is_the_models(name, renormalize):
    sizes = {"num_experts_per_tok": 5, "norm_topk_prob": renormalize}
    if name == "qwen3_moe":
        sizes |= {"num_experts": 32}
    else:
        sizes |= {"n_routed_experts": 32, "n_group": 8, "topk_group": 3}
    block, top_k = zoo.build(name, **sizes).model.layers[-1].mlp, TopK(5, renormalize=renormalize)
    if name == "deepseek_v3":
        bias = block.gate.e_score_correction_bias.copy_(randn(32, seed=1) / 4)
        scale = block.config.routed_scaling_factor
        top_k = top_k._replace(sigmoid=True, scale=scale, bias=bias, groups=8, top_groups=3)
    x, seen = randn(64, 128), []
    block.experts.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs))
    with torch.no_grad():
        block(x[None])
        got = reference.top_experts(x @ block.gate.weight.T, top_k)
    torch.testing.assert_close(by_expert(*got), by_expert(seen[2], seen[1]))


def test_ties_go_to_the_lower_id_and_shared_experts_come_last():
    top_k = TopK(2, sigmoid=True, shared_experts=2, shared_weight=0.25)
    weights, ids = reference.top_experts(torch.tensor([[0.0, 1.0, 1.0, 1.0]]), top_k)
    assert (weights.tolist(), ids.tolist()) == ([[0.5, 0.5, 0.25, 0.25]], [[1, 2, 4, 5]])
