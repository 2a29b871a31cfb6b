"""Triton's interpreter keeps bfloat16 as uint16, and multiplies those integers.

Nor can it run assembly, so our decoder's is restated here. Only a GPU checks the real one.
"""

from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _widened(handle):
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _narrowed(values):
    rounded = torch.from_numpy(np.array(values, dtype=np.float32)).bfloat16()
    return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)


def _assembly(self, text, constraints, operands, *rest):
    if text.startswith("fma.rn.bf16x2"):
        a, b, c = (_widened(operand).data.astype(np.float64) for operand in operands)
        result = _narrowed(a * b + c)
    else:
        assert text.startswith("prmt"), text
        result = TensorHandle(operands[0].data.astype(np.uint16) << 7, tl.bfloat16)
    return SimpleNamespace(get_result=lambda _: result)


def mend_bfloat16(monkeypatch):
    upstream = dict(vars(InterpreterBuilder))

    def cast(self, source, target):
        if target.scalar == tl.bfloat16:
            return _narrowed(_widened(source).data)
        return upstream["cast_impl"](self, _widened(source), target)

    def arithmetic(self, a, b, op):
        result = upstream["binary_op"](self, _widened(a), _widened(b), op)
        floats = a.dtype.scalar == tl.bfloat16 and result.data.dtype != bool
        return _narrowed(result.data) if floats else result

    def dot(self, a, b, *rest):
        return upstream["create_dot"](self, _widened(a), _widened(b), *rest)

    mended = {"cast_impl": cast, "binary_op": arithmetic, "create_dot": dot}
    mended["create_inline_asm"] = _assembly
    mended["get_bf16"] = lambda self, value: _narrowed([value])
    for name, function in mended.items():
        monkeypatch.setattr(InterpreterBuilder, name, function, raising=False)
