"""Our kernels and the baselines, behind one interface for the benchmark.

A `Contender` is one implementation of an operation, and runs in three steps. `make(weights)`
converts bfloat16 weights to its own format and returns a `Bind`. `bind(*inputs)` does the
preparation that is not timed, and returns the call that is timed.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from mxfp8_kernels import fold, linear, pack, per_token_group_quant, quantize, reference
from mxfp8_kernels.backends.registry import BACKENDS, select
from mxfp8_kernels.core import device
from mxfp8_kernels.core.integers import ceil_div
from mxfp8_kernels.core.operands import Operand, Projection, Routing
from mxfp8_kernels.formats import E4M3, E4M3_MAX, FoldedTensor, decode_scales

Bind = Callable[..., Callable[[], Any]]


class Contender(NamedTuple):
    make: Callable[[Tensor], Bind]
    # If so, it must meet our tolerances against a reference on quantized operands.
    ours: bool = False
    module: str | None = None  # a module that must be installed
    compiles: bool = False  # whether it compiles on first use, which is then done in parallel
    needs_hopper: bool = False
    # Converts its result to float32 for checking.
    dequantize: Callable[[Any], Tensor] = Tensor.float


def _bf16(w: Tensor) -> Bind:
    return lambda x: partial(F.linear, x, w)


def _layer(backend: str, w: Tensor) -> Bind:
    packed = pack(quantize(w), "folded", backend)
    return lambda x: partial(linear, x, packed)


def _gemm_alone(w: Tensor) -> Bind:
    packed = pack(quantize(w), "folded", "auto")
    quantizer, dense = BACKENDS[packed.backend].quantizer, BACKENDS[packed.backend].dense
    return lambda x: partial(dense.gemm, quantizer.operand(x, "folded"), packed, None, x.dtype)


def _sglang_fp8(w: Tensor) -> Bind:
    """The GEMM that SGLang runs for --quantization fp8."""
    gemm, rows = importlib.import_module("sgl_kernel").fp8_scaled_mm, reference.quantize_rows(w)

    def bind(x: Tensor) -> Callable[[], Any]:
        q = reference.quantize_rows(x)
        return partial(
            gemm, q.data, rows.data.t(), q.scales[:, None], rows.scales[:, None], x.dtype
        )

    return bind


def load_deep_gemm() -> Any:
    deep_gemm = importlib.import_module("deep_gemm")
    deep_gemm.set_pdl(True)
    return deep_gemm


def block_fp8(w: Tensor) -> tuple[Tensor, Tensor]:
    """The weights in E4M3, and one scale per 128 x 128 block."""
    blocks = w.unflatten(-1, (-1, 128)).unflatten(-3, (-1, 128))
    scales = blocks.abs().amax((-3, -1), keepdim=True).float() / E4M3_MAX
    return (blocks / scales).to(E4M3).view(w.shape), scales.squeeze((-3, -1))


def deep_gemm_operand(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantizes x with scales in DeepGEMM's layout, which it would otherwise make on every call."""
    values, groups = per_token_group_quant(x.flatten(0, -2), 128)
    *stack, rows, _ = x.shape
    aligned = groups.new_empty((*stack, groups.shape[1], ceil_div(rows, 4) * 4)).mT[..., :rows, :]
    return values.view(x.shape), aligned.copy_(groups.view(aligned.shape))


def _deep_gemm(w: Tensor) -> Bind:
    deep_gemm, weight = load_deep_gemm(), block_fp8(w)
    n = len(w)

    def bind(x: Tensor) -> Callable[[], Any]:
        operand = deep_gemm_operand(x)

        def call() -> Tensor:
            out = x.new_empty((len(x), n))
            deep_gemm.fp8_gemm_nt(operand, weight, out, compiled_dims="nk")
            return out

        return call

    return bind


def _humming_layer(w: Tensor) -> Any:
    scheme = {"dtype": "float8e4m3", "group_size": 32, "scale_dtype": "float8e8m0"}
    make, experts = importlib.import_module("humming.layer").HummingLayer, w.shape[:-2]
    layer = make(*w.shape[-2:], scheme, num_experts=next(iter(experts), None), torch_dtype=w.dtype)
    layer.to(w.device).load_from_unquantized(w)
    layer.transform()
    return layer


def _humming(w: Tensor) -> Bind:
    layer = _humming_layer(w)
    return lambda x: partial(layer, x)


DENSE = {
    "bf16": Contender(_bf16),
    "mxfp8": Contender(partial(_layer, "auto"), ours=True),
    "mxfp8 GEMM": Contender(_gemm_alone, ours=True),
    "mxfp8 triton": Contender(partial(_layer, "triton"), ours=True, compiles=True),
    "stock fp8 GEMM": Contender(_sglang_fp8, module="sgl_kernel"),
    "DeepGEMM GEMM": Contender(_deep_gemm, module="deep_gemm", compiles=True),
    "Humming": Contender(_humming, module="humming", compiles=True),
}


def _grouped_bf16(w: Tensor) -> Bind:
    return lambda x, ends: partial(torch._grouped_mm, x, w.transpose(1, 2), ends)


def _grouped(name: str, w: Tensor) -> Bind:
    quantizer, grouped, experts = BACKENDS[name].quantizer, BACKENDS[name].grouped, len(w)
    projection = Projection(pack(quantize(w), "folded", name))
    return lambda x, ends: partial(
        grouped.gemm, quantizer.operand(x, "folded"), projection, Routing(experts, ends), x.dtype
    )


def _grouped_torch(w: Tensor) -> Bind:
    rows = fold(quantize(w))

    def bind(x: Tensor, ends: Tensor) -> Callable[[], Any]:
        q = reference.quantize_rows(x)
        operands = q.data, rows.data.mT, q.scales, rows.scales, ends
        return partial(torch._scaled_grouped_mm, *operands, out_dtype=x.dtype, use_fast_accum=True)

    return bind


def masked_layout(x: Tensor, counts: Tensor, multiple: int) -> tuple[Tensor, Tensor]:
    """Rows that are sorted by expert as [experts, capacity, K], and a mask of the real ones.

    The capacity is the least `multiple` that holds the busiest expert's rows.
    """
    capacity = ceil_div(int(counts.max()), multiple) * multiple
    used = torch.arange(capacity, device=x.device) < counts[:, None]
    return x.new_zeros((*used.shape, x.shape[1])).index_put_((used,), x), used


def real_rows(result: tuple[Tensor, Tensor]) -> Tensor:
    values, used = result
    return values[used].float()


def _grouped_deep_gemm(w: Tensor) -> Bind:
    """DeepGEMM's masked grouped GEMM, in which every expert has room for the busiest one's rows."""
    deep_gemm, weight = load_deep_gemm(), block_fp8(w)
    experts, n, _ = w.shape

    def bind(x: Tensor, ends: Tensor) -> Callable[[], Any]:
        counts = ends.diff(prepend=ends.new_zeros(1))
        masked, used = masked_layout(x, counts, 128)
        operand = deep_gemm_operand(masked)

        def call() -> tuple[Tensor, Tensor]:
            out, mean = x.new_empty((*used.shape, n)), ceil_div(len(x), experts)
            deep_gemm.fp8_m_grouped_gemm_nt_masked(operand, weight, out, counts, mean)
            return out, used

        return call

    return bind


def _grouped_humming(w: Tensor) -> Bind:
    layer, form = _humming_layer(w), {"gemm_type": "grouped_contiguous"}
    # Ask Humming for this size's config. Otherwise it would first compile the configs of every
    # size.
    choose = importlib.import_module("humming.tune").get_heuristics_config
    return lambda x, ends: partial(
        layer,
        x,
        expert_layout=F.pad(ends, (1, 0)).long(),
        valid_shape_m=len(x),
        compute_config=form,
        tuning_config=choose(layer.humming_config, len(x), **form),
    )


GROUPED = {
    "bf16": Contender(_grouped_bf16),
    "mxfp8 cutlass": Contender(partial(_grouped, "cutlass"), ours=True, needs_hopper=True),
    "mxfp8 triton": Contender(partial(_grouped, "triton"), ours=True, compiles=True),
    "torch fp8": Contender(_grouped_torch, module="torch", needs_hopper=True),
    "DeepGEMM": Contender(
        _grouped_deep_gemm,
        module="deep_gemm",
        compiles=True,
        dequantize=real_rows,
    ),
    "Humming": Contender(_grouped_humming, module="humming", compiles=True),
}


def _dequantize_rows(result: Operand) -> Tensor:
    values, scales = result
    assert scales is not None
    return FoldedTensor(values, scales.flatten()).dequantize()


def dequantize_groups(result: tuple[Tensor, Tensor]) -> Tensor:
    """Dequantizes groups of 128, whose scales are floats or E8M0 bytes packed in int32."""
    values, scales = result
    if scales.dtype == torch.int32:
        scales = decode_scales(scales.flatten().view(torch.uint8)).view(len(values), -1)
    return values.float() * scales.repeat_interleave(128, 1)


def on_input(function: Callable[[Tensor], Any]) -> Callable[[Tensor], Bind]:
    """Adapts a quantizer. Its input must be cold in L2, so it takes the place of the weights."""
    return lambda x: lambda: partial(function, x)


def _rows(backend: str, x: Tensor) -> Operand:
    plan = select(device.describe(x.device), "folded", backend)
    return BACKENDS[plan.backend].quantizer.operand(x, "folded")


def _sglang_rows(x: Tensor) -> Operand:
    out = Operand(torch.empty_like(x, dtype=E4M3), x.new_empty((len(x), 1), dtype=torch.float32))
    importlib.import_module("sgl_kernel").sgl_per_token_quant_fp8(x, *out)
    return out


QUANTIZERS = {
    "bf16 copy": Contender(on_input(lambda x: x * 1)),
    "rows": Contender(on_input(partial(_rows, "auto")), dequantize=_dequantize_rows),
    "rows triton": Contender(on_input(partial(_rows, "triton")), dequantize=_dequantize_rows),
    "stock rows": Contender(
        on_input(_sglang_rows), module="sgl_kernel", dequantize=_dequantize_rows
    ),
    "MXFP8": Contender(on_input(quantize), dequantize=lambda q: q.dequantize()),
    "groups of 128": Contender(on_input(per_token_group_quant), dequantize=dequantize_groups),
}
