"""Plain-torch stand-ins for SGLang's GPU-only kernels. None of them reads an MXFP8 weight."""

import os
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from torch.overrides import TorchFunctionMode


def _soft_cap(logits, cap, *_):
    return logits.div_(cap).tanh_().mul_(cap)


def _add_shared(x, gate, shared, out):
    out += (x @ gate).sigmoid()[:, None] * shared


def _normalize_both(q, k, q_weight, k_weight, sums, ranks, epsilon):
    pairs = (q, q_weight), (k, k_weight)
    return [F.rms_norm(x.float(), w.shape, w.float(), epsilon).to(x.dtype) for x, w in pairs]


def _mm(a, b, out_dtype=None, mm=torch.mm, **options):
    return mm(a, b, **options) if out_dtype is None else mm(a.to(out_dtype), b.to(out_dtype))


class _AttentionWithSinks(TorchNativeAttnBackend):
    """A sink is one more logit in each head's softmax, with no value."""

    def _with_sinks(self, forward, *args, sinks=None, **kwargs):
        if sinks is None:
            return forward(*args, **kwargs)

        def attend(q, k, v, attn_mask, scale, is_causal, **_):
            k, v = (t.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for t in (k, v))
            logits = q.float() @ k.mT * scale
            mask = torch.ones_like(logits, dtype=torch.bool).tril() if is_causal else attn_mask
            logits = logits if mask is None else logits.masked_fill(~mask, -torch.inf)
            sink = sinks.float().view(1, -1, 1, 1).expand(*logits.shape[:-1], 1)
            return (torch.cat([logits, sink], -1).softmax(-1)[..., :-1] @ v).to(q.dtype)

        module = TorchNativeAttnBackend.__module__
        with mock.patch(f"{module}.scaled_dot_product_attention", attend):
            return forward(*args, **kwargs)

    def get_cuda_graph_seq_len_fill_value(self):
        return 1  # SGLang pads a batch with this under all-to-all dispatch

    def forward_extend(self, *args, **kwargs):
        return self._with_sinks(super().forward_extend, *args, **kwargs)

    def forward_decode(self, *args, **kwargs):
        return self._with_sinks(super().forward_decode, *args, **kwargs)


class Unpinned(TorchFunctionMode):
    """Ignores SGLang's LoRA's requests to pin host memory, because pinning needs a GPU driver."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.pin_memory:
            return args[0]
        return func(*args, **{k: v for k, v in (kwargs or {}).items() if k != "pin_memory"})


def _add_experts_lora(
    output, qcurr_hidden_states, lora_a_stacked, lora_b_stacked, topk_weights, sorted_token_ids,
    expert_ids, top_k_num, shrink_block_size_m, mul_routed_weight=False, **_,
):  # fmt: skip
    """For each adapter, SGLang has sorted the token-expert pairs into blocks of one expert."""
    out = output.view(topk_weights.numel(), -1)
    for adapter, block in (expert_ids >= 0).nonzero().tolist():
        pairs = sorted_token_ids[adapter].split(shrink_block_size_m)[block]
        pairs, at = pairs[pairs < len(out)], (adapter, expert_ids[adapter, block])
        x = qcurr_hidden_states[pairs if mul_routed_weight else pairs // top_k_num]
        factors = zip(lora_a_stacked, lora_b_stacked, strict=True)
        delta = torch.cat([x @ a[at].T @ b[at].T for a, b in factors], 1)
        out[pairs] += delta * topk_weights.flatten()[pairs, None] if mul_routed_weight else delta


@contextmanager
def experts_lora_kernels():
    kernel = "sglang.kernels.ops.lora.moe.fused_moe_lora_kernel.fused_moe_lora"
    sorts_on_host = mock.patch("sglang.srt.lora.lora_moe_runners._is_xpu", True)
    with mock.patch(kernel, _add_experts_lora), sorts_on_host, Unpinned():
        yield


_STAND_INS = {
    "layers.logits_processor.fused_softcap": _soft_cap,
    "models.qwen2_moe.fused_gate_sigmoid_mul_add": _add_shared,
    "models.minimax_m2.rms_sumsq_serial": lambda q, k: None,
    "models.minimax_m2.rms_apply_serial": _normalize_both,
    # MiniMax-M3 with full attention in every layer.
    **{
        f"{module}.is_minimax_sparse": lambda _: False
        for module in (
            "mem_cache.kv_cache_configurator",
            "model_executor.pool_configurator",
            "configs.model_config",
        )
    },
}


@contextmanager
def host_kernels():
    with ExitStack() as stack:
        for name, stand_in in _STAND_INS.items():
            stack.enter_context(mock.patch(f"sglang.srt.{name}", stand_in))
        stack.enter_context(mock.patch.dict(ATTENTION_BACKENDS, torch_native=_AttentionWithSinks))
        stack.enter_context(mock.patch("torch.mm", _mm))
        stack.enter_context(mock.patch.dict(os.environ, SGLANG_OPT_USE_BF16_ROUTER_GEMM="0"))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
