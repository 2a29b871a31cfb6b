"""FlashInfer's MXFP8 kernels for Blackwell, which are the ones that SGLang itself uses there.

There is a backend for each family of dense GEMMs. Only the TRT-LLM family runs experts, and it runs
a whole MoE layer in one call, with the activation in the first GEMM's epilogue.
"""

import importlib
import importlib.util
import math
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from mxfp8_kernels.backends.base import Alias, Backend, DenseGemm, MoeKernel, Quantizer
from mxfp8_kernels.core.device import Device
from mxfp8_kernels.core.integers import ceil_div
from mxfp8_kernels.core.layouts import TILE, Shuffled, Swizzled
from mxfp8_kernels.core.operands import SWIGLU, Activation, Experts, Operand
from mxfp8_kernels.core.packed import PackedTensor

_DATA_CENTER, _WORKSTATION = (100, 103), (120, 121)
# FlashInfer's `ActivationType`, by our function and whether it is gated.
_ACTIVATIONS = {("silu", True): "Swiglu", ("gelu", True): "Geglu", ("relu2", False): "Relu2"}
_MAX_TOKENS_WITH_PDL = 8192  # SGLang's limit for the same kernel
_GATED = "flashinfer-gated"


@cache
def library() -> Any:
    return importlib.import_module("flashinfer")


def _quantize(x: Tensor, swizzled: bool) -> tuple[Tensor, Tensor]:
    """The CuTe DSL kernel is the one that SGLang uses, and it needs no nvcc."""
    values, scales = library().mxfp8_quantize(x.contiguous(), swizzled, backend="cute-dsl")
    return values, scales


class FlashInferQuantizer(Quantizer):
    def operand(self, x: Tensor, compute: str, activation: Activation | None = None) -> Operand:
        assert activation is None  # only a grouped GEMM asks for one
        return Operand(*_quantize(x, swizzled=True))


class FlashInferDense(DenseGemm):
    def __init__(self, family: str) -> None:
        self._family = family
        self._accepted: set[tuple[torch.Size, torch.dtype]] = set()

    def gemm(
        self, x: Operand, weight: PackedTensor, bias: Tensor | None, dtype: torch.dtype
    ) -> Tensor:
        problem = weight.data.shape, dtype
        y: Tensor = library().mm_mxfp8(
            x.values,
            weight.data.t(),
            x.scales,
            weight.scales.view(-1),
            out_dtype=dtype,
            backend=self._family,
            skip_check=problem in self._accepted,  # its checks take longer than a small GEMM
        )
        self._accepted.add(problem)
        return y if bias is None else y.add_(bias)


@cache
def _per_expert(value: float, experts: int, where: torch.device) -> Tensor:
    return torch.full((experts,), value, dtype=torch.float32, device=where)


def _swiglu_options(activation: Activation, experts: int, where: torch.device) -> dict[str, Tensor]:
    options = {
        "gemm1_alpha": (activation.alpha, SWIGLU.alpha),
        "gemm1_beta": (activation.up_offset, SWIGLU.up_offset),
        "gemm1_clamp_limit": (activation.gate_limit, SWIGLU.gate_limit),
    }
    return {
        name: _per_expert(value, experts, where)
        for name, (value, default) in options.items()
        if value != default
    }


class FlashInferMoe(MoeKernel):
    def why_not(
        self, shapes: list[tuple[int, ...]], activation: Activation, has_bias: bool
    ) -> str | None:
        _, hidden, intermediate = shapes[1]
        if hidden % TILE or intermediate % TILE:
            return (
                f"it needs hidden and intermediate sizes per rank in multiples of {TILE}, "
                f"not {hidden} and {intermediate}"
            )
        if has_bias:
            return "it takes no bias"
        if (
            activation[:2] not in _ACTIVATIONS
            or activation.interleaved
            or activation.result_limit != math.inf
            or activation.gate_limit != activation.up_limit
        ):
            return "it lacks the layer's activation"
        return None

    def backend_of_w13(self, activation: Activation, backend: str) -> str:
        return _GATED if activation.gated else backend

    def run(self, x: Tensor, experts: Experts, weights: Tensor, ids: Tensor) -> Tensor:
        moe, activation = library().fused_moe, experts.activation
        (count, _, intermediate), (tokens, top_k) = experts.w2.shape, ids.shape
        values, scales = _quantize(x, swizzled=False)
        # With finished routes the kernel ignores its `routed_scaling_factor`.
        weights = weights.float() if experts.scale == 1 else weights.float() * experts.scale
        y = torch.empty(x.shape, dtype=x.dtype, device=x.device)
        moe.trtllm_fp8_block_scale_routed_moe(
            topk_ids=(ids.int(), weights),  # it skips an id of -1, as our kernels do
            routing_bias=None,
            hidden_states=values,
            hidden_states_scale=scales.view(tokens, -1),
            gemm1_weights=experts.w13.data,
            gemm1_weights_scale=experts.w13.scales.view(*experts.w13.shape[:2], -1),
            gemm2_weights=experts.w2.data,
            gemm2_weights_scale=experts.w2.scales.view(*experts.w2.shape[:2], -1),
            # It wants a multiple of 4 above top_k. To it, the extra experts are on other ranks.
            num_experts=4 * ceil_div(max(count, top_k + 1), 4),
            top_k=top_k,
            n_group=None,
            topk_group=None,
            intermediate_size=intermediate,
            local_expert_offset=0,
            local_num_experts=count,
            routed_scaling_factor=None,
            routing_method_type=moe.RoutingMethodType.TopK.value,
            use_shuffled_weight=True,
            enable_pdl=tokens <= _MAX_TOKENS_WITH_PDL,
            output=y,
            tune_max_num_tokens=1 << (tokens - 1).bit_length(),
            fp8_quantization_type=moe.Fp8QuantizationType.MxFp8,
            activation_type=moe.ActivationType[_ACTIVATIONS[activation[:2]]].value,
            **_swiglu_options(activation, count, x.device),
        )
        return y


def _why_not(
    sms: tuple[int, ...],
    k_multiple: int,
    device: Device,
    compute: str,
    shape: tuple[int, ...] | None,
) -> str | None:
    if device.sm not in sms:
        return f"it needs Blackwell ({', '.join(f'SM{sm}' for sm in sms)})"
    if compute != "exact":
        return "it runs exact compute alone"
    if importlib.util.find_spec("flashinfer") is None:
        return "the package flashinfer-python is not installed"
    if shape and len(shape) == 3:
        return "only a server packs experts for it"
    if shape and (min(shape) < TILE or shape[0] % 32 or shape[1] % k_multiple):
        return (
            f"it needs N and K of at least {TILE}, in multiples of 32 and {k_multiple}, "
            f"not {list(shape)}"
        )
    return None


FLASHINFER_CUTEDSL = Backend(
    name="flashinfer-cutedsl",
    aliases=(Alias("flashinfer_cutedsl", kinds=("dense",)),),
    why_not=partial(_why_not, _DATA_CENTER, 32),
    quantizer=FlashInferQuantizer(),
    dense=FlashInferDense("cute-dsl"),
    layouts={"exact": Swizzled()},
    fallback="triton",
    first_choice=lambda device, kind: kind == "dense" and device.sm in _DATA_CENTER,
)

FLASHINFER_CUTLASS = replace(
    FLASHINFER_CUTEDSL,
    name="flashinfer-cutlass",
    aliases=(Alias("flashinfer_cutlass", kinds=("dense",)),),
    why_not=partial(_why_not, _DATA_CENTER + _WORKSTATION, 32),
    dense=FlashInferDense("cutlass"),
    first_choice=lambda device, kind: kind == "dense" and device.sm in _WORKSTATION,
)

FLASHINFER_TRTLLM = replace(
    FLASHINFER_CUTEDSL,
    name="flashinfer-trtllm",
    aliases=(Alias("flashinfer_trtllm"), Alias("flashinfer_trtllm_routed", kinds=("MoE",))),
    why_not=partial(_why_not, _DATA_CENTER, 256),
    dense=FlashInferDense("trtllm"),
    moe=FlashInferMoe(),
    layouts={"exact": Shuffled()},
    dtypes=(torch.bfloat16,),
    first_choice=lambda device, kind: kind == "MoE" and device.sm in _DATA_CENTER,
)

# The same kernels, for the one weight whose gate and up rows alternate in memory.
FLASHINFER_GATED = replace(
    FLASHINFER_TRTLLM,
    name=_GATED,
    aliases=(),
    why_not=lambda *_: "only a server packs experts for it",
    layouts={"exact": Shuffled(gated=True)},
    first_choice=lambda device, kind: False,
)
