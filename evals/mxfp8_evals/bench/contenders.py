"""Each kernel that is timed, ours and the peers', behind one interface.

A contender takes bfloat16 weights, keeps its own form of them, and gives a function. That takes the
inputs, does what is not to be timed, and gives the call to time.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mxfp8_kernels import device, linear, pack, per_token_group_quant, quantize, reference
from mxfp8_kernels.backends.selection import BACKENDS, select
from mxfp8_kernels.formats import E4M3, E4M3_MAX, FoldedTensor, Operand

Bind = Callable[..., Callable[[], Any]]


class Contender(NamedTuple):
    make: Callable[[Tensor], Bind]
    ours: bool = False  # then it is held to our tolerances, on the values that it multiplies
    module: str | None = None  # that has to be installed
    compiles: bool = False
    # Turns its result into floats, if it is not that already.
    decode: Callable[[Any], Tensor] = Tensor.float


def _bf16(w: Tensor) -> Bind:
    return lambda x: partial(F.linear, x, w)


def _layer(backend: str, w: Tensor) -> Bind:
    packed = pack(quantize(w), "folded", backend)
    return lambda x: partial(linear, x, packed)


def _gemm_alone(w: Tensor) -> Bind:
    packed = pack(quantize(w), "folded", "auto")
    backend = BACKENDS[packed.backend]
    return lambda x: partial(backend.product, backend.operand(x, "folded"), packed, None, x.dtype)


def _stock_fp8(w: Tensor) -> Bind:
    """What --quantization fp8 multiplies with."""
    multiply, rows = importlib.import_module("sgl_kernel").fp8_scaled_mm, reference.quantize_rows(w)

    def bind(x: Tensor) -> Callable[[], Any]:
        q = reference.quantize_rows(x)
        return partial(
            multiply, q.data, rows.data.t(), q.scales[:, None], rows.scales[:, None], x.dtype
        )

    return bind


def _deep_gemm(w: Tensor) -> Bind:
    deep_gemm = importlib.import_module("deep_gemm")
    deep_gemm.set_pdl(True)
    blocks = w.float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
    scales = blocks.abs().amax((1, 3), keepdim=True) / E4M3_MAX
    weight = (blocks / scales).to(E4M3).view(w.shape), scales.squeeze((1, 3))

    def bind(x: Tensor) -> Callable[[], Any]:
        values, groups = per_token_group_quant(x, 128)
        # As it reads them, or it would transpose them on every call.
        aligned = groups.new_empty((groups.shape[1], -(-len(x) // 4) * 4)).t()[: len(x)]
        operand = values, aligned.copy_(groups)

        def call() -> Tensor:
            out = x.new_empty((len(x), len(w)))
            deep_gemm.fp8_gemm_nt(operand, weight, out, compiled_dims="nk")
            return out

        return call

    return bind


def _humming(w: Tensor) -> Bind:
    scheme = {"dtype": "float8e4m3", "group_size": 32, "scale_dtype": "float8e8m0"}
    make = importlib.import_module("humming.layer").HummingLayer
    layer = make(*w.shape, weight_config=scheme, torch_dtype=w.dtype).to(w.device)
    layer.load_from_unquantized(w)
    layer.transform()
    return lambda x: partial(layer, x)


DENSE = {
    "bf16": Contender(_bf16),
    "mxfp8": Contender(partial(_layer, "auto"), ours=True),
    "mxfp8 GEMM": Contender(_gemm_alone, ours=True),
    "mxfp8 triton": Contender(partial(_layer, "triton"), ours=True, compiles=True),
    "stock fp8 GEMM": Contender(_stock_fp8, module="sgl_kernel"),
    "DeepGEMM GEMM": Contender(_deep_gemm, module="deep_gemm", compiles=True),
    "Humming": Contender(_humming, module="humming", compiles=True),
}


def _grouped_bf16(w: Tensor) -> Bind:
    return lambda x, ends: partial(torch._grouped_mm, x, w.transpose(1, 2), ends)


def _grouped(backend: str, w: Tensor) -> Bind:
    packed = pack(quantize(w), "folded", backend)
    return lambda x, ends: partial(BACKENDS[packed.backend].grouped, x, packed, ends)


GROUPED = {
    "bf16": Contender(_grouped_bf16),
    "mxfp8 triton": Contender(partial(_grouped, "triton"), ours=True),
    "mxfp8 cutlass": Contender(partial(_grouped, "cutlass"), ours=True),
}


def _decode_rows(result: Operand) -> Tensor:
    values, scales = result
    assert scales is not None
    return FoldedTensor(values, scales.flatten()).dequantize()


def _decode_groups(result: tuple[Tensor, Tensor]) -> Tensor:
    return result[0].float() * result[1].repeat_interleave(128, 1)


def _on_input(function: Callable[[Tensor], Any]) -> Callable[[Tensor], Bind]:
    """A quantizer's input is what has to be cold, so it takes the place of the weights."""
    return lambda x: lambda: partial(function, x)


def _rows(backend: str, x: Tensor) -> Operand:
    plan = select(device.describe(x.device), "folded", backend)
    return BACKENDS[plan.backend].operand(x, "folded")


def _stock_rows(x: Tensor) -> Operand:
    out = Operand(torch.empty_like(x, dtype=E4M3), x.new_empty((len(x), 1), dtype=torch.float32))
    importlib.import_module("sgl_kernel").sgl_per_token_quant_fp8(x, *out)
    return out


QUANTIZERS = {
    "bf16 copy": Contender(_on_input(lambda x: x * 1)),
    "rows": Contender(_on_input(partial(_rows, "auto")), decode=_decode_rows),
    "rows triton": Contender(_on_input(partial(_rows, "triton")), decode=_decode_rows),
    "stock rows": Contender(_on_input(_stock_rows), module="sgl_kernel", decode=_decode_rows),
    "MXFP8": Contender(_on_input(quantize), decode=lambda q: q.dequantize()),
    "groups of 128": Contender(_on_input(per_token_group_quant), decode=_decode_groups),
}
