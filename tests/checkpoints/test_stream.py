"""`WeightStream` across calls."""

import torch

from mxfp8_plugin.checkpoint.arrangement import Arrangement
from mxfp8_plugin.checkpoint.stream import WeightStream
from support.numerics import randn

EXPERTS = "model.language_model.layers.0.mlp.experts"


def test_a_square_stack_is_read_in_the_layout_of_its_own_call():
    """Qwen3-VL-MoE is published with transposed stacks, which transformers holds untransposed."""
    stream = WeightStream(Arrangement({"model_type": "qwen3_vl_moe", "hidden_size": 64}))
    gate_up, down = randn(2, 64, 64), randn(2, 64, 32)
    plain = [(f"{EXPERTS}.gate_up_proj", gate_up), (f"{EXPERTS}.down_proj", down)]
    published = [(name, stack.mT) for name, stack in plain]
    for call in (plain, published, plain):
        got = dict(stream.translate_all(call))
        assert torch.equal(got[f"{EXPERTS}.1.up_proj.weight"], gate_up[1, 32:])
        assert torch.equal(got[f"{EXPERTS}.1.down_proj.weight"], down[1])
