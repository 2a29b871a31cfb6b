"""DeepEP's two layouts in plain torch, in place of its dispatcher. Nothing is sent anywhere."""

from contextlib import contextmanager
from unittest import mock

import torch
from sglang.srt.layers.moe.token_dispatcher import deepep
from sglang.srt.layers.moe.token_dispatcher.base import BaseDispatcher


class Dispatcher(BaseDispatcher):
    """Delivers a batch to the rank with `count` experts from `first` on, and takes its share."""

    def __init__(self, form, count, first=0):
        super().__init__()
        self.form, self.count, self.first = form, count, first

    def dispatch(self, hidden_states, topk_output):
        assert self.quant_config == {"dispatcher_output_dtype": "bf16"}
        x, weights, ids = hidden_states, topk_output.topk_weights, topk_output.topk_ids.long()
        local, self.shape = ids - self.first, x.shape
        local = local.masked_fill((local < 0) | (local >= self.count), -1)
        if self.form == "normal":
            self.sent = sent = (local >= 0).any(1)
            return deepep.DeepEPNormalDispatchOutput(x[sent], None, local[sent], weights[sent], [])
        masked = x.new_full((self.count, len(x) + 3, x.shape[1]), torch.nan)
        self.pairs = [(local == expert).nonzero(as_tuple=True) for expert in range(self.count)]
        for rows, (tokens, _) in zip(masked, self.pairs, strict=True):
            rows[: len(tokens)] = x[tokens]
        counts = torch.tensor([len(tokens) for tokens, _ in self.pairs], dtype=torch.int32)
        return deepep.DeepEPLLDispatchOutput(masked, None, ids, weights, counts, 1)

    def combine(self, combine_input):
        y, _, weights = combine_input
        out = y.new_zeros(self.shape)
        if self.form == "normal":
            assert isinstance(combine_input, deepep.DeepEPNormalCombineInput)
            out[self.sent] = y
            return out
        assert isinstance(combine_input, deepep.DeepEPLLCombineInput)
        for rows, (tokens, choices) in zip(y, self.pairs, strict=True):
            out[tokens] += rows[: len(tokens)] * weights[tokens, choices, None].to(y.dtype)
        return out


@contextmanager
def in_place_of_deepep(form, rank=0):
    def create(config, *_, **__):
        return Dispatcher(form, config.num_local_experts, rank * config.num_local_experts)

    with (
        mock.patch("sglang.srt.layers.moe.fused_moe_triton.layer.create_moe_dispatcher", create),
        mock.patch(
            "sglang.srt.layers.moe.ep_moe.layer.deep_gemm_wrapper", ENABLE_JIT_DEEPGEMM=True
        ),
    ):
        yield
