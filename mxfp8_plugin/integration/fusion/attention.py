"""Replaces a plain attention layer's forward pass, to run QK norm, RoPE and the KV store as one."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from mxfp8_kernels.host import KvSlots, Rotary, rotate
from mxfp8_plugin.integration import compat
from mxfp8_plugin.integration.fusion.operators import norm_form
from mxfp8_plugin.runtime.fused import Handoff


def has_plain_rope(attention: Any) -> bool:
    """Whether RoPE only looks its angles up in a table, and pairs the two halves of a head.

    If the queries and keys are normalized first, that must be done alike, and for each head.
    """
    forms = set(map(norm_form, _head_norms(attention)))
    if len(forms) > 1 or not all(form and form.width == attention.head_dim for form in forms):
        return False
    rope, base = attention.rotary_emb, compat.get("rotary_embedding")
    if not isinstance(rope, base) or not rope.is_neox_style:
        return False
    if rope.cos_sin_cache.is_xpu:  # the kernel is not built for Intel's GPUs
        return False
    subclasses = type(rope).__mro__[: type(rope).__mro__.index(base)]
    return not any(name.startswith("forward") for cls in subclasses for name in vars(cls))


def _head_norms(attention: Any) -> list[Any]:
    return [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []


class FusedAttention:
    def __init__(self, attention: Any, arguments: Iterable[str]) -> None:
        self._attention, self._unfused, self._arguments = attention, attention.forward, arguments
        self._norms = _head_norms(attention)
        self._form = norm_form(self._norms[0]) if self._norms else None

    def _rotary(self) -> Rotary:
        """Built for each call, because SGLang replaces the table to make it longer."""
        attention, norms, form = self._attention, self._norms, self._form
        rotary = attention.num_heads, attention.num_kv_heads, attention.rotary_emb.cos_sin_cache
        if form is None:
            return Rotary(*rotary)
        return Rotary(*rotary, (norms[0].weight, norms[1].weight), form.epsilon, form.offset)

    def __call__(
        self, positions: Tensor, hidden_states: Tensor | Handoff, forward_batch: Any
    ) -> Any:
        tokens = hidden_states.shape[0]
        if tokens == 0 or positions.shape != (tokens,) or not positions.is_contiguous():
            return self._unfused(positions, hidden_states, forward_batch)
        attention = self._attention
        qkv, _ = attention.qkv_proj(hidden_states)
        cache = self._slots(qkv, forward_batch)
        q, k, v = rotate(qkv.contiguous(), positions, self._rotary(), cache)
        more = {name: getattr(attention, name) for name in self._arguments}
        out = attention.attn(q, k, v, forward_batch, save_kv_cache=cache is None, **more)
        return attention.o_proj(out)[0]

    def _slots(self, qkv: Tensor, batch: Any) -> KvSlots | None:
        """None unless the cache is a plain one of the model's type. Attention then stores to it."""
        try:
            pool, slots = compat.get("kv_pool")(), batch.out_cache_loc
        except AttributeError:  # a hybrid attention backend, such as MiniMax-M3's, names no pool
            return None
        if type(pool) is not compat.get("plain_kv_pool") or pool.dtype != qkv.dtype:
            return None
        if slots is None or slots.shape != qkv.shape[:1] or not slots.is_contiguous():
            return None
        attention = self._attention
        keys, values = pool.get_kv_buffer(attention.attn.layer_id)
        row = attention.num_kv_heads, attention.head_dim
        if keys.shape[1:] == values.shape[1:] == row and keys.is_contiguous():
            return KvSlots(keys, values, slots) if values.is_contiguous() else None
        return None

    def warm_up(self, dtype: torch.dtype) -> None:
        rotary, size = self._rotary(), self._attention.head_dim
        heads, where = rotary.query_heads + 2 * rotary.key_heads, rotary.table.device
        qkv = torch.zeros((1, heads * size), dtype=dtype, device=where)
        zero = torch.zeros(1, dtype=torch.int64, device=where)
        keys, values = qkv.new_zeros((2, 1, rotary.key_heads, size))
        for cache in (None, KvSlots(keys, values, zero)):
            rotate(qkv, zero, rotary, cache)
